"""What may be stored of a request, to explain a later miss."""

import re

from evalbook.jsonable import Json, encode
from evalbook.rows.datasets import hash_text

SECRET_NAME = re.compile(
    r"(^|[-_]|api)key$|(^|[-_])auth($|[-_]|oriz|entic)|token$|secret|passw|credential|cookie"
    r"|signature|^sig$|connection_?string",
    re.IGNORECASE,
)
_MAX_CHARACTERS = 20_000
_URL_SECRETS = re.compile(r"^(\w+://)(?:[^/@\s]*@)?([^?\s]*)(\?\S*)?$")


def redacted(value: Json) -> Json:
    """Without what may be a credential, and with long text cut short."""
    if isinstance(value, dict):
        return {name: _redacted_field(name, each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_CHARACTERS:
        return f"{value[:_MAX_CHARACTERS]}… {hidden(value)}"
    if (url := _URL_SECRETS.match(value)) and value != url[1] + url[2]:
        return f"{url[1]}{url[2]} {hidden(value)}"
    return value


def _redacted_field(name: str, value: Json) -> Json:
    if name == "headers" and isinstance(value, dict):  # Any header may hold a credential.
        return {header: hidden(each) for header, each in value.items()}
    return hidden(value) if value and SECRET_NAME.search(name) else redacted(value)


def hidden(value: Json) -> str:
    """Enough to show that two values differ, and too little to confirm a guess."""
    return f"(hidden {hash_text(encode(value))[:4]})"

"""Reads locations that are URLs, and keeps their secrets out of sight."""

import ipaddress
import os
import re
from urllib.parse import unquote

from evalbook.errors import UsageError

KEY_VARIABLE = "EVALBOOK_API_KEY"

_SECRET_PARAMETER = re.compile("password|secret|scram", re.IGNORECASE)


def api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch("[!-~]*", key):
        raise UsageError(
            f"{KEY_VARIABLE} travels in an HTTP header, so it may hold only ASCII letters, digits "
            "and punctuation. Choose another key."
        )
    return key or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def without_secrets(location: str) -> str:
    """The location as it may be shown. It still works where the password comes from elsewhere."""
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return location
    credentials, at, rest = rest.rpartition("@")
    address, _, query = rest.partition("?")
    kept = "&".join(
        parameter
        for parameter in query.split("&")
        if not _SECRET_PARAMETER.search(unquote(parameter.partition("=")[0]))
    )
    return f"{scheme}://{credentials.partition(':')[0]}{at}{address}{'?' * bool(kept)}{kept}"

"""The stored form of a fingerprint's parts, which hold no credentials or locations."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

# Not any name with "token" or "key" in it: max_tokens, eos_token and sort_key are settings.
_NAME = re.compile(
    r"((api|access|auth|admin|private|secret|subscription)[-_ ]?keys?(_id)?|[-_]secret|passw(or)?d"
    r"|(^|_)pwd|credentials?|authorization|cookie|(^|[-_])auth"
    r"|(api|access|auth|bearer|refresh|session|hf|hub|github|bot)[-_ ]?token)$",
    re.IGNORECASE,
)
_UNCLEAR_NAME = re.compile(r"(key|token|secret|sig|signature)$", re.IGNORECASE)
_SETTING = re.compile(r"prompt|model|sort|input|output|cache|max|eos|stop|variant", re.IGNORECASE)
_ONE_WORD = re.compile(r"((Bearer|Basic|Token) )?\S*")
_RANDOM = re.compile(r"(?=.*\d)[\w+/=.-]{20,}|(sk|pk|hf|gsk|xai|ghp)[-_][\w-]+", re.ASCII)
_KEY = re.compile(r"(sk-|hf_|gsk_|xai-|ghp_|AIza|AKIA)[\w-]{16,}|Bearer [\w+/=.-]{8,}", re.ASCII)
_URL = re.compile(r"([a-z][\w+]*://)(?:[^/@\s]*@)?([^/?\s]*)([^?\s]*)(?:\?(\S*))?")
_IN_CONNECTION = re.compile(r"(?i)\b(password|pwd)=[^\s;]+")
_CONNECTION = re.compile(r"(?i)(?=.*\b(host|server|dbname)=)(\w[\w ]*=[^\s;]*[\s;]*)+")
_TOP_FOLDER = re.compile(r"(/|[A-Za-z]:\\)[\w.-]{1,100}(?=[/\\]|$)")
_LONGEST = 4096

Kind: TypeAlias = Literal[
    "function",
    "constant",
    "setting",  # Given to a partial.
    "object",  # A library's, by its class.
    "attribute",  # Within a library's object.
    "memo",  # What may differ with no edit, such as the contents of a functools.cache.
    "file",
    "variable",  # Of the environment.
    "unseen",  # It cannot be read.
]
Parts: TypeAlias = dict[str, str]
"""`KIND PORTABLE EXACT` by place, such as `CONFIG.model`. The function's own place is empty."""

LOCAL = "-"
"""In place of a portable hash, for what two machines need not agree on."""
UNSEEN = f"unseen {LOCAL} {LOCAL}"
EMPTY = "empty"

_STEP = re.compile(r"[.\[']")


def is_credential(name: str, text: str) -> bool:
    """By its name and its form together: a prompt may well be called PASSWORD."""
    if len(text) > _LONGEST:
        return False
    if _NAME.search(name):
        return bool(_ONE_WORD.fullmatch(text))
    return bool((_RANDOM if _UNCLEAR_NAME.search(name) else _KEY).fullmatch(text))


def is_credential_variable(name: str, text: str) -> bool:
    """In the environment, a key or a token is seldom anything else."""
    is_key = bool(_UNCLEAR_NAME.search(name)) and not _SETTING.search(name)
    return is_key or is_credential(name, text)


def without_credentials(name: str, text: str) -> str:
    """What counts of a text that goes by that name."""
    if is_credential(name, text):
        return ""
    if url := _URL.fullmatch(text):
        query = (each.partition("=") for each in (url[4] or "").split("&"))
        kept = ["".join(each) for each in query if not _is_secret_field(each[0], each[2])]
        return f"{url[1]}{url[2]}{url[3]}?{'&'.join(kept)}"
    if len(text) < _LONGEST and "\n" not in text and _IN_CONNECTION.search(text):
        return _IN_CONNECTION.sub("", text) if _CONNECTION.match(text) else text
    return text


def without_location(text: str) -> str:
    """What two machines agree on: no host, and no path that starts at the root."""
    if url := _URL.fullmatch(text):
        return f"{url[3]}?{url[4]}"
    top = _TOP_FOLDER.match(text)
    return "" if top and "\n" not in text and Path(top[0]).is_dir() else text


def _is_secret_field(name: str, text: str) -> bool:
    return name.lower() in ("key", "token", "sig") or is_credential(name, text)


class Part(NamedTuple):
    kind: str
    portable: str
    """Leaves out locations. That of bytecode starts with the version of Python and a colon."""
    exact: str

    @classmethod
    def of(cls, stored: str) -> "Part":
        return cls(*stored.split())


def hash_of(content: str | bytes) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]


NONE = hash_of("None")
ZEROS = frozenset(map(hash_of, ("0", "0.0")))
_BLANK = ZEROS | {NONE, *map(hash_of, (f"{EMPTY} dict", f"{EMPTY} list", "False"))}


def is_blank(stored: str | None) -> bool:
    """Whether it is as a counter, a log or a lazily made value starts."""
    return stored is None or Part.of(stored).exact in _BLANK


def unseen_in(parts: Parts) -> list[str]:
    return [name for name, part in parts.items() if part == UNSEEN]


def is_below(name: str, places: Collection[str]) -> bool:
    """Whether a place lies within one of those, as `a.b[0]` does in `a`."""
    return any(step.start() and name[: step.start()] in places for step in _STEP.finditer(name))

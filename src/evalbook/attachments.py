"""Files inside JSON values: what they are, where their bytes are, and how they are written.

Any place that has a digest has the right bytes, so a value need not remember where it was read.

No encoder spells `$` as an escape, so data that has the key `$attachment` is never taken for
a reference, and what earlier releases stored means what it did. This is part of the format.
"""

import atexit
import base64
import functools
import hashlib
import json
import mimetypes
import os
import re
import secrets
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, Protocol, Self

from evalbook.errors import DataError, NotFoundError, StoreError, UsageError, no_room

UNKNOWN = "application/octet-stream"
PATTERN = r"[a-z0-9][a-z0-9.+_-]{0,126}/[a-z0-9][a-z0-9.+_-]{0,126}"

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"%PDF-",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mpeg": rb"ID3[\x02-\x04]|\xff[\xfb\xf3\xf2]",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "audio/mp4": rb"....ftypM4A",
}
_ALIASES = {
    "image/jpg": "image/jpeg",
    "audio/mp3": "audio/mpeg",
    "audio/x-wav": "audio/wav",
    "audio/wave": "audio/wav",
    "audio/vnd.wave": "audio/wav",
}
# Those that some supported release of Python lacks.
_SUFFIXES = {
    ".flac": "audio/flac",
    ".m4a": "audio/mp4",
    ".md": "text/markdown",
    ".ogg": "audio/ogg",
    ".wav": "audio/wav",
    ".webp": "image/webp",
}

MAX_BYTES = 20 * 2**20

MARK = r'{"\u0024attachment":'

_REFERENCE = re.compile(
    rf'{re.escape(MARK)}(\["([0-9a-f]{{64}})","{PATTERN}",\d{{1,18}},'
    r'(?:null|"(?:[^"\\]|\\.)*")\])\}'
)


def read_media_type(given: object) -> str:
    bare = given.partition(";")[0].strip().lower() if isinstance(given, str) else ""
    if not re.fullmatch(PATTERN, bare):
        raise UsageError(f"media_type= takes a type such as 'image/png', not {given!r}.")
    return _ALIASES.get(bare, bare)


def guess(data: bytes, name: str | None) -> str:
    """By the first bytes, since names lie, and else by the name."""
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return media_type
    by_suffix = _table().types_map[True].get(PurePath(name or "").suffix.lower())
    return read_media_type(by_suffix or UNKNOWN)


def suffix_for(media_type: str, name: str | None) -> str:
    own = PurePath(name or "").suffix
    is_plain = re.fullmatch(r"\.[A-Za-z0-9]{1,10}", own)
    return own if is_plain else _table().guess_extension(media_type) or ""


@functools.cache
def _table() -> mimetypes.MimeTypes:
    """Without the machine's own, so that a dataset has one version everywhere."""
    table = mimetypes.MimeTypes()
    for suffix, media_type in _SUFFIXES.items():
        table.add_type(media_type, suffix)
    return table


class Holder(Protocol):
    def attachment(self, digest: str) -> bytes | None: ...


class Content:
    """Shared by all attachments of one digest. Its file lasts as long as any of them."""

    def __init__(self, digest: str) -> None:
        self.digest = digest
        self.file: Path | None = None
        self.holders: list[Holder] = []

    def read(self) -> bytes:
        if self.file:
            return self.file.read_bytes()
        failure = None
        for holder in self.holders:
            try:
                if (data := holder.attachment(self.digest)) is not None:
                    return data
            except StoreError as error:
                failure = failure or error
        raise failure or NotFoundError(
            f"The attachment {self.digest[:12]} is no longer stored: what used it was deleted."
        )


_contents: weakref.WeakValueDictionary[str, Content] = weakref.WeakValueDictionary()
_holders: list[weakref.ref[Holder]] = []
_lock = threading.RLock()


def digest_of(data: bytes) -> str:
    """Stored values name their attachments by it: never change it."""
    return hashlib.sha256(data).hexdigest()


def require_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise DataError(
            f"{name} is over an attachment's limit of {MAX_BYTES >> 20} MiB. Compress or split "
            "it, or keep it outside and store its path as text."
        )


def offer(holder: Holder) -> None:
    """Note a store whose rows name attachments. The latest is asked first."""
    with _lock:
        others = (each for each in _holders if each() not in (None, holder))
        _holders[:] = [weakref.ref(holder), *others]


def content_of(digest: str) -> Content:
    with _lock:
        content = _contents.setdefault(digest, Content(digest))
        content.holders = [holder for each in _holders if (holder := each())]
        return content


def keep(data: bytes) -> Content:
    """On disk, so that a long list of attachments takes no memory."""
    content = content_of(digest_of(data))
    if content.file is None:
        content.file = _written(data)
        weakref.finalize(content, _remove, content.file, os.getpid())
    return content


def lasting_file(content: Content, suffix: str) -> Path:
    """It stays until the process ends, since a path is often kept longer than its attachment."""
    path = _folder() / f"{content.digest}{suffix}"
    if not path.exists():
        _written(content.read()).replace(path)
    return path


def _written(data: bytes) -> Path:
    try:
        descriptor, name = tempfile.mkstemp(dir=_folder())
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
    except OSError as error:
        raise no_room(error) from None
    return Path(name)


@functools.cache
def _folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="evalbook-attachments-"))
    atexit.register(_remove, folder, os.getpid())
    return folder


def _remove(path: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked child must leave its parent's files.
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Attachment:
    """An image, a sound, a PDF or any other file, of up to 20 MiB.

    It may stand anywhere in an input, an expected value or an output. Its bytes are stored once,
    and loaded when they are used. Two are equal if their bytes and media types are.

    Args:
        path_or_bytes: The file or its content. It is copied at once.
        media_type: Such as `image/png`. By default, told from the first bytes or the file's name.

    >>> scan = Attachment(b"%PDF-1.7")
    >>> scan.media_type, scan.data_url()
    ('application/pdf', 'data:application/pdf;base64,JVBERi0xLjc=')
    >>> scan.path().suffix
    '.pdf'
    """

    __slots__ = ("_content", "_media_type", "_name", "_size")

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview,
        media_type: str | None = None,
    ) -> None:
        given = None if media_type is None else read_media_type(media_type)
        self._name: str | None = None
        if isinstance(path_or_bytes, bytes | bytearray | memoryview):
            require_size(memoryview(path_or_bytes).nbytes, "The content")
            data = bytes(path_or_bytes)
        elif isinstance(path_or_bytes, str | os.PathLike):
            data, self._name = _read(Path(path_or_bytes)), Path(path_or_bytes).name
        else:
            raise UsageError(
                f"An Attachment takes a path or bytes, not {type(path_or_bytes).__name__}."
            )
        self._content, self._size = keep(data), len(data)
        self._media_type = given or guess(data, self._name)

    @property
    def data(self) -> bytes:
        """The bytes, which are read anew each time."""
        return self._content.read()

    @property
    def media_type(self) -> str:
        """Such as `image/png`."""
        return self._media_type

    @property
    def name(self) -> str | None:
        """The file's name without its folder, or `None` if it was made from bytes."""
        return self._name

    def data_url(self) -> str:
        """The content as `data:image/png;base64,...`, which models' APIs take."""
        return f"data:{self._media_type};base64,{base64.b64encode(self.data).decode()}"

    def path(self) -> Path:
        """A temporary file with the content, to be read only. It lasts until the process ends."""
        return lasting_file(self._content, suffix_for(self._media_type, self._name))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Attachment):
            return NotImplemented
        return (digest(self), self._media_type) == (digest(other), other._media_type)

    def __hash__(self) -> int:
        return hash(digest(self))

    def __repr__(self) -> str:
        facts = self._name, self._media_type, _size_in_words(self._size), digest(self)[:8]
        return f"<{', '.join(filter(None, facts))}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """With the bytes, since another process may not reach the store."""
        return named, (self.data, self._media_type, self._name)


def digest(attachment: Attachment) -> str:
    return attachment._content.digest


def size(attachment: Attachment) -> int:
    return attachment._size


def named(data: bytes, media_type: str, name: str | None) -> Attachment:
    made = Attachment(data, media_type)
    made._name = name
    return made


def unloaded(content: Content, media_type: str, size: int, name: str | None) -> Attachment:
    made = object.__new__(Attachment)
    made._content, made._media_type, made._size, made._name = content, media_type, size, name
    return made


def _read(path: Path) -> bytes:
    title = repr(str(path)[:200])
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):  # A pipe or a device may never end.
            raise DataError(f"{title} is not a file, so it cannot be attached.")
        require_size(found.st_size, title)
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{title} cannot be attached: {reason}. Check the path.") from None
    require_size(len(data), title)
    return data


def _size_in_words(size: int) -> str:
    if size < 1000:
        return f"{size} B"
    return f"{size / 1000:.0f} kB" if size < 999_500 else f"{size / 1e6:.1f} MB"


def facts_of(attachment: object) -> list[Any]:
    if not isinstance(attachment, Attachment):
        raise TypeError(f"{type(attachment).__name__} has no JSON form")
    return [digest(attachment), attachment.media_type, size(attachment), attachment.name]


def reference_to(attachment: object) -> str:
    return f"{MARK}{json.dumps(facts_of(attachment), separators=(',', ':'))}}}"


def digests_in(texts: Iterable[str]) -> set[str]:
    return {found[2] for text in texts if MARK in text for found in _REFERENCE.finditer(text)}


def encode_with_references(value: Any) -> str:
    """For a value that only the standard library can encode."""
    token, references = secrets.token_hex(16), []

    def stand_in(attachment: object) -> str:
        references.append(reference_to(attachment))
        return token

    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=stand_in)
    remaining = iter(references)
    return re.sub(f'"{token}"', lambda _: next(remaining), text) if references else text


def decode_with_references(text: str) -> Any:
    token = secrets.token_hex(16)

    def attach(fields: dict[str, Any]) -> object:
        if token not in fields:
            return fields
        digest, *facts = fields[token]
        return unloaded(content_of(digest), *facts)

    return json.loads(_REFERENCE.sub(rf'{{"{token}":\1}}', text), object_hook=attach)


def attachments_in(value: Any) -> Iterator[Attachment]:
    if isinstance(value, Attachment):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            if type(each) is not str:
                yield from attachments_in(each)


def replaced(value: Any, by: Callable[[Attachment], Any]) -> Any:
    if isinstance(value, dict):
        return {key: replaced(each, by) for key, each in value.items()}
    if isinstance(value, list):
        return [replaced(each, by) for each in value]
    return by(value) if isinstance(value, Attachment) else value

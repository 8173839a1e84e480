"""What the readers of other tools' logs share: archives, checked shapes, times and settings."""

import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar

import msgspec

from evalbook.binding.signature import is_secret
from evalbook.errors import DataError
from evalbook.files.reading import Unreadable
from evalbook.values import Converter, Json, has_more_values

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

MAX_MEMBER_BYTES, MAX_MEMBER_VALUES = 120_000_000, 3_000_000
_TOO_LARGE = "Run the task without this sample, or keep its large content in files."
MAX_SMALL_UNPACKED_BYTES, MAX_GROWTH = 100_000_000, 500
# Zstandard unpacks all that it is given, whatever size the archive states.
_STEP_BYTES = 4096

_DAMAGE = (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, RuntimeError, OSError, ValueError)

Shape = TypeVar("Shape")
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=10**12)]
Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e10)]

# Wider than `is_secret`: to leave a setting out of a log costs little, and any header may be a key.
_PRIVATE_NAME = re.compile(r"(key|token|headers|cookies?|auth|^env)$", re.IGNORECASE)
_PRIVATE_TEXT = re.compile(
    r"(?<=://)[^/\s@]{1,500}@|\bsk-[\w-]{8,}|\bBearer\s+\S+"
    r"|(?<=[?&])[\w-]{0,50}(key|token|secret|sig|signature|password|code)=[^&\s]*",
    re.IGNORECASE,
)


class Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.names = list(dict.fromkeys(archive.namelist()))

    def read(self, name: str) -> Json:
        """Of several members with one name, the last."""
        if self._archive.getinfo(name).file_size > MAX_MEMBER_BYTES:
            raise Unreadable(
                f"it unpacks to more than the limit of {MAX_MEMBER_BYTES:,} bytes. {_TOO_LARGE}",
                name,
            )
        with _damage_explained(name), self._archive.open(name) as member:
            text = b"".join(iter(lambda: member.read(_STEP_BYTES), b"")).decode()
            if has_more_values(text, MAX_MEMBER_VALUES):
                problem = f"it holds more than the limit of {MAX_MEMBER_VALUES:,} values."
                raise Unreadable(f"{problem} {_TOO_LARGE}", name)
            return json.loads(text)


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with _damage_explained(None):
        archive = zipfile.ZipFile(path)
    with archive:
        limit = MAX_SMALL_UNPACKED_BYTES + MAX_GROWTH * path.stat().st_size
        if sum(member.file_size for member in archive.infolist()) > limit:
            raise Unreadable(
                f"it unpacks to more than the limit of {limit:,} bytes, which is "
                f"{MAX_SMALL_UNPACKED_BYTES:,} and {MAX_GROWTH} times its own size."
            )
        yield Archive(archive)


@contextmanager
def _damage_explained(place: str | None) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except _DAMAGE as error:
        raise Unreadable(
            f"the log is cut off or damaged ({error}). Copy it again, once its run has ended.",
            place,
        ) from None


def shaped(value: object, shape: type[Shape], tool: str, place: str | None = None) -> Shape:
    """Checks a part of a log. NaN and infinity become `None`."""
    try:
        return msgspec.convert(Converter().convert(value, "it"), shape)
    except (msgspec.ValidationError, DataError) as error:
        problem = f"this is not as {tool} writes it: {str(error).rstrip('.')}."
        raise Unreadable(f"{problem} Import the log as it was written.", place) from None


def without_secrets(settings: Json) -> Json:
    if isinstance(settings, dict):
        return {
            name: without_secrets(value)
            for name, value in settings.items()
            if not is_secret(name) and not _PRIVATE_NAME.search(name)
        }
    if isinstance(settings, list):
        return list(map(without_secrets, settings))
    return _PRIVATE_TEXT.sub("…", settings) if isinstance(settings, str) else settings


def filled(settings: dict[str, Json]) -> dict[str, Json]:
    """Those that are set and may be stored."""
    kept = without_secrets(settings)
    return {name: value for name, value in kept.items() if value not in (None, "", {}, [])}

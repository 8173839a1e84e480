"""Reads the JSON files in a zip archive, up to stated limits."""

import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalbook.jsonable import Json, has_more_values
from evalbook.sources.reading import Unreadable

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

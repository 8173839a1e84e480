"""How a source is to be read."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from evalbook.errors import UsageError
from evalbook.records import Trace
from evalbook.values import decode, encode

_LISTS = ("input_keys", "output_keys", "metadata_keys", "json_keys", "attachment_keys", "columns")
_TEXTS = ("id_key", "split_key", "encoding", "delimiter", "sheet", "records_key")
_COLUMN_OPTIONS = (
    "input_keys",
    "output_keys",
    "metadata_keys",
    "id_key",
    "split_key",
    "json_keys",
    "attachment_keys",
)
_FILE_OPTIONS = ("encoding", "delimiter", "columns", "sheet", "records_key")


class _Frame(Protocol):
    @property
    def columns(self) -> object: ...


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


Source: TypeAlias = (
    str | os.PathLike[str] | Iterable[Mapping[Any, Any] | Trace] | _Frame | _ArrowStream
)


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceOptions:
    input_keys: Sequence[str] | None = None
    output_keys: Sequence[str] | None = None
    metadata_keys: Sequence[str] | None = None
    id_key: str | None = None
    split_key: str | None = None
    json_keys: Sequence[str] | None = None
    attachment_keys: Sequence[str] | None = None
    attachment_root: str | os.PathLike[str] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    columns: Sequence[str] | None = None
    sheet: str | None = None
    records_key: str | None = None

    def __post_init__(self) -> None:
        for name in _LISTS:
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, read_names(name, given))
        for name in _TEXTS:
            require_text(name, getattr(self, name))
        if not isinstance(self.attachment_root, str | os.PathLike | None):
            raise UsageError(f"attachment_root= takes a folder, not {self.attachment_root!r}.")
        if self.input_keys == ():
            raise UsageError("input_keys= needs at least one column.")
        if self.columns is not None and not (self.columns and all(map(str.strip, self.columns))):
            raise UsageError("columns= needs a name for every column.")
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _read_delimiter(self.delimiter))
        if self.encoding is not None:
            _check_encoding(self.encoding)

    @classmethod
    def from_json(cls, text: str) -> "SourceOptions":
        stored = decode(text)
        return cls(**{name: stored.get(name) for name in _COLUMN_OPTIONS})

    def to_json(self) -> str:
        """The options that describe the columns. The others hold for one file only."""
        return encode({name: getattr(self, name) for name in _COLUMN_OPTIONS})

    @property
    def keys(self) -> list[str]:
        """Every column that the caller named."""
        lists = (self.input_keys, self.output_keys, self.metadata_keys, self.json_keys)
        named = [key for keys in (*lists, self.attachment_keys) for key in keys or ()]
        return [*named, *filter(None, [self.id_key, self.split_key])]

    def allow_only(self, allowed: Iterable[str], source: str) -> None:
        for name in _FILE_OPTIONS:
            if getattr(self, name) is not None and name not in allowed:
                raise UsageError(f"{name}= does not apply to {source}. Leave it out.")


def require_text(argument: str, given: object) -> None:
    if given is not None and not (isinstance(given, str) and given):
        raise UsageError(f"{argument}= takes text that is not empty, not {given!r}.")


def read_names(argument: str, given: object) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for index, name in enumerate(names):
        if not isinstance(name, str):
            raise UsageError(f"{argument}= takes the names of columns, as text, not {name!r}.")
        if name in names[:index]:
            raise UsageError(f"{argument}= has {name!r} twice.")
    return names


def _read_delimiter(given: str) -> str:
    delimiter = "\t" if given == r"\t" else given  # As a shell passes it on.
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UsageError(f"delimiter= takes one character, such as ';' or '\\t', not {given!r}.")
    return delimiter


def _check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"encoding={encoding!r} is not a text encoding. Usual ones are 'cp1252' and 'utf-16'."
        ) from None

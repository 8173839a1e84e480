"""How a source is to be read. Each option is declared once, for its checks and for its flag."""

import functools
import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from evalbook.errors import UsageError, mention, option
from evalbook.files.reading import find_column
from evalbook.records import Trace
from evalbook.values import Json, decode, encode

EXPECTED_NAMES = ("expected", "reference", "ideal", "target")
"""Of a column of expected values. Another name here would move the versions of users' files."""

# A column that is called `output` holds the expected value in a dataset, but not among results.
EXPECTED_IN_DATASETS = (*EXPECTED_NAMES, "output")
EXPECTED_IN_RESULTS = (*EXPECTED_NAMES, "ground_truth", "expected_output")

Takes: TypeAlias = Literal["column", "columns", "names", "text", "folder"]


class _Frame(Protocol):
    @property
    def columns(self) -> object: ...


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self) -> object: ...


Source: TypeAlias = (
    str | os.PathLike[str] | Iterable[Mapping[Any, Any] | Trace] | _Frame | _ArrowStream
)


class Declaration(NamedTuple):
    takes: Takes
    help: str
    short_flag: str | None


def _declare(takes: Takes, help: str, short_flag: str | None = None) -> Any:
    return field(default=None, metadata={"declared": Declaration(takes, help, short_flag)})


def declared(options: type) -> dict[str, Declaration]:
    """The options of a class that users can give, by name."""
    return {each.name: each.metadata["declared"] for each in fields(options) if each.metadata}


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How a file becomes rows."""

    columns: Sequence[str] | None = _declare("names", "The names, for a table with no header.")
    encoding: str | None = _declare("text", "[default: utf-8]")
    delimiter: str | None = _declare(
        "text", "[default: a comma, semicolon or tab, as the file has]"
    )
    sheet: str | None = _declare("text", "Of a workbook with several.")
    records_key: str | None = _declare("text", "The key of the list of rows, in JSON or YAML.")

    def __post_init__(self) -> None:
        for name, declaration in declared(type(self)).items():
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _read(name, declaration.takes, given))

    @functools.cached_property
    def roles(self) -> dict[str, Sequence[str]]:
        """The columns that the caller named, by option."""
        return {
            name: [given] if each.takes == "column" else given
            for name, each in declared(type(self)).items()
            if each.takes in ("column", "columns") and (given := getattr(self, name)) is not None
        }

    @property
    def keys(self) -> list[str]:
        """Every column that the caller named."""
        return list(dict.fromkeys(key for keys in self.roles.values() for key in keys))

    def respelt(self, columns: Sequence[str], also: Iterable[str] = ()) -> tuple[str, ...]:
        """A column that the caller named, here or in `also`, takes the caller's spelling."""
        named = self.keys
        spelling = {find_column(key, columns): key for key in (*also, *named)}
        return tuple(name if name in named else spelling.get(name, name) for name in columns)

    def allow_only(self, allowed: Collection[str], source: str) -> None:
        """Refuse the other options of files."""
        self._refuse(declared(FileOptions), source, allowed)

    def refuse_columns(self, source: str, *, but: Collection[str] = ()) -> None:
        self._refuse(self.roles, source, but)

    def _refuse(self, names: Iterable[str], source: str, allowed: Collection[str]) -> None:
        for name in names:
            if getattr(self, name) is not None and name not in allowed:
                raise UsageError(option(name) + f" does not apply to {source}. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(FileOptions):
    """How rows become examples."""

    input_keys: Sequence[str] | None = _declare("columns", "What the task gets.", "--input")
    output_keys: Sequence[str] | None = _declare("columns", "The expected value.", "--output")
    metadata_keys: Sequence[str] | None = _declare(
        "columns", "What results can be sliced by.", "--metadata"
    )
    id_key: str | None = _declare("column", "[default: id, else from the input]")
    split_key: str | None = _declare("column", "Names each example's split.")
    json_keys: Sequence[str] | None = _declare("columns", "Columns whose cells are JSON text.")
    attachment_keys: Sequence[str] | None = _declare(
        "columns", "Columns whose cells are paths of files to attach."
    )
    attachment_root: str | os.PathLike[str] | None = _declare(  # noqa: RUF009  It is a field.
        "folder", "Where those files must lie. [default: the file's folder]"
    )

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "SourceOptions":
        """Of a function that takes every one of them."""
        return cls(**{name: arguments[name] for name in declared(cls)})

    @classmethod
    def from_json(cls, text: str) -> "SourceOptions":
        return cls(**{name: each for name, each in decode(text).items() if name in declared(cls)})

    def to_json(self) -> str:
        """The options that describe the columns. The others hold for one file only."""
        names = (name for name, each in declared(SourceOptions).items() if "column" in each.takes)
        return encode({name: getattr(self, name) for name in names})


@dataclass(frozen=True, kw_only=True)
class ResultOptions(FileOptions):
    """How rows become runs."""

    output_key: str | None = _declare("column", "The outputs. [default: output]", "--output")
    score_keys: Sequence[str] | None = _declare(
        "columns", "Become metrics. [default: those named like score or correct]", "--score"
    )
    minimize: Sequence[str] | None = _declare("names", "Scores of which less is better.")
    input_keys: Sequence[str] | None = _declare("columns", "The input.", "--input")
    expected_keys: Sequence[str] | None = _declare("columns", "The expected value.", "--expected")
    metadata_keys: Sequence[str] | None = _declare(
        "columns", "What results can be sliced by. [default: the rest]", "--metadata"
    )
    id_key: str | None = _declare(
        "column", "The example. Rows of one id are repetitions. [default: id]"
    )
    repetition_key: str | None = _declare("column", "Tells an example's repetitions apart.")
    error_key: str | None = _declare("column", "Filled where a run failed. [default: error]")
    latency_key: str | None = _declare("column", "Seconds, or milliseconds if its name ends in ms.")
    cost_key: str | None = _declare("column", "US dollars.")
    json_keys: Sequence[str] | None = _declare("columns", "Columns whose cells are JSON text.")
    system: str | None = _declare("text", "The one to read, of a file that holds several.")

    wanted_metrics: Collection[str] = ()
    """Names that a verdict asks for. A column of such a name holds scores."""
    evaluators: Collection[str] = ()
    """The names of those that will score the outputs."""
    known_input: Json = None
    """An input of the dataset that the rows belong to, whose keys name the columns to match."""

    def __post_init__(self) -> None:
        super().__post_init__()
        of_example = {*(self.input_keys or ()), *(self.expected_keys or ()), self.id_key}
        for key in (self.output_key, *(self.score_keys or ())):
            if key and key in of_example:
                raise UsageError(
                    f"The column {key!r} cannot be both a result and a part of its example."
                )
        for key in self.score_keys or ():
            if key in self.evaluators:
                raise UsageError(f"{key!r} is a column of scores and an evaluator. Rename one.")


def _read(name: str, takes: Takes, given: Any) -> Any:
    if takes in ("columns", "names"):
        return _read_names(name, given)
    if takes == "folder":
        if not isinstance(given, str | os.PathLike):
            raise UsageError(option(name) + f" takes a folder, not {given!r}.")
    elif not (isinstance(given, str) and given):
        raise UsageError(option(name) + f" takes text that is not empty, not {given!r}.")
    if name == "encoding":
        _check_encoding(given)
    return _read_delimiter(given) if name == "delimiter" else given


def _read_names(name: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for index, each in enumerate(names):
        if not isinstance(each, str):
            raise UsageError(option(name) + f" takes the names of columns, as text, not {each!r}.")
        if each in names[:index]:
            raise UsageError(option(name) + f" has {each!r} twice.")
    if name == "input_keys" and not names:
        raise UsageError(mention("{input_keys} needs at least one column."))
    if name == "columns" and not (names and all(map(str.strip, names))):
        raise UsageError(mention("{columns} needs a name for every column."))
    return names


def _read_delimiter(given: str) -> str:
    delimiter = "\t" if given == r"\t" else given  # As a shell passes it on.
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UsageError(
            option("delimiter") + f" takes one character, such as ';' or '\\t', not {given!r}."
        )
    return delimiter


def _check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise UsageError(
            option("encoding") + f" names {encoding!r}, which is not a text encoding. Usual ones "
            "are 'cp1252' and 'utf-16'."
        ) from None

"""What every source of results takes and gives: its options, its cells, and a stream of runs."""

import math
import re
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeAlias

from evalbook.errors import DataError, mention, suggest
from evalbook.files.reading import Unreadable, fold, quoted
from evalbook.rows.clock import from_datetime
from evalbook.rows.experiments import Direction
from evalbook.rows.results import SpanRow
from evalbook.values import Json, encode, storable

# With the words that spreadsheets in other languages save for TRUE and FALSE.
_TRUE = "true pass passed yes y correct wahr vrai verdadero verdadeiro vero waar истина"
_FALSE = "false fail failed no n incorrect falsch faux falso onwaar ложь"
_BOOLEANS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
_NO_ERROR = frozenset({"0", "0.0", "-", "ok", "no", "false", "falsch", "faux", "falso", "onwaar"})
_EMPTY = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"})

_NUMBER = re.compile(r"([-+]?(?:\d+([.,])?\d*|([.,])\d+)(?:e[-+]?\d+)?) ?(\D*)", re.ASCII)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MILLISECONDS = re.compile(r"(?i:(\b|_)(ms|msec|millis|milliseconds)\W*$)|[a-z]Ms$")
_MAX_AMOUNT = 1e9


@dataclass(slots=True)
class ImportedCall:
    """What a source says of one call of a task or scorer. `None` stands for unknown."""

    error: str | None = None
    traceback: str | None = None
    start_time: int | None = None
    latency: float | None = None
    """In seconds."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    is_free: bool = False
    """A cost of 0 is the price of a call, and does not just mean that none was seen."""
    model_calls: int = 0
    """Left at 0, any spending counts as one call."""


@dataclass(slots=True)
class ImportedScore:
    name: str
    score: float | None = None
    label: str | None = None
    explanation: str | None = None
    metadata: dict[str, Json] | None = None
    step: ImportedCall | None = None


@dataclass(slots=True, kw_only=True)
class ImportedRun:
    """One run with its example. Every value is strict JSON."""

    place: str
    """Where it stands in the source, such as `line 3`."""
    example_id: str | None = None
    """Runs of one id are repetitions. Without one, an id is derived from the input."""
    input: Json
    expected: Json = None
    metadata: dict[str, Json] = field(default_factory=dict)
    dataset_row: dict[str, Json] = field(default_factory=dict)
    splits: list[str] = field(default_factory=list)
    repetition: float | str | None = None
    """Any value that tells the repetitions of an example apart, and orders them."""
    system: str | None = None
    """The runs of one example must agree on it."""
    output: Json = None
    step: ImportedCall = field(default_factory=ImportedCall)
    scores: list[ImportedScore] = field(default_factory=list)
    spans: Sequence[SpanRow] = ()
    """Stored as a trace of the run's own, so that the experiment outlives the originals."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Further fields of its `RunRow`."""


@dataclass(frozen=True, slots=True)
class ImportedMetric:
    """What a source says of one metric."""

    kind: str = "CODE"
    direction: Direction = "maximize"
    bounds: tuple[float, float] | None = None


@dataclass(slots=True)
class About:
    """What a source says of its experiment. A reader fills it in while its runs are read."""

    origin: str
    """The source's name in messages."""
    name: str
    params: dict[str, Json] = field(default_factory=dict)
    metadata: dict[str, Json] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    metrics: dict[str, ImportedMetric] = field(default_factory=dict)
    """A metric that is left out has the usual scale."""
    stated_means: dict[str, float] = field(default_factory=dict)
    planned_runs: int = 0
    """How many the source was to have, if it says."""
    disputes: dict[str, str] = field(default_factory=dict)
    """Why a metric's scores cannot be trusted. They are stored as evaluation errors."""

    def check_mean(self, name: str, mean: float, tool: str) -> None:
        """`mean` is of the file's scores, taken by the tool's own rules for failures."""
        stated = self.stated_means.get(name, mean)
        if not math.isclose(mean, stated, abs_tol=1e-6):
            self.disputes[name] = (
                f"{tool} gives {name!r} as {stated:.6g}, but the scores in the file average "
                f"{mean:.6g}. It was computed in another way, or the file was edited. Score the "
                "outputs with an evaluator, or import the scores as a table."
            )


ImportedRuns: TypeAlias = Generator[ImportedRun, None, None]


class SeveralSystems(Unreadable):
    def __init__(self, systems: Iterable[str]) -> None:
        self.systems = list(systems)
        super().__init__(
            f"it holds the results of {len(self.systems):,} systems. "
            + mention("Name one with {system}, or in a verdict as FILE#SYSTEM. ")
            + suggest("", self.systems)
        )


def no_such_system(wanted: str, systems: Iterable[str]) -> Unreadable:
    return Unreadable(f"there is no system {wanted!r}. {suggest(wanted, systems)}")


def is_empty(cell: Json) -> bool:
    return cell is None or (isinstance(cell, str) and fold(cell) in _EMPTY)


def text_of(cell: Json) -> str | None:
    if cell is None or cell == "":
        return None
    return storable(cell if isinstance(cell, str) else encode(cell))


def microseconds(moment: datetime | None) -> int | None:
    return from_datetime(moment.replace(tzinfo=moment.tzinfo or UTC)) if moment else None


def read_error(cell: Json) -> str | None:
    """A column of errors holds messages, or flags."""
    is_none = not cell or is_empty(cell) or (isinstance(cell, str) and fold(cell) in _NO_ERROR)
    return None if is_none else text_of(cell)


def read_repetition(cell: Json) -> float | str | None:
    text = (text_of(cell) or "").strip()
    return float(text) if re.fullmatch(r"\d{1,15}(\.0*)?", text) else text or None


class Numbers:
    """Reads one source's numbers. A column keeps to one decimal mark."""

    def __init__(self) -> None:
        self._marks: dict[str, str] = {}

    def score(self, column: str, cell: Json) -> ImportedScore | None:
        if is_empty(cell):
            return None
        passed = _BOOLEANS.get(fold(cell)) if isinstance(cell, str) else cell
        if isinstance(passed, bool):
            return ImportedScore(column, float(passed), str(passed))
        advice = "a score. Write a number, TRUE or FALSE, pass or fail, or leave it empty"
        return ImportedScore(column, self._read(column, cell, {"": 1, "%": 100}, advice))

    def number(self, column: str, cell: Json) -> float | None:
        return None if is_empty(cell) else self._read(column, cell, {"": 1}, "a number")

    def seconds(self, column: str, cell: Json) -> float | None:
        units = {"": 1000 if _MILLISECONDS.search(column) else 1, "s": 1, "ms": 1000}
        return self._amount(column, cell, units, "a latency. Write seconds, such as 1.5")

    def dollars(self, column: str, cell: Json) -> float | None:
        bare = cell.strip().removeprefix("$") if isinstance(cell, str) else cell
        units = dict.fromkeys(["", "$", "usd"], 1)
        return self._amount(column, bare, units, "a cost. Write US dollars, such as 0.002")

    def _amount(self, column: str, cell: Json, units: dict[str, int], what: str) -> float | None:
        amount = None if is_empty(cell) else self._read(column, cell, units, what)
        if amount is not None and not 0 <= amount < _MAX_AMOUNT:
            raise _refusal(column, cell, f"is not {what}")
        return amount

    def _read(self, column: str, cell: Json, units: dict[str, int], what: str) -> float:
        """`units` has how many of each make one."""
        found = _NUMBER.fullmatch(fold(str(cell)).replace("−", "-"))
        if not found or found[4] not in units:
            raise _refusal(column, cell, f"is not {what}")
        digits, mark = found[1], found[2] or found[3]
        if mark == "," and column not in self._marks and _MAY_BE_THOUSANDS.fullmatch(digits):
            both = f"{digits.replace(',', '.')} or {digits.replace(',', '')}"
            raise _refusal(column, cell, f"could be {both}. Write it as one of those")
        if mark and self._marks.setdefault(column, mark) != mark:
            raise _refusal(
                column, cell, "has another decimal mark than the rows above. Use one throughout"
            )
        if not math.isfinite(number := float(digits.replace(",", "."))):
            raise _refusal(column, cell, "is too large")
        return number / units[found[4]]


def _refusal(column: str, cell: Json, problem: str) -> DataError:
    return DataError(f"in column {quoted(column)}, {quoted(cell)} {problem}.")

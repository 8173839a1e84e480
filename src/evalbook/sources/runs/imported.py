"""What every source of results gives: a stream of runs, and what it says of them as a whole."""

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from evalbook.errors import suggest
from evalbook.jsonable import Json
from evalbook.rows.experiments import Direction
from evalbook.rows.results import SpanRow
from evalbook.sources.reading import Unreadable


@dataclass(slots=True)
class Step:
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
    step: Step | None = None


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
    step: Step = field(default_factory=Step)
    scores: list[ImportedScore] = field(default_factory=list)
    spans: Sequence[SpanRow] = ()
    """Stored as a trace of the run's own, so that the experiment outlives the originals."""


@dataclass(frozen=True, slots=True)
class Scale:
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
    metrics: dict[str, Scale] = field(default_factory=dict)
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
            f"it holds the results of {len(self.systems):,} systems. Name one with system=, or in "
            f"a verdict as FILE#SYSTEM. "
            f"{suggest('', self.systems)}"
        )


def no_such_system(wanted: str, systems: Iterable[str]) -> Unreadable:
    return Unreadable(f"there is no system {wanted!r}. {suggest(wanted, systems)}")

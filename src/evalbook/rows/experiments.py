"""An experiment's own record: its settings, its code, its tags and who is running it."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from evalbook.errors import UsageError
from evalbook.records import EvaluationResult, ExperimentStatus, GitState
from evalbook.rows.datasets import Selection
from evalbook.values import Json

Direction: TypeAlias = Literal["maximize", "minimize"]
StopReason: TypeAlias = Literal["budget", "verdict", "beaten", "failing", "search"]

BUILT_IN_METRICS = ("task_succeeded", "task_latency", "task_cost")

_MAX_LENGTH = 100


def new_id() -> str:
    return secrets.token_hex(6)


def project_of(experiment_id: str) -> str:
    return f"experiment-{experiment_id}"


@dataclass(frozen=True, slots=True)
class Code:
    """What is remembered of a task or evaluator."""

    name: str
    fingerprint: dict[str, str] = field(default_factory=dict)
    """A hash for the function and for each constant and helper that it uses."""
    location: str | None = None
    """`FILE.py:NAME`, when the command line loaded it."""
    state: list[str] | None = None
    """The parts that changed while it ran, such as a counter. Format 0001 did not list them."""
    reads: list[str] | None = None
    """The names that it asks for, such as `input`. `None` if they are not known."""


@dataclass(frozen=True, slots=True)
class EvaluatorRecord:
    code: Code
    kind: str = "CODE"
    direction: Direction = "maximize"
    bounds: tuple[float, float] | None = None
    revision: int = 0
    """Rises with each re-scoring. An evaluation of an older revision is due to be replaced."""
    finished: bool = False
    """Whether this revision has been through every run."""
    choices: dict[str, float] | None = None
    """The score of each label that a judge can give. Format 0001 did not list them."""


@dataclass(frozen=True, slots=True)
class Rescored:
    """The last time that a named key replaced scores of an evaluator."""

    evaluator: str
    by: str
    at: int


@dataclass(frozen=True, slots=True)
class Total:
    """One result of a summary evaluator."""

    evaluator: str
    result: EvaluationResult | None
    error: str | None = None
    reads_scores: bool = True
    """Whether it was given the runs, which hold their evaluations."""
    labels: str | None = None
    """Then, the digest of the labels among those, where it was recorded."""

    @property
    def is_stale(self) -> bool:
        """What it was computed from has changed, so its result was dropped."""
        return self.result is None and self.error is None


@dataclass(frozen=True, slots=True)
class Owner:
    """The process that is running an experiment."""

    token: str
    machine: str
    pid: int
    started: float
    """When the process began, which tells it from a later one with its pid."""


@dataclass(frozen=True, slots=True)
class StopRule:
    """What `stop_early` fixed before the first run."""

    baseline_id: str
    seed: int
    """Gives the order in which the examples run and are counted."""
    bounds: dict[str, tuple[float, float]]
    """Of each metric that is bet on."""
    clusters: str | None = None
    """A hash of how the examples were grouped, if the bets were on clusters."""


@dataclass(frozen=True, slots=True)
class Drop:
    """Why a race dropped a variant."""

    after: int
    """How many examples had been counted. Both means are over those."""
    beaten_by: str
    """The other variant's id."""
    mean: float
    winners_mean: float
    metric: str
    margin: float


@dataclass(frozen=True, slots=True)
class Membership:
    """An experiment's place in a sweep. A sweep is no more than its members."""

    id: str
    name: str
    index: int
    labelled: list[str] = field(default_factory=list)
    """The parameters of which only a label is stored."""
    metric: str | None = None
    """The one that is raced on."""
    margin: float = 0
    drop: Drop | None = None


@dataclass(frozen=True, slots=True)
class Candidate:
    """Parameters that a search kept, since they beat their parent's on a few examples."""

    params: dict[str, Json]
    parent: int | None
    """Its place among the candidates. The first is the original, and has none."""
    score: float
    """On the examples that the search chose by, so the best is flattered."""
    runs: int
    """How many the search had made when this one had its score."""
    experiment_id: str
    """The experiment that holds its runs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    """An optimisation, kept with the experiment that its best runs on the held-out examples."""

    original: dict[str, Json]
    tune: list[str]
    model: str
    metric: str | None
    """`None` until the first scores show which is the default."""
    direction: Direction = "maximize"
    alpha: float
    learning: list[str] = field(default_factory=list)
    """The ids of the examples that the writer may be shown."""
    scoring: list[str] = field(default_factory=list)
    """The ids of those that choose between the candidates."""
    candidates: list[Candidate] = field(default_factory=list)
    replies: int = 0
    unsound: int = 0
    """The writer's replies that were rejected without a run."""
    runs: int = 0
    cost: float | None = 0.0
    ending: str | None = None
    """Why the search went no further, as a sentence."""
    use: int | None = None
    """From 1, which use of the held-out examples this is. Once it is set, the choice stands."""
    baseline_id: str | None = None
    """The original's experiment on the held-out examples."""

    @property
    def best(self) -> int:
        """The place of the first candidate with the best score."""
        sign = 1 if self.direction == "maximize" else -1
        gains = [sign * each.score for each in self.candidates]
        return gains.index(max(gains)) if gains else 0


@dataclass(frozen=True, slots=True)
class Imported:
    """Marks an experiment whose runs were made elsewhere."""

    due_runs: int
    """How many make it finished. Its examples need not all have as many repetitions."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ExperimentRecord:
    """Stored as one JSON document, so a new field needs a default."""

    id: str
    name: str
    description: str | None = None
    metadata: dict[str, Json] = field(default_factory=dict)
    project_name: str
    created_at: int
    created_by: str | None = None
    """The name of the key that stored it."""
    git: GitState | None = None
    selection: Selection
    example_count: int
    repetitions: int = 1
    cluster: str | bool | None = None
    """What groups examples which are not independent. `False` says that even copies are."""
    task: Code
    params: dict[str, Json] = field(default_factory=dict)
    models: list[str] = field(default_factory=list)
    """Those that the task's spans name."""
    sweep: Membership | None = None
    search: Search | None = None
    part_of_search: str | None = None
    """The id of the experiment that has the `search`, and stands for this one in lists."""
    imported: Imported | None = None
    evaluators: dict[str, EvaluatorRecord] = field(default_factory=dict)
    rescored: list[Rescored] = field(default_factory=list)
    """Oldest first."""
    totals: dict[str, Total] = field(default_factory=dict)
    summary_locations: dict[str, str] = field(default_factory=dict)
    """Where the command line loaded each summary evaluator from."""
    prices: dict[str, tuple[float, float]] | None = None
    """The user's own, from every call that ran it. Format 0001 did not keep them."""
    wasted: str | None = None
    """From `Spending.to_text`: the calls of the runs that an error of the harness left missing."""
    status: ExperimentStatus
    """As last written. `store.liveness.status_of` also notices a dead process."""
    stop_reason: StopReason | None = None
    stop_rule: StopRule | None = None
    owner: Owner | None = None
    heartbeat_at: int = 0
    labelled_at: int | None = None
    """The last write that was no heartbeat. With that, it tells whether results have changed."""
    tags: list[str] = field(default_factory=list)
    """Filled in when it is read. Only `Store.tag_experiment` changes them."""

    @property
    def planned_runs(self) -> int:
        return self.example_count * self.repetitions

    @property
    def due_runs(self) -> int:
        return self.imported.due_runs if self.imported else self.planned_runs

    @property
    def drop(self) -> Drop | None:
        """`None` again once a dropped variant has been resumed."""
        return self.sweep.drop if self.sweep and self.stop_reason == "beaten" else None


def without_parts(records: Sequence[ExperimentRecord]) -> list[ExperimentRecord]:
    """For a list, in which a search is one entry. A part that holds a tag is listed too."""
    ids = {each.id for each in records}
    return [each for each in records if each.part_of_search not in ids or each.tags]


class TagRow(NamedTuple):
    dataset_id: str
    tag: str
    number: int
    """From 1, for each tag of a dataset. The highest says where the tag is now."""
    holder_id: str
    """An experiment, which may have been deleted since."""
    holder_name: str
    """As it was then."""
    removed: int
    created_at: int
    created_by: str | None


def read_tag(given: object) -> str:
    """Without the `@` that refers to it."""
    tag = given.removeprefix("@") if isinstance(given, str) else ""
    if not (0 < len(tag) <= _MAX_LENGTH and tag.isprintable()) or set(tag) & set(" ,@"):
        raise UsageError(
            f"A tag is one word of up to {_MAX_LENGTH} characters, without a comma or an inner @, "
            f"such as 'production'. {given!r:.120} is not."
        )
    return tag


def spelt(tags: Iterable[str]) -> str:
    return ", ".join(f"@{tag}" for tag in tags)

"""What the rest of evalbook needs from a store. Synchronous, and shaped for batches.

A method that returns a page may cut it short to bound its size. Only an empty page is the end;
`store.paging` does the looping. Repeating a write is harmless.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from evalbook.errors import StoreError
from evalbook.rows.datasets import (
    DatasetRow,
    ExampleOutline,
    ExampleRow,
    HistoryRow,
    Selection,
    VersionRow,
)
from evalbook.rows.experiments import ExperimentRecord, TagRow
from evalbook.rows.keys import ADMIN, EDITOR, LABELLER, VIEWER, KeyRow
from evalbook.rows.results import (
    Answer,
    Batch,
    CacheOutline,
    EntryRow,
    EvaluationRow,
    MetricOutline,
    RunColumns,
    RunCounts,
    RunRow,
    ScoreColumns,
    SpanRow,
    UsageColumns,
)
from evalbook.rows.traces import (
    Feedback,
    ProjectOutline,
    ScoreRow,
    StateRow,
    TraceFilter,
    TraceOutline,
    TraceRow,
)

PAGE_ROWS = 500
PAGE_CHARACTERS = 8_000_000
MAX_BUSY_SECONDS = 600
"""How long a write waits for other writers."""
ROLE_FOR_CALL: dict[str, str] = {}

Method = TypeVar("Method", bound=Callable[..., object])

Status: TypeAlias = Literal["completed", "failed", "errored", "unpriced"]
Measure: TypeAlias = Literal["score", "latency", "tokens", "cost"]
TraceOrder: TypeAlias = Literal["newest", "oldest", "slowest", "dearest"]

MAX_KIND_LENGTH = 80


class Outage(StoreError):
    """The store is out of reach, and may come back."""


class Conflict(StoreError):
    """Somebody else has changed what an edit was based on."""


class Forbidden(StoreError):
    """The key's role does not allow it."""


@dataclass(frozen=True, slots=True)
class VersionDraft:
    """Where a new version goes."""

    name: str | None
    """`None` names the dataset after its content."""
    description: str | None = None
    make_current: bool = True
    """A dataset's first version is current in any case."""
    dataset_id: str | None = None
    """The id to prefer if the dataset is new, as for a copy."""
    version_id: str | None = None
    """Replaces the content's hash, when the examples are only a part of that version."""
    followed_file: str | None = None
    import_options: str | None = None
    """This and `followed_file` replace the dataset's when the version becomes current."""
    created_by: str | None = None
    """For a copy. Under a named key, that key's name is stored instead."""


@dataclass(frozen=True, slots=True)
class RunQuery:
    experiment_id: str
    ordinals: list[int] | None = None
    """At most `PAGE_ROWS`."""
    failed: bool | None = None
    after: tuple[int, int] | None = None
    """An ordinal and a repetition. The page starts past them, in its own direction."""
    descending: bool = False
    offset: int = 0
    limit: int = PAGE_ROWS


def needs(role: str) -> Callable[[Method], Method]:
    """The role that a server asks of whoever calls the method. Without one, only admins may."""

    def note(method: Method) -> Method:
        ROLE_FOR_CALL[method.__name__] = role
        return method

    return note


class Store(Protocol):
    @needs(EDITOR)
    def put_version(self, draft: VersionDraft, examples: Iterable[ExampleRow]) -> VersionRow:
        """Store the examples as a version, or find the equal one. All or nothing."""

    @needs(EDITOR)
    def edit_dataset(
        self,
        dataset_id: str,
        put: Iterable[ExampleRow],
        remove: list[str],
        based_on: str | None = None,
    ) -> VersionRow:
        """Make a version from the current one. An example that is put replaces that of its id.

        The dataset then follows no file. Raises `Conflict` if an example that is put has changed
        in another way since the version `based_on`.
        """

    @needs(VIEWER)
    def datasets(self, reference: str | None = None) -> list[DatasetRow]:
        """All datasets, or those with this id or name. Newest first."""

    @needs(VIEWER)
    def versions(self, dataset_id: str) -> list[VersionRow]:
        """Newest first."""

    @needs(VIEWER)
    def history(self, dataset_id: str) -> list[HistoryRow]:
        """Newest first."""

    @needs(VIEWER)
    def examples(self, selection: Selection, after: int) -> list[ExampleRow]:
        """A page past the position `after`. The selection names at most `PAGE_ROWS` ids."""

    @needs(VIEWER)
    def outlines(self, selection: Selection, after: int) -> list[ExampleOutline]:
        """Like `examples`, in longer pages."""

    @needs(ADMIN)
    def delete_dataset(self, dataset_id: str) -> None:
        """Its experiments go with it."""

    @needs(EDITOR)
    def discard_dataset(self, dataset_id: str) -> None:
        """Undo a failed import: delete the caller's own unnamed dataset, if nothing uses it."""

    @needs(EDITOR)
    def add_experiment(self, record: ExperimentRecord) -> str | None:
        """Does nothing if the store already has this id. Returns `created_by` as it is stored."""

    @needs(EDITOR)
    def replace_experiment(self, record: ExperimentRecord, token: str | None) -> bool:
        """Replace the record, but only if its stored owner has this token or is the record's.

        Its name, description and `created_by` are kept, as are fields unknown to this release.
        The store itself keeps `rescored` up to date.
        """

    @needs(VIEWER)
    def experiments(
        self, reference: str | None = None, dataset_id: str | None = None
    ) -> list[ExperimentRecord]:
        """All experiments, or those with this id or name, or of this dataset. Newest first."""

    @needs(EDITOR)
    def discard_import(self, experiment_id: str) -> None:
        """Undo a failed import: delete the caller's own, if nobody has labelled it."""

    @needs(EDITOR)
    def describe_experiment(
        self, experiment_id: str, name: str | None, description: str | None
    ) -> None:
        """Also while it runs. `None` leaves a field as it is, and an empty description is none."""

    @needs(EDITOR)
    def tag_experiment(self, experiment_id: str, tag: str, remove: bool) -> None:
        """Move the tag here from any other experiment of its dataset, or take it off this one."""

    @needs(VIEWER)
    def tag_history(self, dataset_id: str | None) -> list[TagRow]:
        """Of one dataset, or of all. Newest first."""

    @needs(ADMIN)
    def delete_experiment(self, experiment_id: str, force: bool = False) -> None:
        """One that holds a tag needs `force`."""

    @needs(LABELLER)
    def write(self, batches: list[Batch]) -> None:
        """Store all or nothing. From whoever runs its experiment, a batch is a heartbeat.

        An experiment has at most one of the batches. A label replaces only the same person's.
        """

    @needs(VIEWER)
    def key_name(self) -> str | None:
        """The name under which the caller's labels are stored, if it has a named key."""

    @needs(VIEWER)
    def count_runs(self, experiment_id: str) -> RunCounts: ...

    @needs(VIEWER)
    def count_evaluations(self, experiment_id: str) -> int:
        """Each person's label counts."""

    @needs(VIEWER)
    def runs(self, query: RunQuery) -> list[RunRow]:
        """A page, by ordinal and then repetition."""

    @needs(VIEWER)
    def evaluations(
        self,
        experiment_id: str,
        ordinals: list[int],
        outdated: bool = False,
        by_person: bool = False,
    ) -> list[EvaluationRow]:
        """The evaluations on at most `PAGE_ROWS` examples.

        `outdated` adds withdrawn labels, and the scores that a re-scoring has yet to replace.
        `by_person` gives each person's label, in place of their consensus.
        """

    @needs(VIEWER)
    def answers(self, experiment_id: str, name: str, start: int, stop: int) -> list[Answer]:
        """Each person's label of this name, in `range(start, stop)`, by run and then person."""

    @needs(VIEWER)
    def metrics(self, experiment_id: str) -> list[MetricOutline]: ...

    @needs(VIEWER)
    def run_columns(self, experiment_id: str, start: int, stop: int) -> RunColumns:
        """The runs whose ordinal is in `range(start, stop)`."""

    @needs(VIEWER)
    def usage_columns(self, experiment_id: str, start: int, stop: int) -> UsageColumns: ...

    @needs(VIEWER)
    def score_columns(
        self, experiment_id: str, name: str, revision: int, start: int, stop: int
    ) -> ScoreColumns:
        """One metric's evaluations, of this revision or later, in `range(start, stop)`."""

    @needs(EDITOR)
    def put_judgements(self, experiment_id: str, values: dict[str, str]) -> None:
        """Keep JSON texts under keys of the caller's choosing."""

    @needs(VIEWER)
    def judgements(self, experiment_id: str, after: str) -> dict[str, str]:
        """A page of those whose key sorts past `after`, in order."""

    @needs(VIEWER)
    def run_of_trace(self, trace_id: str) -> RunRow | None: ...

    @needs(VIEWER)
    def spans(self, trace_ids: list[str]) -> list[SpanRow]:
        """The stored spans of at most `PAGE_ROWS` traces, by start time."""

    @needs(VIEWER)
    def attachment(self, digest: str) -> bytes | None: ...

    @needs(VIEWER)
    def missing_attachments(self, digests: list[str]) -> list[str]:
        """Those of at most `PAGE_ROWS` that the store lacks."""

    @needs(EDITOR)
    def put_attachment(self, data: bytes) -> None:
        """A store calls this itself for the rows that it is given: see `store.attachments`."""

    @needs(EDITOR)
    def drop_unused_attachments(self, digests: list[str]) -> None: ...

    @needs(VIEWER)
    def cache_entry(self, key: str) -> tuple[int, str] | None:
        """When it was made, and its value."""

    @needs(VIEWER)
    def recent_cache_entries(self, example: str | None, not_by: str | None) -> list[EntryRow]:
        """The newest calls, without values: of one example, or not by one experiment, or all."""

    @needs(VIEWER)
    def cache_outline(self) -> CacheOutline: ...

    @needs(EDITOR)
    def put_cache_entries(self, entries: list[EntryRow]) -> None: ...

    @needs(ADMIN)
    def clear_cache(self, before: int | None) -> int:
        """Delete the entries made before this time, or all. Returns their number."""

    @needs(EDITOR)
    def add_spans(self, spans: list[SpanRow]) -> None:
        """Store at most `PAGE_ROWS` spans that came by OTLP. Each joins the others of its trace."""

    @needs(VIEWER)
    def project_names(self) -> list[str]:
        """Sorted. They include those whose traces are gone."""

    @needs(VIEWER)
    def projects(self) -> list[ProjectOutline]:
        """Like `project_names`, but it reads every trace."""

    @needs(VIEWER)
    def trace_keys(
        self, wanted: TraceFilter, before: tuple[int, str] | None, limit: int
    ) -> list[tuple[int, str]]:
        """A page of production traces' or sessions' start times and ids, newest first."""

    @needs(VIEWER)
    def traces(self, trace_ids: list[str]) -> list[TraceRow]:
        """Those that are stored, of at most `PAGE_ROWS` production traces, in the order given."""

    @needs(VIEWER)
    def trace_outlines(self, ids: list[str], sessions: bool) -> list[TraceOutline]:
        """Like `traces`, without content and with scores. The ids may be sessions' keys."""

    @needs(VIEWER)
    def turns(self, keys: list[str]) -> dict[str, list[str]]:
        """The ids of the traces of at most `PAGE_ROWS` sessions, oldest first."""

    @needs(VIEWER)
    def arrivals(self, project: str, after: int) -> list[tuple[int, str]]:
        """A page of sessions' numbers and keys. New spans or scores raise one's number."""

    @needs(VIEWER)
    def trace_scores(self, project: str, ids: list[str], outdated: bool = False) -> list[ScoreRow]:
        """Of at most `PAGE_ROWS` traces or sessions. `outdated` adds other versions' scores."""

    @needs(VIEWER)
    def score_names(self, project: str) -> list[str]:
        """Of all scores on its traces and sessions, sorted."""

    @needs(EDITOR)
    def put_scores(self, rows: list[ScoreRow]) -> None:
        """Each call's results replace those of its version. A deleted trace gets none."""

    @needs(LABELLER)
    def add_feedback(self, feedback: Feedback) -> str | None:
        """In place of the same person's. Returns the annotator as it is stored."""

    @needs(VIEWER)
    def states(self, project: str) -> list[StateRow]: ...

    @needs(EDITOR)
    def swap_states(self, rows: list[StateRow], old_tokens: list[str | None]) -> bool:
        """Store all, if each one's stored token is the old one. `None` stands for no row."""

    @needs(ADMIN)
    def delete_traces(self, wanted: TraceFilter) -> int:
        """Delete a page of production traces with their spans and scores, and say how many."""

    @needs(ADMIN)
    def add_key(self, name: str, role: str, digest: str) -> KeyRow:
        """No other valid key may have the name."""

    @needs(ADMIN)
    def keys(self) -> list[KeyRow]:
        """By name, with those that are revoked."""

    @needs(ADMIN)
    def revoke_key(self, name: str) -> None: ...


class ClosableStore(Store, Protocol):
    def close(self) -> None:
        """Close the connections. The next call opens new ones."""


@dataclass(frozen=True, slots=True)
class RunFilter:
    text: str | None = None
    """Sought in the example, the output, and the errors of the task and the evaluators."""
    status: Status | None = None
    """`errored` means that an evaluator failed, and `unpriced` that the task's cost is unknown."""
    error_kind: str | None = None
    """Of the evaluator's error if the status is `errored`, and otherwise of the task's."""
    metric: str | None = None
    """The one that `errored`, `label`, `lowest` and `highest` refer to. `None` means any."""
    label: str | None = None
    """In any case, unless `metric` has a label that is spelt just so."""
    lowest: float | None = None
    highest: float | None = None
    sort: Measure | None = None
    sort_metric: str | None = None
    """The one whose score is sorted by."""
    descending: bool = False


class ErrorGroup(NamedTuple):
    metric: str | None
    """`None` for the task's own errors."""
    kind: str
    runs: int
    sample: str


def error_kind(error: str) -> str:
    return error.partition(":")[0][:MAX_KIND_LENGTH]

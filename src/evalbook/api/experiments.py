"""Experiments: the handle on one, and the functions that list, tag and delete them."""

import os
from collections.abc import Collection, ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from evalbook.analysis.explanation import Explanation, explain
from evalbook.analysis.groups import Cluster, Key
from evalbook.analysis.results import load_results
from evalbook.analysis.summary import Summary, summarise
from evalbook.api.client import Client, ClientLike, client_for, remembering, store_of
from evalbook.api.datasets import Dataset, find_dataset
from evalbook.api.finding import (
    ExperimentLike,
    resolve,
)
from evalbook.arguments import read_name, require_count
from evalbook.binding.signature import read_params
from evalbook.engine.writer import unsaved_path
from evalbook.errors import NotFoundError, UsageError, require_extra, suggest
from evalbook.exporting import experiment_sheet, export_experiment
from evalbook.records import EvaluationRun, ExperimentInfo, Run, RunStatus
from evalbook.report.progress import counting
from evalbook.rows.clock import to_datetime
from evalbook.rows.experiments import ExperimentRecord, read_tag, without_parts
from evalbook.rows.results import RunKey, RunRow
from evalbook.store.liveness import status_of
from evalbook.store.paging import experiment_by_id, parts_of, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery, Store
from evalbook.values import Json, storable

if TYPE_CHECKING:
    import pandas


Info = TypeVar("Info", bound=ExperimentInfo)

_PANDAS_TYPES: dict[str, Any] = {
    "text": object,
    "json": object,
    "integer": "Int64",
    "number": "float64",
    "time": "datetime64[us, UTC]",
}


def read_runs(client: Client, query: RunQuery, limit: int | None = None) -> Iterator[Run]:
    store = store_of(client)
    for page in run_pages(store, query, limit):
        for row, evaluations in with_evaluations(store, page):
            yield remembering(client, row.to_record(evaluations))


def find_run(store: Store, run_id: str) -> RunRow | None:
    key = RunKey.parse(run_id)
    found = store.runs(_query_for(key)) if key else []
    return found[0] if found and found[0].key == key else None


class Runs(Mapping[str, Run]):
    """Runs by id, in dataset and then repetition order."""

    def __init__(self, client: Client, experiment_id: str) -> None:
        self._client, self._experiment_id = client, experiment_id

    def __len__(self) -> int:
        return sum(store_of(self._client).count_runs(self._experiment_id))

    def __iter__(self) -> Iterator[str]:
        for page in run_pages(store_of(self._client), RunQuery(self._experiment_id)):
            yield from (row.key.id for row in page)

    def __getitem__(self, run_id: str) -> Run:
        key = RunKey.parse(run_id) if isinstance(run_id, str) else None
        if key and key.experiment_id == self._experiment_id:
            for run in read_runs(self._client, _query_for(key), limit=1):
                if run.id == run_id:
                    return run
        raise KeyError(run_id)

    def __repr__(self) -> str:
        return f"<{len(self):,} runs, by id>"

    def values(self) -> ValuesView[Run]:
        return _Values(self)

    def items(self) -> ItemsView[str, Run]:
        return _Items(self)

    def _stream(self) -> Iterator[Run]:
        return read_runs(self._client, RunQuery(self._experiment_id))


class _Values(ValuesView[Run]):
    _mapping: Runs

    def __iter__(self) -> Iterator[Run]:
        return self._mapping._stream()


class _Items(ItemsView[str, Run]):
    _mapping: Runs

    def __iter__(self) -> Iterator[tuple[str, Run]]:
        return ((run.id, run) for run in self._mapping._stream())


class EvaluationRuns(Collection[EvaluationRun]):
    def __init__(self, client: Client, experiment_id: str) -> None:
        self._client, self._experiment_id = client, experiment_id

    def __len__(self) -> int:
        return store_of(self._client).count_evaluations(self._experiment_id)

    def __iter__(self) -> Iterator[EvaluationRun]:
        store = store_of(self._client)
        for page in run_pages(store, RunQuery(self._experiment_id)):
            for _, rows in with_evaluations(store, page, by_person=True):
                yield from (row.to_record() for row in rows)

    def __contains__(self, evaluation: object) -> bool:
        return any(each == evaluation for each in self)

    def __repr__(self) -> str:
        return f"<{len(self):,} evaluations>"


def _query_for(key: RunKey) -> RunQuery:
    return RunQuery(
        key.experiment_id, [key.ordinal], after=(key.ordinal, key.repetition - 1), limit=1
    )


@dataclass(frozen=True, repr=False)
class Experiment(ExperimentInfo):
    """An experiment with its results, which are read from the store as they are needed.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> experiment.summary().runs, experiment.to_pandas()["output"].tolist()
    (1, ['A'])
    >>> experiment.export("runs.csv")
    """

    @property
    def runs(self) -> Mapping[str, Run]:
        """By id, in dataset and then repetition order."""
        return Runs(client_for(None, self), self.id)

    @property
    def evaluation_runs(self) -> Collection[EvaluationRun]:
        """Every evaluation and each person's label, in the order of the runs."""
        return EvaluationRuns(client_for(None, self), self.id)

    def summary(self, by: Key | None = None, *, cluster: Cluster = None) -> Summary:
        """Each metric's mean and counts, and those of each slice.

        `by` is a metadata key, a path such as `"input.language"`, or a function of the `Example`.
        `cluster` is as in `compare`.
        """
        return summarise(load_results(*self._stored()), by, cluster)

    def explain(self, metric: str | None = None, *, cluster: Cluster = None) -> Explanation:
        """Search for the examples on which it is weak.

        Args:
            metric: By default, the first whose scores vary.
            cluster: As in `compare`, it groups examples which are not independent.

        >>> run_experiment([{"input": "a"}], str.upper, [len], progress=False).explain().findings
        []
        """
        from evalbook.evaluators.summaries import subject_for

        return explain(subject_for(load_results(*self._stored()), metric, cluster))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a row for each run to `path`, as `.jsonl`, `.json`, `.csv` or `.parquet`.

        A `.db` file is a store that holds this experiment alone, and serves as a baseline.
        """
        export_experiment(*self._stored(), path, len(self.runs), counting)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each run, with the columns of an export."""
        require_extra("pandas", "to_pandas()", "pandas")
        import pandas

        columns, rows = experiment_sheet(*self._stored())
        frame = pandas.DataFrame(rows, columns=list(columns), dtype=object)
        return frame.astype({name: _PANDAS_TYPES[kind] for name, kind in columns.items()})

    def __repr__(self) -> str:
        return f"<Experiment {self.name!r} ({self.id}), {self.status}>"

    def _stored(self) -> tuple[Store, ExperimentRecord]:
        store = store_of(client_for(None, self))
        for record in store.experiments(self.id):
            return store, record
        raise NotFoundError(f"The experiment {self.name!r} ({self.id}) has been deleted.")


def get_experiment(experiment: ExperimentLike, *, client: ClientLike = None) -> Experiment:
    """Find an `experiment` in the store `client`, by id, name (the newest) or `"@tag"`.

    >>> _ = run_experiment([{"input": 1}], lambda x: x, experiment_name="first", progress=False)
    >>> [run.output for run in get_experiment("first").runs.values()]
    [1]
    """
    [found] = resolve(experiment, client=client)
    return described(Experiment, found.client, found.record)


def get_experiment_info(experiment: ExperimentLike, *, client: ClientLike = None) -> ExperimentInfo:
    """The settings and status of an `experiment` in the store `client`, without its runs.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> get_experiment_info(experiment.id).status
    'COMPLETED'
    """
    [found] = resolve(experiment, client=client)
    return described(ExperimentInfo, found.client, found.record)


def get_experiment_runs(
    experiment: ExperimentLike,
    *,
    limit: int | None = None,
    offset: int = 0,
    status: RunStatus | Literal["COMPLETED", "FAILED"] | None = None,
    client: ClientLike = None,
) -> list[Run]:
    """Runs in dataset and then repetition order.

    Args:
        experiment: Its object, id or name.
        limit: The most to return.
        offset: How many to pass over.
        status: Keeps only the runs that completed, or those that failed.
        client: The store, if not the default.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> get_experiment_runs(experiment, status="FAILED")
    []
    """
    require_count("offset", offset, least=0)
    if limit is not None:
        require_count("limit", limit, least=0)
    statuses = list(map(str, RunStatus))
    if status is not None and status not in statuses:
        raise UsageError(f"status={status!r} is unknown. {suggest(str(status), statuses)}")
    [(client, record, _)] = resolve(experiment, client=client)
    failed = None if status is None else status == RunStatus.FAILED
    query = RunQuery(record.id, failed=failed, offset=min(int(offset), record.planned_runs))
    return list(read_runs(client, query, limit))


def list_experiments(
    dataset: Dataset | str | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    tag: str | None = None,
    client: ClientLike = None,
) -> list[Experiment]:
    """Experiments, newest first. An optimisation is one: its best, on the held-out examples.

    Args:
        dataset: Keeps those on this dataset.
        params: Keeps those that have these parameters, whatever others they have.
        tag: Keeps those that hold this tag, one for each dataset at most.
        client: The store, if not the default.

    >>> list_experiments(client="empty.db")
    []
    """
    client = client_for(client, dataset)
    dataset_id = None if dataset is None else find_dataset(client, dataset).id
    records = without_parts(store_of(client).experiments(dataset_id=dataset_id))
    if tag is not None:
        tag = read_tag(tag)
        records = [each for each in records if tag in each.tags]
    wanted = read_params(params)
    return [described(Experiment, client, each) for each in records if _has(each.params, wanted)]


def _has(params: dict[str, Json], wanted: dict[str, Json]) -> bool:
    return all(  # 1 equals 1.0, but not True.
        name in params
        and params[name] == value
        and isinstance(params[name], bool) == isinstance(value, bool)
        for name, value in wanted.items()
    )


def delete_experiment(
    experiment: ExperimentLike, *, force: bool = False, client: ClientLike = None
) -> None:
    """Delete an experiment with its runs, evaluations and traces.

    An optimisation's candidates go with it, except those that hold a tag.

    Args:
        experiment: Its object, id or name.
        force: Delete it even if it holds a tag, which then names nothing.
        client: The store, if not the default.

    >>> delete_experiment(run_experiment([{"input": "a"}], str.upper, progress=False))
    """
    [(client, record, _)] = resolve(experiment, client=client)
    store = store_of(client)
    parts = [each for each in parts_of(store, record) if not each.tags]
    for each in (record, *parts):
        store.delete_experiment(each.id, bool(force))
        unsaved_path(each.id).unlink(missing_ok=True)


def described(cls: type[Info], client: Client, record: ExperimentRecord) -> Info:
    info = cls(
        id=record.id,
        name=record.name,
        description=record.description,
        dataset_id=record.selection.dataset_id,
        dataset_version_id=record.selection.version_id,
        project_name=record.project_name,
        metadata=record.metadata,
        repetitions=record.repetitions,
        created_at=to_datetime(record.created_at),
        git=record.git,
        status=status_of(record),
        params=record.params,
        tags=record.tags,
        created_by=record.created_by,
        sweep=record.sweep.id if record.sweep else None,
    )
    return remembering(client, info)


def tag_experiment(
    experiment: ExperimentLike, tag: str, *, remove: bool = False, client: ClientLike = None
) -> Experiment:
    """Move a tag to a finished experiment, from any other on its dataset.

    Args:
        experiment: Its object, id or name.
        tag: One word. After `"production"`, the experiment is also found as `"@production"`.
        remove: Take the tag off it instead.
        client: The store, if not the default.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> tag_experiment(experiment, "production").tags
    ['production']
    >>> get_experiment("@production").id == experiment.id
    True
    """
    tag = read_tag(tag)
    [(client, record, _)] = resolve(experiment, client=client)
    if remove and tag not in record.tags:
        raise UsageError(f"{record.name!r} has no tag {tag!r}. {suggest(tag, record.tags)}")
    store_of(client).tag_experiment(record.id, tag, bool(remove))
    return _read_again(client, record.id)


def update_experiment(
    experiment: ExperimentLike,
    *,
    name: str | None = None,
    description: str | None = None,
    client: ClientLike = None,
) -> Experiment:
    """Rename or describe an experiment, even while it runs. Its id stays.

    Args:
        experiment: Its object, id or name.
        name: The new name. It cannot begin with `@`, as a tag does.
        description: The new description. `""` removes it.
        client: The store, if not the default.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> update_experiment(experiment, name="shouting").name
    'shouting'
    """
    if name is None and description is None:
        raise UsageError("There is nothing to change. Give a name or a description.")
    if not isinstance(description, str | None):
        raise UsageError(f"A description is text, not {type(description).__name__}.")
    [(client, record, _)] = resolve(experiment, client=client)
    name = None if name is None else read_new_name(name, record)
    store_of(client).describe_experiment(record.id, name, description and storable(description))
    return _read_again(client, record.id)


def read_new_name(given: object, record: ExperimentRecord) -> str:
    name = read_name(given, "experiment")
    if name.startswith("@") and name != record.name:
        raise UsageError(f"The name {name!r} would hide a tag. Leave out the @, or set that tag.")
    return name


def _read_again(client: Client, experiment_id: str) -> Experiment:
    if record := experiment_by_id(store_of(client), experiment_id):
        return described(Experiment, client, record)
    raise NotFoundError(f"The experiment {experiment_id} has been deleted.")

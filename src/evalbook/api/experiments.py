"""Experiments: the handle on one, and the functions that find, list and delete them."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from evalbook.analysis.explanation import Explanation, explain
from evalbook.analysis.groups import Cluster
from evalbook.analysis.keys import Key
from evalbook.analysis.results import load_results
from evalbook.analysis.summary import Summary, summarise
from evalbook.api.client import Client, ClientLike, client_for, remembering, store_of
from evalbook.api.datasets import Dataset, find_dataset
from evalbook.api.finding import (
    ExperimentLike,
    resolve,
)
from evalbook.api.runs import EvaluationRuns, Runs, read_runs
from evalbook.api.summary_metrics import subject_for
from evalbook.api.transfer import export_sheet
from evalbook.binding.params import read_params
from evalbook.engine.options import require_count
from evalbook.engine.unsaved import unsaved_path
from evalbook.errors import NotFoundError, UsageError, require_extra, suggest
from evalbook.jsonable import Json
from evalbook.records import EvaluationRun, ExperimentInfo, Run, RunStatus
from evalbook.report.exports.files import SUFFIXES, read_target, write_baseline
from evalbook.report.exports.sheets import experiment_sheet
from evalbook.rows.clock import to_datetime
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.tags import read_tag
from evalbook.store.liveness import status_of
from evalbook.store.protocol import RunQuery, Store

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
        return explain(subject_for(load_results(*self._stored()), metric, cluster))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a row for each run to `path`, as `.jsonl`, `.json`, `.csv` or `.parquet`.

        A `.db` file is a store that holds this experiment alone, and serves as a baseline.
        """
        target = read_target(path, (*SUFFIXES, ".db"))
        if target.suffix.lower() == ".db":
            write_baseline(*self._stored(), target)
        else:
            export_sheet(experiment_sheet(*self._stored()), len(self.runs), target)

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
    """Experiments, newest first.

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
    records = store_of(client).experiments(dataset_id=dataset_id)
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

    Args:
        experiment: Its object, id or name.
        force: Delete it even if it holds a tag, which then names nothing.
        client: The store, if not the default.

    >>> delete_experiment(run_experiment([{"input": "a"}], str.upper, progress=False))
    """
    [(client, record, _)] = resolve(experiment, client=client)
    store_of(client).delete_experiment(record.id, bool(force))
    unsaved_path(record.id).unlink(missing_ok=True)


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

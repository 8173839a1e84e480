"""A handle on one experiment."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from evalbook.api.client import Client, client_for, remembering, store_of
from evalbook.api.runs import EvaluationRuns, Runs
from evalbook.api.summary import Summary, summary_of
from evalbook.errors import NotFoundError, UsageError, require_extra
from evalbook.jsonable import decode
from evalbook.records import ExperimentInfo
from evalbook.rows.clock import to_datetime
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.copying import copy_experiment
from evalbook.store.liveness import status_of
from evalbook.store.paging import examples_by_id, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery, Store
from evalbook.store.sql import SqlStore
from evalbook.store.sqlite import SqliteFile

if TYPE_CHECKING:
    import pandas

Info = TypeVar("Info", bound=ExperimentInfo)


@dataclass(frozen=True, repr=False)
class Experiment(ExperimentInfo):
    """An experiment with its results, which are read from the store as they are needed."""

    @property
    def runs(self) -> Runs:
        """By id, in dataset and then repetition order."""
        return Runs(client_for(None, self), self.id)

    @property
    def evaluation_runs(self) -> EvaluationRuns:
        return EvaluationRuns(client_for(None, self), self.id)

    def summary(self) -> Summary:
        """Each metric's mean and counts. A run whose task failed takes the worst score."""
        return summary_of(*self._stored())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a `.db` file that holds this experiment alone, and serves as a baseline."""
        if Path(path).suffix != ".db":
            raise UsageError(f"{path} must end in .db.")
        _export_store(*self._stored(), Path(path))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each run, with its example, and a column for each metric's score."""
        require_extra("pandas", "to_pandas()", "pandas")
        import pandas

        return pandas.DataFrame(_flat_runs(*self._stored()))

    def __repr__(self) -> str:
        return f"<Experiment {self.name!r} ({self.id}), {self.status}>"

    def _stored(self) -> tuple[Store, ExperimentRecord]:
        store = store_of(client_for(None, self))
        for record in store.experiments(self.id):
            return store, record
        raise NotFoundError(f"The experiment {self.name!r} ({self.id}) has been deleted.")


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
    )
    return remembering(client, info)


def _export_store(store: Store, record: ExperimentRecord, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        database = SqliteFile(draft := Path(folder, path.name))
        copy_experiment(store, SqlStore(database), record)
        database.seal()
        draft.replace(path)


def _flat_runs(store: Store, record: ExperimentRecord) -> Iterator[dict[str, Any]]:
    for page in run_pages(store, RunQuery(record.id)):
        examples = examples_by_id(store, record.selection, (run.example_id for run in page))
        for run, evaluations in with_evaluations(store, page):
            example = examples[run.example_id]
            yield {
                "run_id": run.key.id,
                "example_id": run.example_id,
                "repetition": run.repetition,
                "input": decode(example.input),
                "expected": decode(example.output),
                "output": decode(run.output),
                "error": run.error,
            } | {f"{row.name}.score": row.score for row in evaluations}

"""A handle on one experiment."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from evalbook.api.client import Client, client_for, remembering, store_of
from evalbook.api.runs import EvaluationRuns, Runs
from evalbook.api.summary import Summary, summary_of
from evalbook.api.transfer import export_sheet
from evalbook.errors import NotFoundError, require_extra
from evalbook.records import ExperimentInfo
from evalbook.report.exports.baseline import write_baseline
from evalbook.report.exports.files import SUFFIXES, read_target
from evalbook.report.exports.sheets import experiment_sheet
from evalbook.rows.clock import to_datetime
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.liveness import status_of
from evalbook.store.protocol import Store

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
    """An experiment with its results, which are read from the store as they are needed."""

    @property
    def runs(self) -> Runs:
        """By id, in dataset and then repetition order."""
        return Runs(client_for(None, self), self.id)

    @property
    def evaluation_runs(self) -> EvaluationRuns:
        return EvaluationRuns(client_for(None, self), self.id)

    def summary(self, by: str | None = None) -> Summary:
        """Each metric's mean and counts. A run whose task failed takes the worst score."""
        return summary_of(*self._stored(), by)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a row for each run, as `.jsonl`, `.json`, `.csv` or `.parquet`.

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

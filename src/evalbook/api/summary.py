"""The summary as users get it: one that prints itself."""

from dataclasses import dataclass
from typing import Any

from evalbook.analysis import summary
from evalbook.analysis.results import load_results
from evalbook.report.summary import show_summary
from evalbook.report.terminal import plain
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.protocol import Store


@dataclass(frozen=True, repr=False)
class Summary(summary.Summary):
    """An experiment's means, each with its interval and counts, and its latency and usage."""

    def __repr__(self) -> str:
        return plain(show_summary(self))

    def _repr_html_(self) -> str:
        from evalbook.report.html.documents import summary_in_notebook

        return summary_in_notebook(self)


def summary_of(store: Store, record: ExperimentRecord, by: str | None) -> Summary:
    outlines = summary.Outlines(store, record.selection)
    return _printing(summary.summarise(load_results(store, record), outlines, by))


def _printing(found: summary.Summary) -> Summary:
    slices = {name: _printing(part) for name, part in found.slices.items()}
    fields: dict[str, Any] = {**vars(found), "slices": slices}
    return Summary(**fields)

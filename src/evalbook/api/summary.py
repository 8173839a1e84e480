"""The summary as users get it: one that prints itself."""

from dataclasses import dataclass

from evalbook.analysis import summary
from evalbook.analysis.results import load_results
from evalbook.report.summary import show_summary
from evalbook.report.terminal import plain
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.protocol import Store


@dataclass(frozen=True, repr=False)
class Summary(summary.Summary):
    """An experiment's means, each with its counts, and its latency and usage."""

    def __repr__(self) -> str:
        return plain(show_summary(self))


def summary_of(store: Store, record: ExperimentRecord) -> Summary:
    return Summary(**vars(summary.summarise(load_results(store, record))))

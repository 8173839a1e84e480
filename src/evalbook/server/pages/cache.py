"""Keeps the analyses that are slow to work out, until their experiments change."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import ParamSpec, TypeVar

from cachetools import LRUCache, cached

from evalbook.analysis.audit import Audit
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.explanation import Depth, Explanation, explain
from evalbook.analysis.history import History
from evalbook.analysis.labelling import Sample, sample_for
from evalbook.analysis.results import Results, default_metrics, load_results
from evalbook.analysis.summary import Summary, summarise
from evalbook.api.client import Client
from evalbook.api.comparing import compare_loaded
from evalbook.api.datasets import get_dataset
from evalbook.api.health import audit, history
from evalbook.evaluators.summaries import subject_for
from evalbook.rows.datasets import Selection, hash_text
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.liveness import status_of
from evalbook.store.protocol import Store
from evalbook.values import canonical, decode

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_MAX_KEYS = 12
_MAX_VALUES_OF_A_KEY = 50


def state_of(*records: ExperimentRecord) -> str:
    """A hash that changes whenever the results or the status of these experiments do."""
    # Every write changes the record. Only the death of its process leaves no mark.
    return hash_text(repr([(record, status_of(record)) for record in records]))


class AnalysisCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.results = _keeping(4, self._results)
        self.summary = _keeping(200, self._summary, self._key_with_dataset)
        self.comparison = _keeping(4, self._comparison, self._key_with_dataset)
        self.explanation = _keeping(8, self._explanation)
        self.verdicts = _keeping(4, self.results, _key_without_labels)
        """Results that outlast people's labels, so that their own grids may be out of date."""
        self.sample = _keeping(8, self._sample, _key_without_labels)
        self.history = _keeping(4, self._history)
        self.audit = _keeping(2, self._audit)
        self._keys_of = _keeping(200, self._slicing_keys)

    def slicing_keys(self, record: ExperimentRecord) -> list[str]:
        """The metadata keys that sort the version's first examples into a few groups."""
        return self._keys_of(record.selection.dataset_id, record.selection.version_id)

    def _key_with_dataset(self, *arguments: Hashable) -> Hashable:
        """Slices may be read from the dataset's newest version."""
        is_sliced = any(isinstance(each, str) for each in arguments)
        records = [each for each in arguments if is_sliced and isinstance(each, ExperimentRecord)]
        datasets = (self._store.datasets(each.selection.dataset_id) for each in records)
        return _key(*arguments), *(row.version_id for rows in datasets for row in rows)

    def _results(self, record: ExperimentRecord) -> Results:
        return load_results(self._store, record)

    def _sample(self, record: ExperimentRecord, judge: str | None, /) -> Sample:
        results = self.verdicts(record)
        return sample_for(results, None if judge is None else results.metrics[judge])

    def _summary(self, record: ExperimentRecord, by: str | None, /) -> Summary:
        return summarise(self.results(record), by)

    def _comparison(
        self,
        baseline: ExperimentRecord,
        candidate: ExperimentRecord,
        by: str | None,
        summary: str | None,
        /,
    ) -> Comparison:
        """`summary` names a stored classification that is judged too."""
        before, after = self.results(baseline), self.results(candidate)
        metrics = None if summary is None else [*default_metrics(before, after), summary]
        return compare_loaded(before, after, metrics=metrics, by=by)

    def _explanation(
        self,
        baseline: ExperimentRecord | None,
        record: ExperimentRecord,
        summary: str | None,
        metric: str | None,
        depth: Depth,
        /,
    ) -> Explanation | None:
        if baseline is None:
            return explain(subject_for(self.results(record), metric), depth)
        subject = self.comparison(baseline, record, None, summary)._subject(metric)
        return explain(subject, depth) if subject else None

    def _history(
        self,
        client: Client,
        dataset_id: str,
        name: str,
        branch: str | None,
        /,
        *_: ExperimentRecord,
    ) -> History:
        """The records that it reads are given only as the key."""
        return history(dataset_id, name=name, branch=branch, client=client)

    def _audit(
        self,
        client: Client,
        dataset_id: str,
        version: str,
        metric: str | None,
        /,
        *_: ExperimentRecord,
    ) -> Audit:
        dataset = get_dataset(dataset_id, version=version, client=client)
        return audit(dataset, metric=metric, client=client)

    def _slicing_keys(self, dataset_id: str, version_id: str) -> list[str]:
        outlines = self._store.outlines(Selection(dataset_id, version_id), 0)
        values = defaultdict(set)
        for text in {outline.metadata for outline in outlines}:
            for key, value in decode(text).items():
                values[key].add(canonical(value))
        most = min(_MAX_VALUES_OF_A_KEY, len(outlines) - 1)
        return sorted(key for key, seen in values.items() if 1 < len(seen) <= most)[:_MAX_KEYS]


def _keeping(
    size: int, function: Callable[Arguments, Value], key: Callable[..., Hashable] | None = None
) -> Callable[Arguments, Value]:
    """Requests that want the same value at once wait for the first."""
    return cached(LRUCache(size), key or _key, condition=threading.Condition())(function)


def _key(*arguments: Hashable) -> Hashable:
    return tuple(
        state_of(each) if isinstance(each, ExperimentRecord) else each for each in arguments
    )


def _key_without_labels(record: ExperimentRecord, *others: Hashable) -> Hashable:
    # While it has an owner, others' scores too are noted only in `labelled_at`.
    return _key(record if record.owner else replace(record, labelled_at=None), *others)

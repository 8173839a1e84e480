"""Tells whether an experiment's labels are still those that a summary evaluator read."""

from evalbook.rows.datasets import hash_value
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.paging import chunks
from evalbook.store.protocol import Store


def label_digest(store: Store, record: ExperimentRecord) -> str:
    """A hash of the evaluations that were added from outside the engine, or else empty."""
    names = {
        each.name for each in store.metrics(record.id) if each.evaluator not in record.evaluators
    }
    columns = (store.score_columns(record.id, name, 0, 0, record.example_count) for name in names)
    ordinals = sorted({ordinal for each in columns for ordinal in each.ordinal})
    labels = [
        (row.ordinal, row.repetition, row.name, row.score, row.label, row.explanation)
        for chunk in chunks(ordinals)
        for row in store.evaluations(record.id, chunk)
        if row.name in names
    ]
    return hash_value(sorted(labels, key=lambda each: each[:3])) if labels else ""

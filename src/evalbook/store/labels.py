"""People's labels: one result of several on a run, and whether any has changed."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

from evalbook.binding.evaluator import folded
from evalbook.rows.datasets import hash_value
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import SEVERAL, Answer, EvaluationRow
from evalbook.rows.traces import ScoreRow
from evalbook.store.paging import chunks
from evalbook.store.protocol import Store

Vote = TypeVar("Vote", bound=Hashable)


def majority(votes: Iterable[Vote]) -> Vote | None:
    """What was said most often. `None` for a tie."""
    top = Counter(votes).most_common(2)
    return top[0][0] if top and (len(top) == 1 or top[0][1] > top[1][1]) else None


def consensus(labels: Iterable[EvaluationRow]) -> EvaluationRow:
    """The mean of their scores and the majority of their words. Its explanation lists each."""
    rows = sorted(labels, key=lambda row: row.annotator or "")
    latest = max(rows, key=lambda row: row.end_time)
    standing = [row for row in rows if not row.is_withdrawn] or [latest]
    if len(standing) == 1:
        return standing[0]._replace(annotator=SEVERAL)
    return EvaluationRow(
        *(latest.experiment_id, latest.ordinal, latest.repetition),
        name=latest.name,
        evaluator=latest.evaluator,
        revision=latest.revision,
        kind=latest.kind,
        score=mean_score(standing),
        label=most_said(standing),
        start_time=min(row.start_time for row in standing),
        end_time=latest.end_time,
        explanation="\n".join(map(_line, standing)),
        annotator=SEVERAL,
    )


def merged(rows: Sequence[ScoreRow], target: str) -> ScoreRow:
    """One score, of all that share a name. A session's own come before its turns'."""
    rows = [row for row in rows if row.target == target] or rows
    if len(rows) == 1:
        return rows[0]
    answers = [row.evaluation for row in rows if row.evaluation.error is None]
    return rows[0]._replace(evaluation=consensus(answers)) if answers else rows[0]


def scores_by_name(rows: Iterable[ScoreRow], target: str) -> dict[str, ScoreRow]:
    named = defaultdict(list)
    for row in rows:
        named[row.evaluation.name].append(row)
    return {name: merged(each, target) for name, each in named.items()}


def mean_score(answers: Sequence[Answer | EvaluationRow]) -> float | None:
    scores = [each.score for each in answers if each.score is not None]
    # Unlike a sum of floats, this gives back exactly the score that all of them gave.
    return statistics.mean(scores) if scores[1:] else next(iter(scores), None)


def most_said(answers: Sequence[Answer | EvaluationRow]) -> str | None:
    words = [each.label for each in answers if each.label is not None]
    winner = majority(map(folded, words))
    return next((word for word in words if folded(word) == winner), None)


def _line(row: EvaluationRow) -> str:
    said = row.label or ("no answer" if row.score is None else f"{row.score:g}")
    note = row.explanation or row.error
    return f"{row.annotator or '(no name)'}: {said}" + (f" ({note})" if note else "")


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

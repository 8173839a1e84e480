"""Keeps each person's label, and in `evaluations` the one result that every analysis reads.

A run's only label is that result itself. Once there are more, they are in `labels`.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import TypeAlias

from sqlalchemy import ColumnElement, Connection, and_, func, or_, select

from evalbook.rows.results import SEVERAL, Answer, Batch, EvaluationRow, RunKey
from evalbook.store.callers import caller, held_by_labels, not_yours
from evalbook.store.labels import consensus
from evalbook.store.paging import chunks
from evalbook.store.sql.database import upsert
from evalbook.store.sql.tables import (
    BY_PEOPLE,
    evaluations,
    evaluators_of,
    is_current,
    is_not_withdrawn,
    labels,
)

Place: TypeAlias = tuple[int, int, str]

_LABEL_COLUMNS = labels.c[EvaluationRow._fields]
_KEY = ("experiment_id", "ordinal", "repetition", "name")
_HAS_CONSENSUS = and_(
    evaluations.c.annotator == SEVERAL, *(evaluations.c[each] == labels.c[each] for each in _KEY)
)


def merge_labels(connection: Connection, batch: Batch) -> list[EvaluationRow]:
    """The batch's rows for `evaluations`, once its labels have joined those of other people."""
    if not any(row.kind == "HUMAN" or row.annotator is not None for row in batch.evaluations):
        return batch.evaluations
    evaluators = evaluators_of(connection, batch.experiment_id)
    rows, given = [], []
    for row in batch.evaluations:
        if _is_label(row, evaluators):
            given.append(_signed(connection, batch, row._replace(annotator=row.annotator or None)))
        else:
            rows.append(row._replace(annotator=None))

    people: dict[Place, dict[str, EvaluationRow]] = defaultdict(dict)
    for row in [*_stored(connection, batch.experiment_id, {row.ordinal for row in given}), *given]:
        people[_place(row)][row.annotator or ""] = row
    shared: list[tuple[object, ...]] = []
    for place in dict.fromkeys(map(_place, given)):
        if len(theirs := people[place]) == 1:
            rows += theirs.values()
        else:
            rows.append(consensus(theirs.values()))
            shared += ((*row, person) for person, row in theirs.items())
    upsert(connection, labels, shared)
    return rows


def posted_scores(connection: Connection, batch: Batch) -> list[EvaluationRow]:
    """The batch's rows that are no labels. None may take a name that people's labels have."""
    evaluators = evaluators_of(connection, batch.experiment_id)
    scores = [row for row in batch.evaluations if not _is_label(row, evaluators)]
    column = evaluations.c
    query = select(column.name).where(
        BY_PEOPLE,
        column.experiment_id == batch.experiment_id,
        column.name.in_({row.name for row in scores}),
        column.evaluator.not_in(list(evaluators)),
    )
    if scores and (name := connection.scalar(query.limit(1))) is not None:
        raise held_by_labels(name)
    return scores


def by_person(
    connection: Connection, rows: list[EvaluationRow], *, withdrawn: bool
) -> list[EvaluationRow]:
    """One experiment's rows, with the labels that a consensus stands for in its place."""
    behind = defaultdict(list)
    for ordinals in chunks({row.ordinal for row in rows if row.annotator == SEVERAL}):
        query = select(*_LABEL_COLUMNS).order_by(*labels.primary_key)
        query = query.where(
            labels.c.experiment_id == rows[0].experiment_id, labels.c.ordinal.in_(ordinals)
        )
        for label in map(EvaluationRow._make, connection.execute(query)):
            if withdrawn or not label.is_withdrawn:
                behind[_place(label)].append(label)
    return [
        each
        for row in rows
        for each in (behind[_place(row)] if row.annotator == SEVERAL else [row])
    ]


def count_by_person(connection: Connection, experiment_id: str) -> int:
    alone = select(func.count()).where(is_current(connection, experiment_id), _is_alone())
    shared = select(func.count()).select_from(labels.join(evaluations, _HAS_CONSENSUS))
    shared = shared.where(labels.c.experiment_id == experiment_id, is_not_withdrawn(labels))
    return sum(connection.execute(query).scalar_one() for query in (alone, shared))


def read_answers(
    connection: Connection, experiment_id: str, name: str, start: int, stop: int
) -> list[Answer]:
    queries = {
        evaluations: select(*evaluations.c[Answer._fields]).where(BY_PEOPLE, _is_alone()),
        labels: select(*labels.c[Answer._fields]).join(evaluations, _HAS_CONSENSUS),
    }
    found: list[Answer] = []
    for table, query in queries.items():
        column = table.c
        wanted = query.where(
            column.experiment_id == experiment_id,
            column.name == name,
            column.ordinal.between(start, stop - 1),
            or_(column.score.is_not(None), column.label.is_not(None)),
        )
        found += map(Answer._make, connection.execute(wanted))
    return sorted(found, key=lambda each: (each.ordinal, each.repetition, each.annotator or ""))


def _is_label(row: EvaluationRow, evaluators: Container[str]) -> bool:
    return row.kind == "HUMAN" and row.evaluator not in evaluators


def _is_alone() -> ColumnElement[bool]:
    return evaluations.c.annotator.is_distinct_from(SEVERAL)


def _place(row: EvaluationRow) -> Place:
    return row.ordinal, row.repetition, row.name


def _stored(
    connection: Connection, experiment_id: str, ordinals: Iterable[int]
) -> list[EvaluationRow]:
    query = select(evaluations).where(evaluations.c.experiment_id == experiment_id)
    query = query.where(evaluations.c.kind == "HUMAN")
    pages = (query.where(evaluations.c.ordinal.in_(page)) for page in chunks(ordinals))
    rows = [EvaluationRow._make(row) for page in pages for row in connection.execute(page)]
    return by_person(connection, rows, withdrawn=True)


def _signed(connection: Connection, batch: Batch, label: EvaluationRow) -> EvaluationRow:
    """A named key labels as itself, also in a copy. A reused run's labels stay whose they were."""
    name = caller().name
    if name is None or label.annotator == name or _is_reused(connection, batch, label):
        return label
    if label.annotator is not None:
        raise not_yours(name, label.annotator)
    return label._replace(annotator=name)


def _is_reused(connection: Connection, batch: Batch, label: EvaluationRow) -> bool:
    """Whether that person gave this very label to the run which this one was taken from."""
    for run in batch.runs:
        is_its_run = (run.ordinal, run.repetition) == (label.ordinal, label.repetition)
        if is_its_run and (source := RunKey.parse(run.reused_from or "")):
            original = label._replace(experiment_id=source.experiment_id, ordinal=source.ordinal)
            stored = _stored(connection, source.experiment_id, [source.ordinal])
            return original in (each._replace(revision=0, paid=label.paid) for each in stored)
    return False

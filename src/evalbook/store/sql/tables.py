"""The tables. Most take their columns from a class in `evalbook.rows`.

A change to either needs a migration, and a new fixture: see tests/formats/make.py.
"""

import functools
from collections.abc import Collection, Iterator
from types import NoneType, UnionType
from typing import Any, get_args, get_type_hints

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    DefaultClause,
    Double,
    ForeignKey,
    Index,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    TextClause,
    UniqueConstraint,
    and_,
    bindparam,
    case,
    func,
    or_,
    select,
    text,
    true,
    types,
)

from evalbook.rows.datasets import DatasetRow, ExampleRow, HistoryRow, VersionRow
from evalbook.rows.experiments import TagRow
from evalbook.rows.keys import KeyRow, SessionRow
from evalbook.rows.results import EntryRow, EvaluationRow, RunKey, RunRow, SpanRow
from evalbook.rows.traces import ScoreRow, StateRow, TraceOutline, TraceRow
from evalbook.values import decode

REVISION = "0003"

metadata = MetaData()

# Sorted by code point in every database, whatever its language.
Text = types.Text().with_variant(types.Text(collation="C"), "postgresql")
_TRACED = text("trace_id IS NOT NULL")
_SENT = text("project IS NOT NULL")
# A database uses a partial index only for a query that spells out its condition.
BY_PEOPLE = text("kind = 'HUMAN'")
# PostgreSQL's options wait in an index's `info` until `create`. As arguments, they would load that
# dialect in every command.
_HASHED = {"postgresql_using": "hash"}
_NUMBERS = {int: BigInteger, float: Double}

_CONTENTS = ("score", "label", "error", "explanation", "metadata")


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _part_of(parent: str, *, nullable: bool = False) -> Column[str]:
    reference = ForeignKey(f"{parent}s.id", ondelete="CASCADE")
    return Column(f"{parent}_id", Text, reference, nullable=nullable)


def _partial_index(name: str, *columns: str, where: TextClause) -> Index:
    return Index(name, *columns, sqlite_where=where, info={"postgresql_where": where})


def _columns_of(row: type, but: Collection[str] = ()) -> Iterator[Column[Any]]:
    """One for each field of a row, in its order. A field that may be `None` may be NULL."""
    for name, hint in get_type_hints(row).items():
        kinds = get_args(hint) if isinstance(hint, UnionType) else (hint,)
        if name in but:
            continue
        if name in ("dataset_id", "experiment_id"):
            yield _part_of(name.removesuffix("_id"), nullable=NoneType in kinds)
        else:
            yield Column(name, _NUMBERS.get(kinds[0], Text), nullable=NoneType in kinds)


datasets = Table(
    "datasets",
    metadata,
    *_columns_of(DatasetRow),
    PrimaryKeyConstraint("id"),
    UniqueConstraint("name"),
)

versions = Table(
    "dataset_versions",
    metadata,
    *_columns_of(VersionRow),
    PrimaryKeyConstraint("dataset_id", "id"),
)

history = Table(
    "dataset_history",
    metadata,
    *_columns_of(HistoryRow),
    PrimaryKeyConstraint("dataset_id", "number"),
)

# A row belongs to the versions numbered from first_version to last_version, which is NULL while
# the newest version has it. In every table long text comes last, so that scans can skip it.
examples = Table(
    "examples",
    metadata,
    _part_of("dataset"),
    _required("first_version", BigInteger),
    Column("last_version", BigInteger),
    *_columns_of(ExampleRow),
    PrimaryKeyConstraint("dataset_id", "position", "first_version"),
    examples_by_id := Index("examples_by_id", "dataset_id", "id").ddl_if(dialect="sqlite"),
    # PostgreSQL's usual index refuses text of more than 2,700 bytes.
    Index("examples_by_id_hash", "id", info=_HASHED).ddl_if(dialect="postgresql"),
)

experiments = Table(
    "experiments",
    metadata,
    Column("id", Text, primary_key=True),
    _part_of("dataset"),
    _required("name", Text),
    _required("created_at", BigInteger),
    Column("token", Text),
    _required("heartbeat_at", BigInteger),
    _required("document", Text),
    Column("labelled_at", BigInteger),
    Index("experiments_by_name", "name", info=_HASHED),
    Index("experiments_by_dataset", "dataset_id"),
)

tags = Table(
    "tags", metadata, *_columns_of(TagRow), PrimaryKeyConstraint("dataset_id", "tag", "number")
)

runs = Table(
    "runs",
    metadata,
    *_columns_of(RunRow),
    PrimaryKeyConstraint("experiment_id", "ordinal", "repetition"),
    Index("runs_by_trace", "trace_id"),
)
# As in a migrated store, where the rows that were there needed a value.
runs.c.untimed.server_default = DefaultClause("0")

# `untimed` stands after the long text, so it is read only where it can be set.
_elapsed = runs.c.end_time - runs.c.start_time - func.coalesce(runs.c.harness_time, 0)
run_duration = case(
    (runs.c.cached_calls > 0, None), (_elapsed != 0, _elapsed), (runs.c.untimed == 0, _elapsed)
)

evaluations = Table(
    "evaluations",
    metadata,
    *_columns_of(EvaluationRow),
    PrimaryKeyConstraint("experiment_id", "ordinal", "repetition", "name"),
    _partial_index("evaluations_by_trace", "trace_id", where=_TRACED),
    _partial_index("evaluations_by_people", "experiment_id", "name", "ordinal", where=BY_PEOPLE),
    sqlite_with_rowid=False,
)

# Each person's label, once several have labelled a run. `evaluations` then holds their consensus.
labels = Table(
    "labels",
    metadata,
    *_columns_of(EvaluationRow),
    _required("person", Text),  # The annotator, or empty for none, since a key cannot be NULL.
    PrimaryKeyConstraint("experiment_id", "ordinal", "repetition", "name", "person"),
)

# What a pairwise judge said of the experiment's runs, so that asking again costs nothing.
judgements = Table(
    "judgements",
    metadata,
    _part_of("experiment"),
    _required("key", Text),
    _required("value", Text),
    PrimaryKeyConstraint("experiment_id", "key"),
)

spans = Table(
    "spans",
    metadata,
    *_columns_of(SpanRow),
    PrimaryKeyConstraint("trace_id", "span_id"),
    Index("spans_by_experiment", "experiment_id"),
    Index("spans_by_project", "project", "start_time"),
    _partial_index("spans_by_id", "span_id", where=_SENT),
)

keys = Table("keys", metadata, *_columns_of(KeyRow), PrimaryKeyConstraint("digest"))

sessions = Table("sessions", metadata, *_columns_of(SessionRow), PrimaryKeyConstraint("digest"))
attachments = Table(
    "attachments",
    metadata,
    Column("digest", Text, primary_key=True),
    _required("created_at", BigInteger),
    _required("data", types.LargeBinary),
)

dataset_attachments, experiment_attachments = (
    Table(
        f"{user}_attachments",
        metadata,
        _part_of(user),
        _required("digest", Text),
        PrimaryKeyConstraint(f"{user}_id", "digest"),
        Index(f"{user}_attachments_by_digest", "digest"),
        sqlite_with_rowid=False,
    )
    for user in ("dataset", "experiment")
)

cache = Table(
    "cache",
    metadata,
    *_columns_of(EntryRow),
    PrimaryKeyConstraint("key"),
    Index("cache_by_age", "created_at"),
    Index("cache_by_example", "example", "created_at"),
)

# Production's traces, each derived from its spans.
traces = Table(
    "traces",
    metadata,
    *_columns_of(TraceRow),
    PrimaryKeyConstraint("trace_id"),
    Index("traces_by_project", "project", "start_time", "trace_id"),
    Index("traces_by_session", "session_id", info=_HASHED),
    Index("traces_by_session_key", "session", "start_time", "trace_id"),
)

# Production's sessions, each derived from its traces.
trace_sessions = Table(
    "trace_sessions",
    metadata,
    *_columns_of(TraceOutline, but=("session", "scores")),
    _required("changed", BigInteger),  # Like `arrival`, for the last change to it or its scores.
    Column("release", Text),  # As KEY=VALUE.
    _required("superseded", Text),  # The hashes of attributes that a later turn has otherwise.
    PrimaryKeyConstraint("id"),
    # A project's days are added up from this index alone.
    Index(
        "trace_sessions_by_project",
        *("project", "start_time", "id", "traces", "failed", "latency", "cost"),
    ),
    Index("trace_sessions_by_change", "project", "changed"),
    Index("trace_sessions_by_release", "project", "release", "end_time"),
)

trace_scores = Table(
    "trace_scores",
    metadata,
    *_columns_of(ScoreRow, but=["evaluation"]),
    *_columns_of(EvaluationRow, but=RunKey._fields),
    PrimaryKeyConstraint("target", "name", "version", "source"),
)

# Each session's score of each name, derived from `trace_scores`.
session_scores = Table(
    "session_scores",
    metadata,
    *(_required(name, Text) for name in ("session", "name", "version", "project")),
    _required("start_time", BigInteger),
    Column("score", Double),
    PrimaryKeyConstraint("session", "name", "version"),
    Index("session_scores_by_project", "project", "name", "version", "start_time", "score"),
    sqlite_with_rowid=False,
)

project_states = Table(
    "project_states", metadata, *_columns_of(StateRow), PrimaryKeyConstraint("project", "name")
)

# A name outlives its traces, so that an emptied project is not taken for a misspelt one.
projects = Table(
    "projects",
    metadata,
    Column("name", Text, primary_key=True),
    _required("received_at", BigInteger),  # No session's `changed` is later.
)


_DOCUMENT = select(experiments.c.document).where(experiments.c.id == bindparam("id"))


def create(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":
        for table in metadata.tables.values():
            for index in table.indexes:
                index.dialect_kwargs.update(index.info)
    metadata.create_all(connection, checkfirst=False)


def is_not_withdrawn(table: Table) -> ColumnElement[bool]:
    """The opposite of `EvaluationRow.is_withdrawn`."""
    return or_(table.c.kind != "HUMAN", *(table.c[name].is_not(None) for name in _CONTENTS))


_NOT_WITHDRAWN = is_not_withdrawn(evaluations)


def evaluators_of(connection: Connection, experiment_id: str) -> dict[str, Any]:
    document = connection.scalar(_DOCUMENT, {"id": experiment_id})
    return dict(decode(document)["evaluators"]) if document else {}


def is_current(
    connection: Connection, experiment_id: str, *, withdrawn: bool = False
) -> ColumnElement[bool]:
    """Holds for the experiment's evaluations by the latest revision of each evaluator."""
    rules = current_rules(connection, experiment_id, withdrawn=withdrawn)
    return and_(evaluations.c.experiment_id == experiment_id, rules)


def current_rules(
    connection: Connection, experiment_id: str, *, withdrawn: bool = False
) -> ColumnElement[bool]:
    """`is_current` without the experiment. Equal rules are one object, to be a cache's key."""
    evaluators = evaluators_of(connection, experiment_id).items()
    revisions = tuple((name, each["revision"]) for name, each in evaluators if each["revision"])
    asking = tuple(name for name, each in evaluators if each["kind"] == "HUMAN")
    return _rules(revisions, None if withdrawn else asking)


@functools.lru_cache(64)
def _rules(
    revisions: tuple[tuple[str, int], ...], asking: tuple[str, ...] | None
) -> ColumnElement[bool]:
    column = evaluations.c
    conditions = [or_(column.evaluator != name, column.revision >= at) for name, at in revisions]
    if asking is not None:  # An evaluator's own empty result is a skip, whatever its kind.
        conditions.append(or_(_NOT_WITHDRAWN, *(column.evaluator == name for name in asking)))
    return and_(true(), *conditions)

"""Format 3."""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_KINDS: dict[str, Any] = {"text": _TEXT, "int": sa.BigInteger, "float": sa.Double}


def upgrade() -> None:
    _move_sweep_settings()
    _add_sessions()
    _add_trace_scores()
    op.add_column("runs", sa.Column("harness_time", sa.BigInteger))
    op.add_column("runs", sa.Column("harness_spending", _TEXT))


def _columns(*groups: str) -> Iterator[sa.Column[Any]]:
    """Each group is a type and then names. A name that ends in `?` may be NULL."""
    for kind, *names in map(str.split, groups):
        for name in names:
            yield sa.Column(name.removesuffix("?"), _KINDS[kind], nullable=name.endswith("?"))


def _add_sessions() -> None:
    """Both tables are filled from the spans, after any migration."""
    op.drop_table("traces")
    columns = _columns(
        "text trace_id project",
        "int start_time end_time span_count model_calls input_tokens output_tokens",
        "float cost?",
        "text session_id? session name error? attributes attribute_hashes input output",
    )
    op.create_table("traces", *columns, sa.PrimaryKeyConstraint("trace_id"))
    op.create_index("traces_by_project", "traces", ["project", "start_time", "trace_id"])
    op.create_index("traces_by_session", "traces", ["session_id"], postgresql_using="hash")
    op.create_index("traces_by_session_key", "traces", ["session", "start_time", "trace_id"])

    columns = _columns(
        "text id project session_id?",
        "int start_time end_time traces failed span_count",
        "float latency",
        "int model_calls input_tokens output_tokens",
        "float cost?",
        "text error?",
        "int arrival",
        "text attributes",
        "int changed",
        "text release? superseded",
    )
    op.create_table("trace_sessions", *columns, sa.PrimaryKeyConstraint("id"))
    for name, keys in {
        "project": ["start_time", "id", "traces", "failed", "latency", "cost"],
        "change": ["changed"],
        "release": ["release", "end_time"],
    }.items():
        op.create_index(f"trace_sessions_by_{name}", "trace_sessions", ["project", *keys])
    sent = sa.text("project IS NOT NULL")
    op.create_index("spans_by_id", "spans", ["span_id"], sqlite_where=sent, postgresql_where=sent)


def _add_trace_scores() -> None:
    columns = _columns(
        "text target version source",
        "int span_count",
        "text name evaluator",
        "int revision",
        "text kind",
        "float score?",
        "text label?",
        "int start_time end_time model_calls input_tokens output_tokens",
        "float cost? paid?",
        "int cached_calls? cache_misses? cached_age?",
        "text span_id? trace_id? error? explanation? metadata? traceback? annotator?",
    )
    key = sa.PrimaryKeyConstraint("target", "name", "version", "source")
    op.create_table("trace_scores", *columns, key)

    columns = _columns("text session name version project", "int start_time", "float score?")
    key = sa.PrimaryKeyConstraint("session", "name", "version")
    op.create_table("session_scores", *columns, key, sqlite_with_rowid=False)
    by_project = ["project", "name", "version", "start_time", "score"]
    op.create_index("session_scores_by_project", "session_scores", by_project)

    columns = _columns("text project name token document")
    op.create_table("project_states", *columns, sa.PrimaryKeyConstraint("project", "name"))


def _move_sweep_settings() -> None:
    """A cluster belongs to the experiment. A race's margin was kept only with what it dropped."""
    experiments = sa.table("experiments", sa.column("id"), sa.column("document"))
    connection = op.get_bind()
    documents = {id: json.loads(text) for id, text in connection.execute(sa.select(experiments))}
    members = {id: each for id, each in documents.items() if each.get("sweep")}
    places = [each["sweep"] for each in members.values()]
    margins = {each["id"]: each["drop"]["margin"] for each in places if each.get("drop")}
    for id, document in members.items():
        document["cluster"] = document["sweep"].pop("cluster", None)
        document["sweep"]["margin"] = margins.get(document["sweep"]["id"], 0)
        change = experiments.update().where(experiments.c.id == id)
        connection.execute(change.values(document=json.dumps(document)))

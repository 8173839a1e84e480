"""Format 3."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _move_sweep_settings()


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

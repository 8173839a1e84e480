"""The SQL store's experiment records."""

from dataclasses import replace
from typing import Any

import msgspec
from sqlalchemy import exists, or_, select

from evalbook.errors import NotFoundError
from evalbook.jsonable import decode, encode
from evalbook.rows.clock import now
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.database import Database
from evalbook.store.tables import datasets, experiments


class SqlExperiments:
    database: Database

    def add_experiment(self, record: ExperimentRecord) -> None:
        with self.database.writing() as connection:
            dataset_id = record.selection.dataset_id
            if not connection.scalar(select(exists().where(datasets.c.id == dataset_id))):
                raise NotFoundError(f"The dataset {dataset_id} no longer exists.")
            if not connection.scalar(select(exists().where(experiments.c.id == record.id))):
                connection.execute(experiments.insert().values(_columns(record)))

    def replace_experiment(self, record: ExperimentRecord, token: str | None) -> bool:
        columns = _columns(record)
        # The second holds when this call is repeated because its answer was lost.
        allowed = (experiments.c.token == token) | (experiments.c.document == columns["document"])
        if record.owner:
            allowed |= experiments.c.token == record.owner.token
        update = experiments.update().where(experiments.c.id == record.id, allowed).values(columns)
        with self.database.writing() as connection:
            return connection.execute(update).rowcount == 1

    def experiments(
        self, reference: str | None = None, dataset_id: str | None = None
    ) -> list[ExperimentRecord]:
        query = select(experiments.c.document, experiments.c.heartbeat_at)
        if reference is not None:
            query = query.where(or_(experiments.c.id == reference, experiments.c.name == reference))
        if dataset_id is not None:
            query = query.where(experiments.c.dataset_id == dataset_id)
        with self.database.reading() as connection:
            rows = connection.execute(
                query.order_by(experiments.c.created_at.desc(), experiments.c.id)
            ).all()
        return [
            replace(msgspec.convert(decode(document), ExperimentRecord), heartbeat_at=heartbeat_at)
            for document, heartbeat_at in rows
        ]

    def delete_experiment(self, experiment_id: str) -> None:
        with self.database.writing() as connection:
            connection.execute(experiments.delete().where(experiments.c.id == experiment_id))


def _columns(record: ExperimentRecord) -> dict[str, Any]:
    return {
        "id": record.id,
        "dataset_id": record.selection.dataset_id,
        "name": record.name,
        "created_at": record.created_at,
        "token": record.owner.token if record.owner else None,
        "heartbeat_at": now(),
        "document": encode(msgspec.to_builtins(record)),
    }

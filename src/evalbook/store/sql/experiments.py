"""The SQL store's experiment records, and their tags."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec
from sqlalchemy import Connection, exists, func, or_, select

from evalbook.errors import NotFoundError, UsageError
from evalbook.records import ExperimentStatus
from evalbook.rows.clock import now
from evalbook.rows.experiments import ExperimentRecord, Rescored, TagRow, read_tag, spelt
from evalbook.store.callers import author
from evalbook.store.liveness import is_silent, status_of
from evalbook.store.sql.attachments import freeing
from evalbook.store.sql.database import Database
from evalbook.store.sql.tables import datasets, experiment_attachments, experiments, tags
from evalbook.values import decode, encode

_later = tags.alias()
_HAS_MOVED = exists().where(
    _later.c.dataset_id == tags.c.dataset_id,
    _later.c.tag == tags.c.tag,
    _later.c.number > tags.c.number,
)
_HELD = select(*tags.c["holder_id", "tag"]).where(tags.c.removed == 0, ~_HAS_MOVED)


class SqlExperiments:
    database: Database

    def add_experiment(self, record: ExperimentRecord) -> str | None:
        record = replace(record, created_by=author(record.created_by))
        with self.database.writing() as connection:
            dataset_id = record.selection.dataset_id
            if not connection.scalar(select(exists().where(datasets.c.id == dataset_id))):
                raise NotFoundError(f"The dataset {dataset_id} no longer exists.")
            query = select(experiments.c.document).where(experiments.c.id == record.id)
            if document := connection.scalar(query):
                return _record(document).created_by
            connection.execute(experiments.insert().values(_columns(record)))
            return record.created_by

    def replace_experiment(self, record: ExperimentRecord, token: str | None) -> bool:
        this = experiments.c.id == record.id
        with self.database.writing() as connection:
            query = select(experiments.c.token, experiments.c.document).where(this)
            if (stored := connection.execute(query).first()) is None:
                return False
            old = _record(stored.document)
            record = replace(record, name=old.name, description=old.description)
            rescored = _rescored(old, _revised(old, record))
            columns = _columns(replace(record, created_by=old.created_by, rescored=rescored))
            known = msgspec.to_builtins(old)
            document = _with_unknown(decode(columns["document"]), decode(stored.document), known)
            columns["document"] = encode(document)
            is_owner = stored.token in (token, columns["token"] or token)
            # The documents are equal when this call is repeated because its answer was lost.
            if not is_owner and columns["document"] != stored.document:
                return False
            connection.execute(experiments.update().where(this).values(columns))
            return True

    def experiments(
        self, reference: str | None = None, dataset_id: str | None = None
    ) -> list[ExperimentRecord]:
        conditions = []
        if reference is not None:
            conditions.append(or_(experiments.c.id == reference, experiments.c.name == reference))
        if dataset_id is not None:
            conditions.append(experiments.c.dataset_id == dataset_id)
        with self.database.reading() as connection:
            records = _read(connection, *conditions)
        # No heartbeat can be stored while another writer keeps the lock.
        if any(map(is_silent, records)) and self.database.is_locked():
            return [replace(each, heartbeat_at=now()) for each in records]
        return records

    def discard_import(self, experiment_id: str) -> None:
        for record in self.experiments(experiment_id):
            is_own = record.id == experiment_id and record.created_by == author()
            if is_own and record.imported and record.labelled_at is None:
                self.delete_experiment(record.id)

    def describe_experiment(
        self, experiment_id: str, name: str | None, description: str | None
    ) -> None:
        this = experiments.c.id == experiment_id
        with self.database.writing() as connection:
            if (stored := connection.scalar(select(experiments.c.document).where(this))) is None:
                raise _gone(experiment_id)
            document = decode(stored)
            document["name"] = name = name or document["name"]
            if description is not None:
                document["description"] = description or None
            changes = {"name": name, "document": encode(document)}
            connection.execute(experiments.update().where(this).values(changes))

    def tag_experiment(self, experiment_id: str, tag: str, remove: bool) -> None:
        tag = read_tag(tag)
        with self.database.writing() as connection:
            if not (found := _read(connection, experiments.c.id == experiment_id)):
                raise _gone(experiment_id)
            if not remove:
                _require_taggable(connection, found[0], tag)
            if (tag in found[0].tags) == remove:
                note_change(connection, found[0], tag, remove)

    def tag_history(self, dataset_id: str | None) -> list[TagRow]:
        query = select(tags).order_by(tags.c.created_at.desc(), tags.c.number.desc())
        if dataset_id is not None:
            query = query.where(tags.c.dataset_id == dataset_id)
        with self.database.reading() as connection:
            return list(map(TagRow._make, connection.execute(query)))

    def delete_experiment(self, experiment_id: str, force: bool = False) -> None:
        used = select(experiment_attachments.c.digest).filter_by(experiment_id=experiment_id)
        with self.database.writing() as connection, freeing(connection, used):
            for record in _read(connection, experiments.c.id == experiment_id):
                if record.tags and not force:
                    raise UsageError(
                        f"{record.name!r} ({record.id}) is tagged {spelt(record.tags)}. Move or "
                        "remove the tag first, or pass force=True to evalbook's delete_experiment."
                    )
                for tag in record.tags:
                    note_change(connection, record, tag, removed=True)
            connection.execute(experiments.delete().where(experiments.c.id == experiment_id))


def note_rescoring(connection: Connection, experiment_id: str, evaluators: Collection[str]) -> None:
    this = experiments.c.id == experiment_id
    stored = connection.execute(select(experiments.c.document).where(this)).scalar_one()
    rescored = msgspec.to_builtins(_rescored(_record(stored), evaluators))
    document = encode(decode(stored) | {"rescored": rescored})
    connection.execute(experiments.update().where(this).values(document=document))


def _revised(old: ExperimentRecord, new: ExperimentRecord) -> list[str]:
    return [
        name
        for name, each in old.evaluators.items()
        if new.evaluators.get(name, each).revision != each.revision
    ]


def _rescored(record: ExperimentRecord, evaluators: Collection[str]) -> list[Rescored]:
    """The record's list, with the caller's latest replacement of each of these at its end."""
    if (name := author()) is None:
        return record.rescored
    kept = [each for each in record.rescored if each.by != name or each.evaluator not in evaluators]
    return kept + [Rescored(evaluator, name, now()) for evaluator in sorted(evaluators)]


def _read(connection: Connection, *conditions: Any) -> list[ExperimentRecord]:
    query = select(*experiments.c["id", "document", "heartbeat_at", "labelled_at"])
    query = query.where(*conditions).order_by(experiments.c.created_at.desc(), experiments.c.id)
    held = held_tags(connection)
    return [
        replace(_record(document), heartbeat_at=beat, labelled_at=labelled, tags=held[its_id])
        for its_id, document, beat, labelled in connection.execute(query)
    ]


def _require_taggable(connection: Connection, record: ExperimentRecord, tag: str) -> None:
    if (status := status_of(record)) != ExperimentStatus.COMPLETED:
        raise UsageError(
            f"A tag names a finished experiment, and {record.name!r} is {status.lower()}. "
            "Tag it once it has completed."
        )
    for namesake in _read(connection, experiments.c.name == f"@{tag}"):
        raise UsageError(
            f"The experiment {namesake.id} is named {namesake.name!r}, which would hide this tag. "
            "Rename it, or choose another tag."
        )


def _gone(experiment_id: str) -> NotFoundError:
    return NotFoundError(f"The experiment {experiment_id} no longer exists.")


def _record(document: str) -> ExperimentRecord:
    return msgspec.convert(decode(document), ExperimentRecord)


def _with_unknown(new: Any, stored: Any, known: Any) -> Any:
    """`new`, with the fields of `stored` that were lost in reading it as `known`."""
    if not all(isinstance(each, dict) for each in (new, stored, known)):
        return new
    kept = {key: _with_unknown(new[key], stored.get(key), known.get(key)) for key in new}
    return kept | {key: stored[key] for key in stored if key not in known and key not in new}


def _columns(record: ExperimentRecord) -> dict[str, Any]:
    return {
        "id": record.id,
        "dataset_id": record.selection.dataset_id,
        "name": record.name,
        "created_at": record.created_at,
        "token": record.owner.token if record.owner else None,
        "heartbeat_at": now(),
        "document": encode(msgspec.to_builtins(replace(record, tags=[]))),
    }


def held_tags(connection: Connection) -> defaultdict[str, list[str]]:
    """Sorted, by the id of the experiment that holds them."""
    held = defaultdict(list)
    for holder_id, tag in sorted(map(tuple, connection.execute(_HELD))):
        held[holder_id].append(tag)
    return held


def note_change(connection: Connection, record: ExperimentRecord, tag: str, removed: bool) -> None:
    dataset_id = record.selection.dataset_id
    query = select(func.count()).where(tags.c.dataset_id == dataset_id, tags.c.tag == tag)
    number = connection.execute(query).scalar_one() + 1
    row = TagRow(dataset_id, tag, number, record.id, record.name, int(removed), now(), author())
    connection.execute(tags.insert().values(row._asdict()))

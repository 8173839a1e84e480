"""The SQL store's attachments. Each lasts as long as a dataset or an experiment uses it."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Select, Table, exists, select

from evalbook.attachments import MARK, digest_of, offer, require_size
from evalbook.errors import StoreError
from evalbook.rows.clock import SECOND, now
from evalbook.store.paging import chunks
from evalbook.store.sql.database import Database
from evalbook.store.sql.tables import attachments, dataset_attachments, experiment_attachments

# Until then, one that nothing uses may belong to an import that is under way.
_ABANDONED_AFTER = 24 * 3600 * SECOND
_DIGEST = attachments.c.digest
_UNUSED = [
    ~exists().where(uses.c.digest == _DIGEST)
    for uses in (dataset_attachments, experiment_attachments)
]


class SqlAttachments:
    database: Database

    def attachment(self, digest: str) -> bytes | None:
        with self.database.reading() as connection:
            found = connection.scalar(select(attachments.c.data).filter_by(digest=digest))
        return None if found is None else bytes(found)

    def missing_attachments(self, digests: list[str]) -> list[str]:
        with self.database.reading() as connection:
            return _missing(connection, digests)

    def put_attachment(self, data: bytes) -> None:
        require_size(len(data), "The content")
        digest = digest_of(data)
        with self.database.writing(create=True) as connection:
            if _missing(connection, [digest]):
                row = {"digest": digest, "created_at": now(), "data": data}
                connection.execute(attachments.insert(), row)

    def drop_unused_attachments(self, digests: list[str]) -> None:
        with self.database.writing() as connection:
            _drop_unused(connection, digests)

    def _offer_for(self, texts: Iterable[str]) -> None:
        """Lets whoever decodes these texts load their attachments from here."""
        if any(map(operator.contains, texts, itertools.repeat(MARK))):
            offer(self)


def note_uses(connection: Connection, uses: Table, user_id: str, digests: set[str]) -> None:
    user = uses.columns[0]
    for chunk in chunks(digests):
        if missing := _missing(connection, chunk):
            raise StoreError(f"The attachment {missing[0][:12]} was deleted meanwhile. Try again.")
        known = select(uses.c.digest).where(user == user_id, uses.c.digest.in_(chunk))
        if new := set(chunk).difference(connection.scalars(known)):
            connection.execute(uses.insert(), [{user.name: user_id, "digest": d} for d in new])


@contextmanager
def freeing(connection: Connection, *used: Select[Any]) -> Iterator[None]:
    """After a deletion, drop those of these digests that nothing else uses."""
    digests = {digest for query in used for digest in connection.scalars(query)}
    yield
    for chunk in chunks(digests):
        _drop_unused(connection, chunk)
    is_old = attachments.c.created_at < now() - _ABANDONED_AFTER
    connection.execute(attachments.delete().where(is_old, *_UNUSED))


def _missing(connection: Connection, digests: list[str]) -> list[str]:
    present = set(connection.scalars(select(_DIGEST).where(_DIGEST.in_(digests))))
    return [each for each in digests if each not in present]


def _drop_unused(connection: Connection, digests: list[str]) -> None:
    connection.execute(attachments.delete().where(_DIGEST.in_(digests), *_UNUSED))

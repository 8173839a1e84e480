"""The SQL store's named keys, and the browser sessions that stand for them."""

import re
import unicodedata

from sqlalchemy import Select, bindparam, select

from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.rows.clock import now
from evalbook.rows.keys import ALL_ROLES, KeyRow, SessionRow
from evalbook.store.sql.database import Database, upsert
from evalbook.store.sql.tables import keys, sessions

_MAX_NAME_LENGTH = 64
_ANY = select(keys).limit(1)
_VALID = select(keys).where(keys.c.revoked_at.is_(None))
_BY_DIGEST = _VALID.where(keys.c.digest == bindparam("digest"))
_BY_SESSION = _VALID.join(sessions, sessions.c.key_digest == keys.c.digest).where(
    sessions.c.digest == bindparam("digest"), sessions.c.expires_at > bindparam("time")
)


class SqlKeys:
    database: Database

    def add_key(self, name: str, role: str, digest: str) -> KeyRow:
        _check(name, role, digest)
        with self.database.writing(create=True) as connection:
            for other in map(KeyRow._make, connection.execute(select(keys)).all()):
                if other.digest == digest:
                    return other
                if other.revoked_at is None and _folded(other.name) == _folded(name):
                    raise UsageError(
                        f"There is a key named {other.name!r} already. "
                        "Choose another name, or revoke that key first."
                    )
            key = KeyRow(name, role, digest, now())
            upsert(connection, keys, [key])
            return key

    def keys(self) -> list[KeyRow]:
        with self.database.reading() as connection:
            rows = connection.execute(select(keys).order_by(keys.c.name, keys.c.created_at))
            return list(map(KeyRow._make, rows))

    def revoke_key(self, name: str) -> None:
        if name not in (names := dict.fromkeys(key.name for key in self.keys())):
            raise NotFoundError(f"There is no key named {name!r}. {suggest(name, names)}")
        valid = keys.update().where(keys.c.name == name, keys.c.revoked_at.is_(None))
        with self.database.writing() as connection:
            connection.execute(valid.values(revoked_at=now()))

    def has_keys(self) -> bool:
        """Revoked ones count."""
        return self._first_key(_ANY) is not None

    def valid_key(self, digest: str) -> KeyRow | None:
        return self._first_key(_BY_DIGEST, digest=digest)

    def key_of_session(self, digest: str) -> KeyRow | None:
        """`None` once the session has ended or expired, or its key is revoked."""
        return self._first_key(_BY_SESSION, digest=digest, time=now())

    def add_session(self, session: SessionRow) -> None:
        with self.database.writing() as connection:
            connection.execute(sessions.delete().where(sessions.c.expires_at <= now()))
            upsert(connection, sessions, [session])

    def end_session(self, digest: str) -> None:
        with self.database.writing() as connection:
            connection.execute(sessions.delete().where(sessions.c.digest == digest))

    def _first_key(self, query: Select[*tuple[object, ...]], **values: object) -> KeyRow | None:
        with self.database.reading() as connection:
            row = connection.execute(query, values).first()
        return KeyRow._make(row) if row else None


def _check(name: str, role: str, digest: str) -> None:
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise UsageError(
            f"A key's name has 1 to {_MAX_NAME_LENGTH} printable characters, with no space at "
            "either end. Name the person or the program that will use it, such as ci."
        )
    if role not in ALL_ROLES:
        raise UsageError(f"The role {role!r} is unknown. {suggest(role, ALL_ROLES)}")
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise UsageError("A key is stored as its SHA-256 hash, in hexadecimal.")


def _folded(name: str) -> str:
    """Names that differ only in case or in Unicode form would pass for each other on a page."""
    return unicodedata.normalize("NFKC", name).casefold()

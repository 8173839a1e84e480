"""The SQL store's datasets. A version is stored as its differences from the one before."""

import bisect
import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, and_, exists, func, or_, select

from evalbook.attachments import digests_in
from evalbook.errors import NotFoundError
from evalbook.rows.clock import now
from evalbook.rows.datasets import (
    EDIT,
    IMPORT,
    DatasetRow,
    ExampleOutline,
    ExampleRow,
    HistoryRow,
    Selection,
    VersionRow,
)
from evalbook.rows.experiments import new_id
from evalbook.store.callers import author
from evalbook.store.paging import Spool, by_position, sending, spooled
from evalbook.store.protocol import PAGE_ROWS, Conflict, VersionDraft
from evalbook.store.sql.attachments import SqlAttachments, freeing, note_uses
from evalbook.store.sql.database import read_page, upsert
from evalbook.store.sql.tables import (
    dataset_attachments,
    datasets,
    examples,
    examples_by_id,
    experiment_attachments,
    experiments,
    history,
    versions,
)
from evalbook.values import decode, encode

_OUTLINES_PER_PAGE = 10_000

_BULK_ROWS = 50_000

GAP = 1 << 24
"""The room left between neighbours, for later insertions."""
NEW = 0
"""The old position of an example that the last version does not have."""


class SqlDatasets(SqlAttachments):
    def put_version(self, draft: VersionDraft, examples: Iterable[ExampleRow]) -> VersionRow:
        with (
            sending(self) as sender,
            spooled(sender.examples(examples)) as spool,
            self.database.writing(create=True) as connection,
        ):
            version_id = draft.version_id or spool.version_id
            name = draft.name or _name_after(version_id)
            dataset = _find(connection, datasets.c.name == name)
            origin = draft.followed_file, draft.import_options
            if dataset is None:
                taken = draft.dataset_id and _find(connection, datasets.c.id == draft.dataset_id)
                dataset_id = new_id() if taken else draft.dataset_id or new_id()
                dataset = DatasetRow(
                    dataset_id, name, draft.description, version_id, now(), now(), *origin
                )
                upsert(connection, datasets, [dataset])
            version = ensure_version(connection, dataset.id, version_id, spool, draft.created_by)
            if draft.make_current:
                given = draft.description
                _update(
                    connection,
                    dataset,
                    IMPORT,
                    version_id=version.id,
                    description=dataset.description if given is None else given,
                    followed_file=draft.followed_file,
                    import_options=draft.import_options,
                )
            return version

    def edit_dataset(
        self,
        dataset_id: str,
        put: Iterable[ExampleRow],
        remove: list[str],
        based_on: str | None = None,
    ) -> VersionRow:
        with (
            sending(self) as sender,
            spooled(sender.examples(put)) as additions,
            self.database.writing() as connection,
        ):
            dataset = _find(connection, datasets.c.id == dataset_id)
            if dataset is None:
                raise NotFoundError(f"The dataset {dataset_id} no longer exists.")
            if based_on not in (None, dataset.version_id):
                _require_unchanged(connection, dataset, additions, str(based_on))
            with spooled(_edited(connection, dataset, additions, set(remove))) as spool:
                version = ensure_version(connection, dataset_id, spool.version_id, spool)
            _update(connection, dataset, EDIT, version_id=version.id, followed_file=None)
            return version

    def datasets(self, reference: str | None = None) -> list[DatasetRow]:
        query = select(datasets).order_by(datasets.c.created_at.desc(), datasets.c.id)
        if reference is not None:
            query = query.where(or_(datasets.c.id == reference, datasets.c.name == reference))
        with self.database.reading() as connection:
            return list(map(DatasetRow._make, connection.execute(query)))

    def versions(self, dataset_id: str) -> list[VersionRow]:
        with self.database.reading() as connection:
            return read_versions(connection, dataset_id)

    def history(self, dataset_id: str) -> list[HistoryRow]:
        query = select(history).filter_by(dataset_id=dataset_id).order_by(history.c.number.desc())
        with self.database.reading() as connection:
            return list(map(HistoryRow._make, connection.execute(query)))

    def examples(self, selection: Selection, after: int) -> list[ExampleRow]:
        with self.database.reading() as connection:
            page = _example_page(connection, selection, after)
        self._offer_for(itertools.chain.from_iterable(each.values for each in page))
        return page

    def outlines(self, selection: Selection, after: int) -> list[ExampleOutline]:
        with self.database.reading() as connection:
            query = _selected(connection, selection, after, ExampleOutline._fields)
            return read_page(
                connection,
                query.limit(_OUTLINES_PER_PAGE),
                ExampleOutline._make,
                lambda outline: len(outline.metadata),
            )

    def discard_dataset(self, dataset_id: str) -> None:
        own = select(dataset_attachments.c.digest).filter_by(dataset_id=dataset_id)
        with self.database.writing() as connection, freeing(connection, own):
            found = read_versions(connection, dataset_id)
            if len(found) == 1 and found[0].created_by == author():
                is_unnamed = datasets.c.name == _name_after(found[0].id)
                is_used = exists().where(experiments.c.dataset_id == dataset_id)
                this = datasets.delete().where(datasets.c.id == dataset_id)
                connection.execute(this.where(is_unnamed, ~is_used))

    def delete_dataset(self, dataset_id: str) -> None:
        own = select(dataset_attachments.c.digest).filter_by(dataset_id=dataset_id)
        outputs = (
            select(experiment_attachments.c.digest)
            .join(experiments)
            .filter_by(dataset_id=dataset_id)
        )
        with self.database.writing() as connection, freeing(connection, own, outputs):
            connection.execute(datasets.delete().where(datasets.c.id == dataset_id))


def _name_after(version_id: str) -> str:
    return f"examples-{version_id[:8]}"


def _find(connection: Connection, condition: Any) -> DatasetRow | None:
    row = connection.execute(select(datasets).where(condition)).first()
    return DatasetRow._make(row) if row else None


def _update(connection: Connection, dataset: DatasetRow, kind: str, **fields: Any) -> None:
    if (changed := dataset._replace(**fields)) != dataset:
        upsert(connection, datasets, [changed._replace(updated_at=now())])
    if changed.version_id != dataset.version_id:
        earlier = select(func.count()).where(history.c.dataset_id == dataset.id)
        number = connection.execute(earlier).scalar_one() + 1
        ends = dataset.version_id, changed.version_id
        upsert(connection, history, [HistoryRow(dataset.id, number, now(), author(), kind, *ends)])


def _require_unchanged(connection: Connection, dataset: DatasetRow, put: Spool, since: str) -> None:
    def digests(version_id: str, page: list[ExampleRow]) -> dict[str, str]:
        part = Selection(dataset.id, version_id, ids=[example.id for example in page])
        rows = connection.execute(_selected(connection, part, 0, ("id", "digest")))
        return {row.id: row.digest for row in rows}

    for page in put.pages():
        old, current = digests(since, page), digests(dataset.version_id, page)
        for example in page:
            # The edit itself may be there already, if its answer was lost.
            if current.get(example.id) not in (old.get(example.id), example.digest):
                raise Conflict(f"Somebody else changed the example {example.id!r} meanwhile.")


def _selected(
    connection: Connection, selection: Selection, after: int, fields: tuple[str, ...]
) -> Select[Any]:
    found = read_versions(connection, selection.dataset_id, selection.version_id)
    if not found:
        raise NotFoundError(f"The dataset {selection.dataset_id} no longer exists.")
    query = select(*(examples.c[field] for field in fields)).where(in_version(found[0]))
    if selection.splits is not None:
        query = query.where(examples.c.splits.in_(found[0].split_values(selection.splits)))
    if selection.ids is None:
        return query.where(examples.c.position > after).order_by(examples.c.position)
    # Adding 0 keeps the planner on the index of ids. Otherwise it walks the whole version.
    position = examples.c.position + 0
    return query.where(examples.c.id.in_(selection.ids), position > after).order_by(position)


def _example_page(connection: Connection, selection: Selection, after: int) -> list[ExampleRow]:
    query = _selected(connection, selection, after, ExampleRow._fields).limit(PAGE_ROWS)
    return read_page(connection, query, ExampleRow._make, ExampleRow.characters)


def _edited(
    connection: Connection, dataset: DatasetRow, additions: Spool, remove: set[str]
) -> Iterator[ExampleRow]:
    """The current examples, changed in place, and then the new ones."""
    replacements: dict[str, ExampleRow] = {}
    for page in additions.pages():
        put = {example.id: example for example in page}
        clashing = Selection(dataset.id, dataset.version_id, ids=list(put))
        for (example_id,) in connection.execute(_selected(connection, clashing, 0, ("id",))):
            replacements[example_id] = put[example_id]
    current = Selection(dataset.id, dataset.version_id)
    for example in by_position(lambda part, after: _example_page(connection, part, after), current):
        if example.id not in remove:
            yield replacements.get(example.id, example)
    for page in additions.pages():
        yield from (example for example in page if example.id not in replacements)


def read_versions(
    connection: Connection, dataset_id: str, version_id: str | None = None
) -> list[VersionRow]:
    query = select(versions).where(versions.c.dataset_id == dataset_id)
    if version_id is not None:
        query = query.where(versions.c.id == version_id)
    rows = map(VersionRow._make, connection.execute(query.order_by(versions.c.number.desc())))
    return [row._replace(split_counts=decode(str(row.split_counts))) for row in rows]


def in_version(version: VersionRow) -> ColumnElement[bool]:
    return and_(
        examples.c.dataset_id == version.dataset_id,
        examples.c.first_version <= version.number,
        or_(examples.c.last_version.is_(None), examples.c.last_version >= version.number),
    )


def ensure_version(
    connection: Connection,
    dataset_id: str,
    version_id: str,
    spool: Spool,
    created_by: str | None = None,
) -> VersionRow:
    """Store the version, unless the dataset has it already."""
    if existing := read_versions(connection, dataset_id, version_id):
        return existing[0]
    earlier = read_versions(connection, dataset_id)
    version = VersionRow(dataset_id, version_id, len(earlier) + 1, now(), dict(spool.split_counts))
    version = version._replace(created_by=author(created_by))
    stored = version._asdict() | {"split_counts": encode(version.split_counts)}
    connection.execute(versions.insert().values(stored))

    placed: Iterator[tuple[int, int]]
    if earlier:
        old = _old_positions(connection, earlier[0], spool)
        new = place(old)
        _retire(connection, earlier[0], old, new)
        placed, new_rows = zip(old, new, strict=True), old.count(NEW)
    else:
        placed = ((NEW, GAP * n) for n in range(1, version.size + 1))
        new_rows = version.size

    with _bulk_load(connection, new_rows):
        for page in spool.pages():
            rows = [
                _stored(version, position, example)
                for example, (old_position, position) in zip(page, placed, strict=False)
                if position != old_position
            ]
            upsert(connection, examples, rows)
            used = digests_in(text for example in page for text in example.values)
            note_uses(connection, dataset_attachments, dataset_id, used)
    return version


@contextmanager
def _bulk_load(connection: Connection, new_rows: int) -> Iterator[None]:
    """Ids come in no order, and SQLite adds those slowly to an index larger than its cache.

    So when many of the rows are new, the index is made afresh. A rollback brings the old one back.
    """
    stored_rows = select(func.count()).select_from(examples)
    is_bulk = (
        connection.dialect.name == "sqlite"
        and new_rows >= _BULK_ROWS
        and 4 * new_rows > connection.execute(stored_rows).scalar_one()
    )
    if is_bulk:
        examples_by_id.drop(connection)
    yield
    if is_bulk:
        examples_by_id.create(connection)


def _stored(version: VersionRow, position: int, example: ExampleRow) -> tuple[object, ...]:
    _, id, digest, pairing, splits, updated_at, *values = example
    outline = position, id, digest, pairing, splits, updated_at or version.created_at
    return version.dataset_id, version.number, None, *outline, *values


def _old_positions(connection: Connection, last: VersionRow, spool: Spool) -> "array[int]":
    """Where the last version has each of the new examples, unchanged."""
    found = array("q")
    query = select(examples.c.digest, examples.c.position).where(in_version(last))
    for page in spool.pages():
        rows = connection.execute(query.where(examples.c.id.in_([each.id for each in page])))
        by_digest = {row.digest: row.position for row in rows}
        found.extend(by_digest.get(example.digest, NEW) for example in page)
    return found


def _retire(
    connection: Connection, last: VersionRow, old: Sequence[int], new: Sequence[int]
) -> None:
    """End the range of every row of the last version that the new one does not reuse."""

    def reused(position: int) -> bool:
        index = bisect.bisect_left(new, position)
        return index < len(new) and new[index] == old[index] == position

    stored = connection.scalars(select(examples.c.position).where(in_version(last)))
    gone = array("q", (position for position in stored if not reused(position)))
    retire = examples.update().where(in_version(last)).values(last_version=last.number)
    for start in range(0, len(gone), PAGE_ROWS):
        chunk = gone[start : start + PAGE_ROWS].tolist()
        connection.execute(retire.where(examples.c.position.in_(chunk)))


def place(old: Sequence[int]) -> "array[int]":
    """Rising positions for a version. Where one equals the old position, the row is reused."""
    positions = array("q")
    previous = 0
    for index in _longest_rising(old):
        between = index - len(positions)
        step = (old[index] - previous) // (between + 1)
        if step:  # Otherwise there is no room before this example, so it moves too.
            positions.extend(previous + step * n for n in range(1, between + 1))
            positions.append(previous := old[index])
    positions.extend(previous + GAP * n for n in range(1, len(old) - len(positions) + 1))
    return positions


def _longest_rising(old: Sequence[int]) -> "array[int]":
    """The indexes of a longest rising subsequence, by patience sorting."""
    ends, before = array("i"), array("i", [-1]) * len(old)
    for index, position in enumerate(old):
        if position == NEW:
            continue
        if not ends or position > old[ends[-1]]:
            length = len(ends)
            ends.append(index)
        else:
            length = bisect.bisect_left(ends, position, key=old.__getitem__)
            ends[length] = index
        before[index] = ends[length - 1] if length else -1
    for length in reversed(range(1, len(ends))):
        ends[length - 1] = before[ends[length]]
    return ends

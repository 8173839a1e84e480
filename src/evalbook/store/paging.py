"""Streams rows to and from a store, page by page."""

import contextvars
import hashlib
import itertools
import marshal
import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, TypeVar, cast

from evalbook.attachments import content_of, digests_in, offer
from evalbook.errors import EvalbookError, no_room
from evalbook.rows.datasets import ExampleOutline, ExampleRow, Selection
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import Batch, EvaluationRow, RunRow
from evalbook.store.protocol import PAGE_CHARACTERS, PAGE_ROWS, RunQuery, Store

Item = TypeVar("Item")
Key = TypeVar("Key")
Positioned = TypeVar("Positioned", ExampleRow, ExampleOutline)


def chunks(items: Iterable[Item], size: int = PAGE_ROWS) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def in_pages(examples: Iterable[ExampleRow]) -> Iterator[list[ExampleRow]]:
    """Like `chunks`, but a page of long examples is cut short."""
    page, size = [], 0
    for example in examples:
        page.append(example)
        size += example.characters()
        if len(page) == PAGE_ROWS or size > PAGE_CHARACTERS:
            yield page
            page, size = [], 0
    if page:
        yield page


def read_in_pages(
    keys: Iterable[Key], read: Callable[[list[Key]], list[Item]], size: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Read items in the keys' own order. Pages grow as far as the largest item so far allows."""
    remaining, count, largest = iter(keys), 5, 1
    while chunk := list(itertools.islice(remaining, count)):
        page = read(chunk)
        largest = max([largest, *map(size, page)])
        count = max(1, min(4 * count, PAGE_ROWS, PAGE_CHARACTERS // largest))
        yield page


def read_ahead(reads: Iterable[Callable[[], Item]], *, at_once: int) -> Iterator[Item]:
    """Each read's result, in order. Several at once are made on threads."""
    if at_once == 1:
        yield from (read() for read in reads)
        return
    with ThreadPoolExecutor(at_once, "evalbook-reader") as threads:
        begun: deque[Future[Item]] = deque()
        for read in reads:
            begun.append(threads.submit(contextvars.copy_context().run, read))
            if len(begun) > at_once:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def by_position(
    read: Callable[[Selection, int], list[Positioned]], selection: Selection
) -> Iterator[Positioned]:
    """All rows of `store.examples` or `store.outlines`."""
    return itertools.chain.from_iterable(pages_by_position(read, selection))


def pages_by_position(
    read: Callable[[Selection, int], list[Positioned]], selection: Selection
) -> Iterator[list[Positioned]]:
    parts = (
        [selection]
        if selection.ids is None
        else (replace(selection, ids=ids) for ids in chunks(selection.ids))
    )
    for part in parts:
        after = 0
        while page := read(part, after):
            yield page
            if part.ids and len(page) == len(part.ids):
                break
            after = page[-1].position


def examples_by_id(store: Store, selection: Selection, ids: Iterable[str]) -> dict[str, ExampleRow]:
    """Those of the ids that the selection's version has."""
    wanted = Selection(selection.dataset_id, selection.version_id, ids=list(dict.fromkeys(ids)))
    return {example.id: example for example in by_position(store.examples, wanted)}


def experiment_by_id(store: Store, experiment_id: str) -> ExperimentRecord | None:
    """Never one that only has the id as its name."""
    return next(
        (each for each in store.experiments(experiment_id) if each.id == experiment_id), None
    )


def parts_of(store: Store, record: ExperimentRecord) -> list[ExperimentRecord]:
    """The other experiments of its search, if it has one. Oldest first."""
    others = store.experiments(dataset_id=record.selection.dataset_id) if record.search else []
    return [each for each in reversed(others) if each.part_of_search == record.id]


def run_pages(store: Store, query: RunQuery, limit: int | None = None) -> Iterator[list[RunRow]]:
    """Pages of the query's runs, `limit` runs in all."""
    while limit != 0 and (page := store.runs(replace(query, limit=limit or query.limit))):
        yield page
        query = replace(query, after=(page[-1].ordinal, page[-1].repetition), offset=0)
        limit = None if limit is None else limit - len(page)


def judgement_pages(store: Store, experiment_id: str) -> Iterator[dict[str, str]]:
    after = ""
    while page := store.judgements(experiment_id, after):
        yield page
        after = next(reversed(page))


def with_evaluations(
    store: Store, runs: Sequence[RunRow], *, outdated: bool = False, by_person: bool = False
) -> list[tuple[RunRow, list[EvaluationRow]]]:
    """Join a page of one experiment's runs to their evaluations."""
    by_run = defaultdict(list)
    if runs:
        ordinals = list({run.ordinal for run in runs})
        for evaluation in store.evaluations(runs[0].experiment_id, ordinals, outdated, by_person):
            by_run[evaluation.ordinal, evaluation.repetition].append(evaluation)
    return [(run, by_run[run.ordinal, run.repetition]) for run in runs]


def whole_runs(
    store: Store, record: ExperimentRecord, page: list[RunRow], *, by_person: bool = False
) -> Iterator[tuple[ExampleRow, RunRow, list[EvaluationRow]]]:
    """Join a page of the experiment's runs to their examples and evaluations."""
    examples = examples_by_id(store, record.selection, (run.example_id for run in page))
    for run, evaluations in with_evaluations(store, page, by_person=by_person):
        yield examples[run.example_id], run, evaluations


class Spool:
    def __init__(self, file: IO[bytes], examples: Iterable[ExampleRow]) -> None:
        self._file = file
        self._page_sizes: list[int] = []
        self.split_counts: Counter[str] = Counter()
        content = hashlib.blake2b(digest_size=8)
        for page in in_pages(examples):
            content.update("".join(example.digest for example in page).encode())
            self.split_counts.update(example.splits for example in page)
            try:
                self._page_sizes.append(file.write(marshal.dumps(list(map(tuple, page)))))
            except OSError as error:
                raise no_room(error) from None
        self.version_id = content.hexdigest()

    def pages(self) -> Iterator[list[ExampleRow]]:
        self._file.seek(0)
        for size in self._page_sizes:
            yield list(map(ExampleRow._make, marshal.loads(self._file.read(size))))


@contextmanager
def spooled(examples: Iterable[ExampleRow]) -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file, examples)


class Sender:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.sent: list[str] = []

    def examples(self, examples: Iterable[ExampleRow]) -> Iterator[ExampleRow]:
        """Row by row, since a source lets go of each row's attachments as it goes on."""
        for example in examples:
            if digests := example.attachments():
                self._send(digests)
            yield example

    def batches(self, batches: Iterable[Batch]) -> None:
        self._send(digests_in(run.output for batch in batches for run in batch.runs))

    def _send(self, digests: set[str]) -> None:
        for chunk in chunks(digests):
            for digest in self._store.missing_attachments(chunk):
                self._store.put_attachment(content_of(digest).read())
                self.sent.append(digest)
            offer(self._store)


@contextmanager
def sending(store: object) -> Iterator[Sender]:
    """What was sent is taken back if the rows are not stored."""
    target = cast(Store, store)
    sender = Sender(target)
    try:
        yield sender
    except BaseException:
        with suppress(EvalbookError):  # The first error is the one to report.
            for chunk in chunks(sender.sent):
                target.drop_unused_attachments(chunk)
        raise

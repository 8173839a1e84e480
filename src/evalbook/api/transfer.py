"""Carries rows into a store or out to a file, with a progress bar when that takes long."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from evalbook import words
from evalbook.datasets.examples import read_examples
from evalbook.datasets.roles import Layout
from evalbook.files.options import SourceOptions
from evalbook.report.exports.files import replacing, writer_for
from evalbook.report.exports.sheets import Sheet
from evalbook.report.progress import Progress, person_is_watching, progress_bar
from evalbook.rows.datasets import ExampleRow
from evalbook.values import inlined, printable

Item = TypeVar("Item")
Announce: TypeAlias = Callable[[Layout], None]

_QUIET_SECONDS = 1.0


@contextmanager
def importing(
    source: Any,
    options: SourceOptions,
    announce: Announce | None,
    stored: Iterable[ExampleRow] | None = None,
    imported: SourceOptions | None = None,
) -> Iterator[Iterable[ExampleRow]]:
    """A source's examples, to be stored inside the block. By default, the roles are logged."""
    examples = read_examples(
        source, options, announce or (lambda layout: _log_roles(layout, options)), stored, imported
    )
    with counting("Importing", examples, None) as counted:
        yield counted


def export_sheet(sheet: Sheet, total: int, target: Path) -> None:
    write = writer_for(target)
    # A name with a dot is a metric's, which holds no attachment.
    values = [
        name
        for name, kind in sheet.columns.items()
        if kind == "json" and "." not in name and name != "params"
    ]
    with replacing(target) as draft, counting("Exporting", sheet.rows, total) as rows:
        whole = (row | {name: inlined(row[name]) for name in values} for row in rows)
        write(sheet._replace(rows=whole), draft)


def may_show_answers(layout: Layout) -> bool:
    """Whether several columns became the input with nobody choosing them."""
    return layout.shape == "plain" and not layout.chosen and len(layout.input.columns) > 1


def _log_roles(layout: Layout, options: SourceOptions) -> None:
    log = logging.getLogger("evalbook")
    message = printable(f"Columns were given these roles. {layout}.")
    if may_show_answers(layout):
        log.warning(
            f"{message} The task will see every input column. To keep an answer from it, name "
            "that with create_dataset's output_keys, or `evalbook datasets import --output`."
        )
    elif options.input_keys is None and layout.shape != "export":
        log.info(message)


@contextmanager
def counting(title: str, items: Iterator[Item], total: int | None) -> Iterator[Iterator[Item]]:
    started, done, exhausted = time.monotonic(), 0, False

    def read() -> Progress:
        elapsed = words.duration(max(1, time.monotonic() - started))
        return Progress(title, done, total, f"{elapsed} · writing" if exhausted else elapsed)

    def count() -> Iterator[Item]:
        nonlocal done, exhausted
        shown = False
        for item in items:
            done += 1
            if not shown and time.monotonic() - started > _QUIET_SECONDS:
                stack.enter_context(progress_bar(read))
                shown = True
            yield item
        exhausted = True

    with ExitStack() as stack:
        yield count() if person_is_watching() else items

"""A live progress bar, in a terminal or a notebook."""

import contextvars
import html
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from evalbook import words
from evalbook.report.terminal import console, in_notebook, text

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.2


class Progress(NamedTuple):
    title: str
    done: int
    total: int | None
    details: str
    standings: Sequence[str] = ()


def person_is_watching() -> bool:
    return in_notebook() or sys.stderr.isatty()


@contextmanager
def progress_bar(read: Callable[[], Progress]) -> Iterator[None]:
    """Show what `read` returns, until the block ends. It is polled, so the work pays nothing."""
    with (_in_notebook if in_notebook() else _in_terminal)(read):
        yield


def _fraction(progress: Progress) -> str:
    return f"{progress.done:,}" + (f"/{progress.total:,}" if progress.total else "")


def _in_terminal(read: Callable[[], Progress]) -> Live:
    def render() -> Group:
        progress = read()
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(progress.total, progress.done, width=20)
        line.add_row(text(progress.title), bar, _fraction(progress), text(progress.details, "dim"))
        return Group(line, *map(text, progress.standings))

    terminal = console(stderr=True)
    return Live(
        get_renderable=render,
        console=terminal,
        refresh_per_second=1 / _REFRESH_SECONDS,
        transient=terminal.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )


@contextmanager
def _in_notebook(read: Callable[[], Progress]) -> Iterator[None]:
    # Not rich's Live, which needs ipywidgets here.
    from IPython.display import DisplayHandle

    handle, ended = DisplayHandle(), threading.Event()  # type: ignore[no-untyped-call]

    def show(send: Callable[..., None]) -> None:
        progress = read()
        words_after = f"{_fraction(progress)} · {progress.details}"
        amount = f'value="{progress.done}" max="{progress.total}"' if progress.total else ""
        bar = f"{html.escape(progress.title)} <progress {amount}></progress>"
        standings = "".join(f"\n{line}" for line in progress.standings)
        below = f"<pre>{html.escape(standings)}</pre>" if standings else ""
        shown = {
            "text/html": f"{bar} {html.escape(words_after)}{below}",
            "text/plain": f"{progress.title} {words_after}{standings}",
        }
        send(shown, raw=True)

    def refresh() -> None:
        while not ended.wait(_REFRESH_SECONDS):
            show(handle.update)

    show(handle.display)
    thread = threading.Thread(target=contextvars.copy_context().run, args=(refresh,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        show(handle.update)


@contextmanager
def counting(title: str, items: Iterator[Item], total: int | None) -> Iterator[Iterator[Item]]:
    """Passes items on, with a bar once that takes long."""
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

"""The terminal's building blocks. Users' text passes through `text`, so it is never markup."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from evalbook.values import printable

_PLAIN_WIDTH = 160


def text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style=style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with `>` is aligned right."""
    built = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        justify = "right" if heading.startswith(">") else "left"
        built.add_column(text(heading.removeprefix(">")), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        built.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return built


def console(*, stderr: bool = False) -> Console:
    """In a log or a pipe, lines are wide, so that ids and numbers stay whole."""
    stream = sys.stderr if stderr else sys.stdout
    wide = not stream.isatty() and not in_notebook()
    return Console(stderr=stderr, highlight=False, width=_PLAIN_WIDTH if wide else None)


def plain(renderable: RenderableType) -> str:
    """Text that `print` can write. With a narrow encoding, rich draws its lines in ASCII."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    file = io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace")
    Console(file=file, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False).print(renderable)
    file.seek(0)
    return "\n".join(line.rstrip() for line in file.read().splitlines())


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython and ipython.get_ipython(), "kernel")

"""Draws blocks in the terminal. Users' text passes through `text`, so it is never markup."""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segment, SegmentLines
from rich.style import Style
from rich.table import Table as RichTable
from rich.text import Text

from evalbook.report.blocks import (
    Block,
    Edit,
    Examples,
    Headline,
    Line,
    Notes,
    Outcomes,
    Section,
    Table,
    Toned,
    Warnings,
    is_filled,
)
from evalbook.values import printable

_PLAIN_WIDTH = 160
_EDITED = {"+": "green", "-": "red"}
_COLOURS = {
    "better": "green",
    "passed": "green",
    "worse": "red",
    "failed": "red",
    "incomplete": "yellow",
    "broken": "yellow",
    "notable": "yellow",
}


def render(blocks: Iterable[Block]) -> RenderableType:
    return Group(*(part for block in blocks if is_filled(block) for part in _parts(block)))


def _parts(block: Block) -> Iterator[RenderableType]:
    match block:
        case Headline():
            yield text(block.text, "bold")
        case Line():
            yield text(block.text)
        case Warnings():
            yield from (text(f"Warning: {line}", "yellow") for line in block.lines)
        case Notes():
            if not block.tight:
                yield ""
            yield from map(text, block.lines)
        case Outcomes():
            for line in block.lines:
                yield Text.assemble("  ", text(Toned(line.tone, line.tone)), text(f"  {line}"))
        case Table():
            if not block.tight:
                yield ""
            if block.title:
                yield text(block.title, "bold")
            yield _Fitted(block)
        case Examples():
            yield from ("", text(block.text), _Fitted(block.table))
        case Edit():
            yield from ("", text(block.title, "bold"))
            yield from (text(line, _EDITED.get(line[0], "")) for line in block.lines())
        case Section():
            yield from ("", render(block.blocks))


@dataclass(frozen=True)
class _Fitted:
    """A table without as many of its lesser columns as it takes to fit."""

    whole: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        built = self._fitting(console, options)
        if not any(self.whole.reasons):
            yield built
            return
        # A cell cannot span columns, so each reason is put between the drawn rows.
        for at, row in enumerate(built.rows):
            row.style = Style(meta={"row": at})
        lines = console.render_lines(built, options, pad=False)
        for place, drawn in itertools.groupby(lines, _row_of):
            yield SegmentLines(drawn, new_lines=True)
            if place is not None and (reason := self.whole.reasons[place]):
                yield Padding(text(f"why: {reason}", "italic"), (0, 0, 0, 2), expand=False)

    def _fitting(self, console: Console, options: ConsoleOptions) -> RichTable:
        lesser, unbounded = self.whole.lesser, options.update_width(sys.maxsize)
        for count in range(len(lesser)):
            built = self._without(lesser[:count])
            if console.measure(built, options=unbounded).maximum <= options.max_width:
                return built
        return self._without(lesser)

    def _without(self, dropped: Sequence[str]) -> RichTable:
        headings, rows = self.whole.headings, self.whole.rows
        kept = [at for at, heading in enumerate(headings) if heading not in dropped]
        return table([headings[at] for at in kept], ([row[at] for at in kept] for row in rows))


def _row_of(line: list[Segment]) -> int | None:
    return next((each.style.meta["row"] for each in line if each.style and each.style.meta), None)


def text(value: object, style: str = "") -> Text:
    colour = _COLOURS.get(value.tone, "") if isinstance(value, Toned) else ""
    return Text(printable(str(value)), style=f"{style} {colour}".strip())


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> RichTable:
    """A heading that starts with `>` is aligned right."""
    built = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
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

"""Any result in any form: its view yields blocks, and a renderer draws them.

The view of a result from `analysis/NAME.py` is `view(result, compact)` in `report/NAME.py`.
`compact` is set for the terminal, where lines are short and nothing can be folded away. A view may
take further options, which are passed on to it.
"""

import importlib
from collections.abc import Iterator
from typing import Literal

from rich.console import RenderableType

from evalbook.analysis.display import Reported
from evalbook.report import markdown, terminal
from evalbook.report.blocks import Block, Headline


def blocks(result: Reported, *, compact: bool, **options: object) -> Iterator[Block]:
    kind = next(each for each in type(result).__mro__ if Reported in each.__bases__)
    name = kind.__module__.removeprefix("evalbook.analysis.")
    yield from importlib.import_module(f"evalbook.report.{name}").view(result, compact, **options)


def headline(result: Reported) -> str:
    return next(each.text for each in blocks(result, compact=True) if isinstance(each, Headline))


def for_terminal(result: Reported, **options: object) -> RenderableType:
    return terminal.render(blocks(result, compact=True, **options))


def as_text(result: Reported) -> str:
    return terminal.plain(for_terminal(result))


def as_markdown(result: Reported, **options: object) -> str:
    return markdown.render(blocks(result, compact=False, **options)) + "\n"


def as_html(result: Reported, frame: Literal["report", "notebook"], **options: object) -> str:
    from evalbook.report.html import documents  # Jinja is slow to load.

    return documents.render(result, blocks(result, compact=False, **options), frame)

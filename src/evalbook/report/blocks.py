"""What a view is made of. Every text is plain, and each renderer escapes it in its own way."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self, TypeAlias


class Toned(str):
    """Text in the colour of a verdict or an outcome, such as "better" or "failed"."""

    tone: str

    def __new__(cls, text: str, tone: str) -> Self:
        made = super().__new__(cls, text)
        made.tone = tone
        return made


@dataclass(frozen=True)
class Headline:
    """The first is the result in one sentence."""

    text: str


@dataclass(frozen=True)
class Line:
    text: str


@dataclass(frozen=True)
class Warnings:
    lines: Sequence[str]


@dataclass(frozen=True)
class Notes:
    lines: Sequence[str]
    tight: bool = False
    """The terminal leaves no empty line above."""


@dataclass(frozen=True)
class Outcomes:
    """Sentences, each after its tone as a word."""

    lines: Sequence[Toned]


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    """One that starts with `>` is aligned right."""
    rows: Sequence[Sequence[str]]
    _: KW_ONLY
    title: str = ""
    verbatim: bool = False
    """The cells are users' values, to be shown as code."""
    lesser: Sequence[str] = ()
    """The headings that a narrow terminal gives up, in turn, rather than break numbers."""
    tight: bool = False
    reasons: Sequence[str] = ()
    """For each row, if any has one. They are too long for a column of the terminal."""
    listed: bool = False
    """Markdown makes a list of it, whose items open with the first cell and the last."""

    def with_reasons(self) -> Self:
        """As a last column."""
        if not any(self.reasons):
            return self
        rows = [[*row, reason] for row, reason in zip(self.rows, self.reasons, strict=True)]
        return replace(self, headings=[*self.headings, "reason"], rows=rows, reasons=())


@dataclass(frozen=True)
class Examples:
    """A sentence with the examples behind it, which are folded away where that is possible."""

    text: str
    table: Table


@dataclass(frozen=True)
class Edit:
    """A text before and after."""

    title: str
    old: str
    new: str

    def lines(self) -> list[str]:
        """Those that changed and their neighbours, each after `+`, `-` or a space."""
        sides = self.old.splitlines(), self.new.splitlines()
        lines = list(difflib.unified_diff(*sides, lineterm="", n=2))[3:]
        return ["…" if line.startswith("@@") else f"{line[0]} {line[1:]}" for line in lines]


@dataclass(frozen=True)
class Section:
    """Blocks that are set apart, such as those of another result."""

    blocks: Iterable["Block"]


Block: TypeAlias = Headline | Line | Warnings | Notes | Outcomes | Table | Examples | Edit | Section


def is_filled(block: Block) -> bool:
    """Renderers leave out the others, so that a view need not ask."""
    match block:
        case Line(content) | Warnings(content) | Notes(content) | Table(rows=content):
            return bool(content)
    return True

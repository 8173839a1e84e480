"""Looks through a sheet's XML for what calamine hides: errors, uncomputed formulas, and extent."""

import posixpath
import re
import zipfile
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

_REFERENCE = re.compile(r"([A-Za-z]+)([0-9]+)")


@dataclass
class Survey:
    """Rows and columns count from 1."""

    height: int = 0
    width: int = 0
    filled: int = 0
    """How many cells have a value."""
    text_bytes: int = 0
    """The file may hold a text once, but calamine copies it into each cell."""
    lowest: str = ""
    rightmost: str = ""
    errors: dict[int, dict[int, str]] = field(default_factory=dict)
    """Values such as `#N/A`, by row and column. Calamine reads them as empty."""
    uncomputed: str | None = None
    """The first formula that was saved without its value."""


def survey_sheet(archive: zipfile.ZipFile, name: str, text_lengths: Sequence[int]) -> Survey:
    walker = _Walker(text_lengths)
    _parse(archive, _part_of(archive, name), walker.start, walker.text, walker.end)
    return walker.survey


def count_cells(archive: zipfile.ZipFile, name: str) -> int:
    """About how many have content. It takes a second where a survey takes a minute."""
    with archive.open(_part_of(archive, name)) as file:
        chunks = iter(lambda: file.read(1 << 20), b"")
        return sum(chunk.count(b"</c>") + chunk.count(b":c>") for chunk in chunks)


def is_shared_text(part: str) -> bool:
    return part.lower().endswith("sharedstrings.xml")


def shared_text_lengths(archive: zipfile.ZipFile) -> Sequence[int]:
    lengths = array("q")

    def start(name: str, attributes: object) -> None:
        if name.rpartition(" ")[2] == "si":
            lengths.append(0)

    def text(text: str) -> None:
        if lengths:
            lengths[-1] += len(text.encode())

    for part in archive.namelist():
        if is_shared_text(part):
            _parse(archive, part, start, text, None)
    return lengths


def _parse(archive: zipfile.ZipFile, part: str, *handlers: Any) -> None:
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler, parser.CharacterDataHandler, parser.EndElementHandler = handlers
    with archive.open(part) as file:
        parser.ParseFile(file)


def _part_of(archive: zipfile.ZipFile, name: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    sheet = {each.get("name"): each for each in sheets}[name]
    (link,) = (value for key, value in sheet.items() if key.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


class _Walker:
    def __init__(self, text_lengths: Sequence[int]) -> None:
        self.survey, self._text_lengths = Survey(), text_lengths
        self._row = self._column = 0
        self._cell: dict[str, str] = {}
        self._formula = False
        self._value = ""
        self._inside = ""

    def start(self, name: str, attributes: dict[str, str]) -> None:
        self._inside = tag = name.rpartition(" ")[2]
        if tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0
        elif tag == "c":
            self._cell, self._formula, self._value = attributes, False, ""
            self._column += 1
            if reference := _REFERENCE.fullmatch(attributes.get("r", "")):
                self._row, self._column = int(reference[2]), _column_number(reference[1])
        elif tag == "f":
            self._formula = True

    def text(self, text: str) -> None:
        if self._inside == "t" or (self._inside == "v" and self._cell.get("t") == "str"):
            self.survey.text_bytes += len(text.encode())
        if self._inside in ("v", "t") and len(self._value) < 100:
            self._value += text

    def end(self, name: str) -> None:
        self._inside, survey = "", self.survey
        if name.rpartition(" ")[2] != "c":
            return
        kind = self._cell.get("t")
        if self._value or kind in ("str", "inlineStr"):
            survey.filled += 1
            if self._row > survey.height:
                survey.height, survey.lowest = self._row, self._place()
            if self._column > survey.width:
                survey.width, survey.rightmost = self._column, self._place()
            if kind == "s" and int(self._value) < len(self._text_lengths):
                survey.text_bytes += self._text_lengths[int(self._value)]
            elif kind == "e":
                survey.errors.setdefault(self._row, {})[self._column] = self._value
        elif self._formula and not survey.uncomputed:
            survey.uncomputed = self._place()

    def _place(self) -> str:
        return f"cell {self._cell.get('r', f'{self._column} of row {self._row}')}"


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number

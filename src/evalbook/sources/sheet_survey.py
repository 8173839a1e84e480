"""Looks through a sheet's XML for what calamine hides: errors, uncomputed formulas, and extent."""

import posixpath
import re
import zipfile
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.parsers import expat

_REFERENCE = re.compile(r"([A-Za-z]+)([0-9]+)")


@dataclass
class Survey:
    """Rows and columns count from 1."""

    height: int = 0
    width: int = 0
    errors: dict[int, dict[int, str]] = field(default_factory=dict)
    """Values such as `#N/A`, by row and column. Calamine reads them as empty."""
    uncomputed: str | None = None
    """The first formula that was saved without its value."""


def survey_sheet(archive: zipfile.ZipFile, name: str) -> Survey:
    walker, parser = _Walker(), expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler, parser.EndElementHandler = walker.start, walker.end
    parser.CharacterDataHandler = walker.text
    with archive.open(_part_of(archive, name)) as part:
        parser.ParseFile(part)
    return walker.survey


def _part_of(archive: zipfile.ZipFile, name: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    sheet = {each.get("name"): each for each in sheets}[name]
    (link,) = (value for key, value in sheet.items() if key.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


class _Walker:
    def __init__(self) -> None:
        self.survey = Survey()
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
        if self._inside in ("v", "t") and len(self._value) < 100:
            self._value += text

    def end(self, name: str) -> None:
        self._inside, survey = "", self.survey
        if name.rpartition(" ")[2] != "c":
            return
        kind = self._cell.get("t")
        if self._value or kind in ("str", "inlineStr"):
            survey.height = max(survey.height, self._row)
            survey.width = max(survey.width, self._column)
            if kind == "e":
                survey.errors.setdefault(self._row, {})[self._column] = self._value
        elif self._formula and not survey.uncomputed:
            survey.uncomputed = f"cell {self._cell.get('r', f'{self._column} of row {self._row}')}"


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number

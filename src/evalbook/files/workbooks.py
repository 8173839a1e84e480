"""Reads a sheet of an Excel workbook, with the errors and formulas that calamine hides."""

import itertools
import posixpath
import re
import zipfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from evalbook.errors import EvalbookError, mention, suggest
from evalbook.files.options import FileOptions
from evalbook.files.reading import Rows, Unreadable, find_column, log
from evalbook.files.tables import HEAD_LINES, Line, find_header, table_rows

_REFERENCE = re.compile(r"([A-Za-z]+)([0-9]+)")

# Calamine holds a sheet as a full grid, and ends the process when that does not fit.
MAX_SHEET_CELLS, MAX_FILLED_CELLS = 15_000_000, 8_000_000
MAX_EMPTY_CELLS, MAX_EMPTY_PER_FILLED = 5_000_000, 10
MAX_TEXT_BYTES = 200_000_000
MAX_UNPACKED_BYTES = 600_000_000
MAX_SMALL_UNPACKED_BYTES, MAX_GROWTH = 20_000_000, 200
_MAX_EXACT_INTEGER = 2**53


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


def workbook_rows(path: Path, options: FileOptions) -> Rows:
    with path.open("rb") as file, _damage_explained(), zipfile.ZipFile(file) as archive:
        limit = min(MAX_UNPACKED_BYTES, MAX_SMALL_UNPACKED_BYTES + MAX_GROWTH * path.stat().st_size)
        if sum(part.file_size for part in archive.infolist()) > limit:
            raise Unreadable(f"it unpacks to more than {limit:,} bytes. Save the sheet as CSV.")
        if any(
            is_shared_text(part.filename) and part.file_size > MAX_TEXT_BYTES
            for part in archive.infolist()
        ):
            raise Unreadable(f"its text is over {MAX_TEXT_BYTES:,} bytes. Save the sheet as CSV.")
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        with CalamineWorkbook.from_path(path) as workbook:
            book = _Book(workbook, archive)
            name = book.named(options.sheet) if options.sheet else book.choose(options, path)
            if cell := book.survey(name).uncomputed:
                raise Unreadable(
                    "the formula was saved without its value. Open the workbook in a spreadsheet "
                    "and save it again.",
                    f"sheet {name!r}, {cell}",
                )
            yield from table_rows(book.lines(name), options, str(path), f"sheet {name!r}, row")


@contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in calamine's Rust is no Exception, and its class cannot be imported.
        damage = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not damage or isinstance(error, EvalbookError):
            raise
        raise Unreadable(
            f"this is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from None


class _Book:
    def __init__(self, workbook: CalamineWorkbook, archive: zipfile.ZipFile) -> None:
        self._workbook, self._archive = workbook, archive
        self._sheets = [
            sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet
        ]
        self._surveys: dict[str, Survey] = {}
        self._text_lengths = shared_text_lengths(archive)

    def named(self, wanted: str) -> str:
        names = [sheet.name for sheet in self._sheets]
        if name := find_column(wanted, names):
            return name
        raise Unreadable(f"there is no sheet {wanted!r}. {suggest(wanted, names)}")

    def choose(self, options: FileOptions, path: Path) -> str:
        """The only sheet with content, else with the caller's columns, else with a table."""
        visible = [each.name for each in self._sheets if each.visible == SheetVisibleEnum.Visible]
        names = [name for name in visible if self.survey(name).height] or visible[:1]
        if len(names) == 1:
            return names[0]
        firsts = {name: list(itertools.islice(self.lines(name), HEAD_LINES)) for name in names}
        heads = {name: find_header(lines, options) for name, lines in firsts.items() if lines}
        tables = [
            name
            for name, head in heads.items()
            if all(find_column(key, head.header.texts) for key in options.keys)
            and (options.keys or head.recognised or len(head.header.filled) > 1)
        ]
        if len(tables) != 1:
            raise Unreadable(
                f"there are several sheets ({', '.join(map(repr, names))}). "
                + mention("Choose one with {sheet}.")
            )
        log.warning(f"{path}: of several sheets, {tables[0]!r} was read. Pass sheet= to choose.")
        return tables[0]

    def survey(self, name: str) -> Survey:
        if name not in self._surveys:
            if count_cells(self._archive, name) > MAX_FILLED_CELLS:
                raise Unreadable(
                    f"it has more than the limit of {MAX_FILLED_CELLS:,} filled cells. Save it as "
                    "CSV, which is read row by row.",
                    f"sheet {name!r}",
                )
            self._surveys[name] = survey_sheet(self._archive, name, self._text_lengths)
        return self._surveys[name]

    def lines(self, name: str) -> Iterator[Line]:
        survey = self.survey(name)
        if problem := _too_large(survey):
            raise Unreadable(problem, f"sheet {name!r}")
        sheet = self._workbook.get_sheet_by_name(name)
        if sheet.start is None:
            return
        margin = [""] * sheet.start[1]  # The rows start at the first, but the columns do not.
        for number, values in enumerate(sheet.iter_rows(), 1):
            if values.count("") == len(values) and number not in survey.errors:
                continue
            cells = [*margin, *map(_as_shown, values)]
            for column, error in survey.errors.get(number, {}).items():
                cells[column - 1] = error
            if any(str(cell).strip() for cell in cells):
                yield Line(number, cells)


def _too_large(survey: Survey) -> str | None:
    limit = min(MAX_SHEET_CELLS, MAX_EMPTY_CELLS + (MAX_EMPTY_PER_FILLED + 1) * survey.filled)
    if survey.height * survey.width > limit:
        ends = " and ".join(dict.fromkeys([survey.lowest, survey.rightmost]))
        return (
            f"its {survey.filled:,} values reach as far as {ends}, which spans more than the limit "
            f"of {limit:,} cells. Clear stray cells, also of spaces, or save it as CSV."
        )
    if survey.text_bytes > MAX_TEXT_BYTES:
        return f"its cells hold more than {MAX_TEXT_BYTES:,} bytes of text. Save it as CSV."
    return None


def _as_shown(value: Any) -> Any:
    """A workbook has only floats, and shows 4.0 as 4."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER
    return int(value) if whole else value

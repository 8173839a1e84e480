"""Reads a sheet of an Excel workbook."""

import itertools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from evalbook.errors import EvalbookError, suggest
from evalbook.sources.formats.sheet_survey import (
    Survey,
    count_cells,
    is_shared_text,
    shared_text_lengths,
    survey_sheet,
)
from evalbook.sources.formats.tables import HEAD_LINES, Line, find_header, table_rows
from evalbook.sources.options import SourceOptions
from evalbook.sources.reading import Rows, Unreadable, find_column, log

# Calamine holds a sheet as a full grid, and ends the process when that does not fit.
MAX_SHEET_CELLS, MAX_FILLED_CELLS = 15_000_000, 8_000_000
MAX_EMPTY_CELLS, MAX_EMPTY_PER_FILLED = 5_000_000, 10
MAX_TEXT_BYTES = 200_000_000
MAX_UNPACKED_BYTES = 600_000_000
MAX_SMALL_UNPACKED_BYTES, MAX_GROWTH = 20_000_000, 200
_MAX_EXACT_INTEGER = 2**53


def workbook_rows(path: Path, options: SourceOptions) -> Rows:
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

    def choose(self, options: SourceOptions, path: Path) -> str:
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
                f"there are several sheets ({', '.join(map(repr, names))}). Choose one with sheet=."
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

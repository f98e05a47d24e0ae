"""The sheets of an Excel workbook as rows of text, as Excel shows identifiers."""

import datetime
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.cell import range_boundaries

from histoaudit.core.errors import InputError
from histoaudit.core.files import require_file

MAX_UNPACKED_BYTES = 256 << 20
MAX_CELLS = 5_000_000
CELLS_FOR_A_ROW = 3  # so that rows without cells count too, and a whole sheet of them still fits
MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
NOT_CALCULATED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')  # as scripts write it
ZERO_PADDED = re.compile(r"00+")

Rows = list[list[str]]


class _Budget:
    """The cells that all of a workbook's sheets may have."""

    def __init__(self, path: Path) -> None:
        self._path, self._left = path, MAX_CELLS

    def spend(self, cells: int) -> None:
        self._left -= cells + 1  # nothing is free, or a file could ask for it without end
        if self._left < 0:
            raise _too_large(self._path)


def read_sheets(path: Path) -> dict[str, Rows]:
    """The visible sheets by name. Row n of a sheet is item n - 1."""
    require_file(path, MAX_UNPACKED_BYTES)
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise _too_large(path)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets: list[Any] = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            budget = _Budget(path)
            return {sheet.title: _sheet(path, sheet, archive.read(sheet._worksheet_path), budget) for sheet in sheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl lets the errors of all that it calls through
        raise InputError(
            f"{path}: is not a whole Excel workbook, or has a password ({type(error).__name__}). Save it again.",
            "bad_table",
        ) from None


def _sheet(path: Path, sheet: Any, sheet_xml: bytes, budget: _Budget) -> Rows:
    if formula := NOT_CALCULATED.search(sheet_xml):
        raise InputError(
            f"{path}: the formula in {formula[1].decode()} of the sheet '{sheet.title}' was never calculated. Open the "
            "workbook in Excel and save it.",
            "bad_table",
        )
    return _merged(_rows(sheet, budget), sheet_xml, budget)


def _rows(sheet: Any, budget: _Budget) -> Rows:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the table short
    rows = []
    for row in sheet.iter_rows():
        budget.spend(len(row) + CELLS_FOR_A_ROW)
        rows.append([_text(cell) for cell in row])
    return rows


def _text(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool(value):
            return str(value).upper()
        case int(value) | float(value) if float(value).is_integer():
            digits = len(cell.number_format) if ZERO_PADDED.fullmatch(cell.number_format) else 1
            return f"{int(value):0{digits}d}"
        case datetime.datetime() as moment:
            return moment.isoformat(" ").removesuffix(" 00:00:00")
    return str(cell.value)


def _merged(rows: Rows, sheet_xml: bytes, budget: _Budget) -> Rows:
    """A cell merged down a column, such as a patient's beside their slides, holds for each of its rows."""
    for merged in MERGED.findall(sheet_xml):
        left, top, _, bottom = (int(edge or 0) for edge in range_boundaries(merged.decode()))
        budget.spend(len(below := rows[top:bottom]) * left)
        if not below or not 0 < left <= len(rows[top - 1]):
            continue
        for row in below:
            row += [""] * (left - len(row))
            row[left - 1] = rows[top - 1][left - 1]
    return rows


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path}: has over {MAX_CELLS:,} cells, or {MAX_UNPACKED_BYTES >> 20} MiB unpacked. Save it as 'CSV UTF-8'.",
        "too_large",
    )

"""Reads users' tables. Every cell stays text, and every row keeps its line number."""

import _csv
import csv
import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.files import read_text
from histoaudit.core.schema import suggest
from histoaudit.study.text import column_key, listed, number

MAX_TABLE_BYTES = 256 << 20
MAX_COLUMNS = 2000
MAX_LINES_ABOVE_HEADER = 50
DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame  # columns named by `column_key`, indexed by line number

    def has(self, name: str) -> bool:
        return column_key(name) in self.cells.columns

    def column(self, name: str) -> "pd.Series[str]":
        if not self.has(name):
            raise _missing_column(self.path, name, list(self.cells.columns))
        return self.cells[column_key(name)]

    def optional(self, name: str) -> "pd.Series[str]":
        return self.column(name) if self.has(name) else pd.Series("", self.cells.index, dtype=str)

    def filled(self, name: str) -> "pd.Series[str]":
        values = self.column(name)
        if (blank := values == "").any():
            raise self.error(first_line(blank), f"'{name}' is empty. Fill it in or remove the row.", "empty_cell")
        return values

    def numbers(self, name: str, values: "pd.Series[str]") -> "pd.Series[float]":
        """Empty cells become NaN."""
        parsed = values.map({text: number(text) for text in values.unique()}).astype(float)
        if (bad := parsed.isna() & (values != "")).any():
            line = first_line(bad)
            raise self.error(line, f"'{name}' is '{values[line]}', which is not a number. Correct it.", "not_a_number")
        return parsed

    def error(self, line: int, message: str, reason: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}", reason)


def first_line(flagged: "pd.Series[bool]") -> int:
    return int(flagged.index[flagged.to_numpy()][0])


def read_table(path: Path, required: Sequence[str]) -> Table:
    """The header is the first line that holds the required columns, split by comma, semicolon or tab."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise InputError(f"{path}: tables are read as CSV or TSV. Save it as 'CSV UTF-8'.", "unsupported_table")
    lines = io.StringIO(read_text(path, MAX_TABLE_BYTES))
    try:
        header_line, delimiter, header = _find_header(path, lines, required)
        rows = _read_rows(path, lines, delimiter, header_line, header)
    except csv.Error as error:
        raise InputError(f"{path}: is not valid CSV ({error}). Check its quotation marks.", "bad_table") from None
    if not rows:
        raise InputError(f"{path}: has no rows under its header. Add some.", "empty_table")
    cells = pd.DataFrame(list(rows.values()), list(rows), header, dtype=str)
    return Table(path, cells[[name for name in header if name]])


def _find_header(path: Path, lines: io.StringIO, required: Sequence[str]) -> tuple[int, str, list[str]]:
    closest: tuple[int, list[str]] = (-1, [])
    for line_number, line in enumerate(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1), start=1):
        for delimiter in DELIMITERS:
            header = [column_key(cell) for cell in next(_reader([line], delimiter, strict=False), [])]
            found = sum(name in header for name in required)
            if found == len(required):
                _check_header(path, header)
                return line_number, delimiter, header
            closest = max(closest, (found, header), key=lambda candidate: (candidate[0], len(candidate[1])))
    raise _missing_column(path, next(name for name in required if name not in closest[1]), closest[1])


def _check_header(path: Path, header: list[str]) -> None:
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{path}: has over {MAX_COLUMNS} columns. Keep those that the study uses.", "too_large")
    if repeated := sorted({name for name in header if name and header.count(name) > 1}):
        raise InputError(f"{path}: has the column {listed(repeated)} twice. Rename one.", "repeated_column")


def _read_rows(
    path: Path, lines: io.StringIO, delimiter: str, header_line: int, header: list[str]
) -> dict[int, list[str]]:
    rows = {}
    reader = _reader(lines, delimiter, strict=True)
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        line = header_line + reader.line_num
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: has {len(cells)} cells under {len(header)} headings. "
                f"Put quotation marks around any value that holds {delimiter!r}.",
                "ragged_row",
            )
        if any(cells):
            rows[line] = cells[: len(header)] + [""] * (len(header) - len(cells))
    return rows


def _reader(lines: io.StringIO | list[str], delimiter: str, strict: bool) -> "_csv.Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _missing_column(path: Path, name: str, columns: Sequence[str]) -> InputError:
    remedy = suggest(column_key(name), columns, "add it")
    return InputError(f"{path}: has no column '{name}' (found {listed(columns, 20)}); {remedy}", "missing_column")

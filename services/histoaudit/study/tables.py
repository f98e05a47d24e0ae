"""Reads users' tables. Every cell stays text, and every row keeps its line number."""

import _csv
import csv
import itertools
import os
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from histoaudit.core.errors import InputError
from histoaudit.core.files import open_text, require_file
from histoaudit.core.schema import suggest
from histoaudit.study.problems import RowsError
from histoaudit.study.text import NUMBER, column_key, is_unknown, listed

MAX_TABLE_BYTES = 4 << 30
MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_LINES_ABOVE_HEADER = 50
MAX_COMMENT_LINES = 20_000  # some tools copy a whole VCF header into their MAF
MAX_COMMENT_CHARACTERS = 4096
MAX_LINE_CHARACTERS = 1 << 20
MAX_LINES_REFUSED = 20_000
CHUNK_ROWS = 2_000
DELIMITERS = ",;\t"

Source = Path | pd.DataFrame
TableLike = str | os.PathLike[str] | pd.DataFrame


@dataclass(frozen=True)
class Table:
    source: Path | str
    cells: pd.DataFrame  # columns named by `column_key`, indexed by line number
    headings: Sequence[str]  # also of the columns that were not read

    def has(self, name: str) -> bool:
        return column_key(name) in self.cells.columns

    def column(self, name: str) -> pd.Series[str]:
        if not self.has(name):
            raise _missing_column(self.source, name, self.headings)
        values = self.cells[column_key(name)]
        return values if isinstance(values.dtype, pd.StringDtype) else values.astype(str).fillna("").str.strip()

    def optional(self, name: str) -> pd.Series[str]:
        return self.column(name) if self.has(name) else pd.Series("", self.cells.index, dtype=str)

    def filled(self, name: str) -> pd.Series[str]:
        values = self.column(name)
        if (blank := values == "").any():
            raise self.refusal(blank, lambda _: f"'{name}' is empty. Fill it in or remove the row.", "empty_cell")
        return values

    def numbers(self, name: str) -> pd.Series[float]:
        """Empty cells and placeholders such as NA become NaN."""
        if self.has(name) and pd.api.types.is_float_dtype(typed := self.cells[column_key(name)]):
            parsed, bad = typed.astype(float), pd.Series(False, typed.index)
        else:
            typed = self.column(name)
            numeric = typed.str.fullmatch(NUMBER.pattern)
            digits = pc.replace_substring(pa.array(typed.where(numeric)), ",", ".")
            parsed = pd.Series(pc.cast(digits, pa.float64()).to_numpy(zero_copy_only=False), typed.index)
            bad = ~numeric & ~typed.isin([text for text in typed[~numeric].unique()[:1000] if is_unknown(text)])
        if (bad := bad | np.isinf(parsed)).any():
            raise self.refusal(
                bad,
                lambda line: f"'{name}' is '{typed[line]}', which is not a finite number. Correct it.",
                "not_a_number",
            )
        return parsed

    def error(self, line: int, message: str, reason: str) -> InputError:
        return RowsError(self.source, {line: message}, reason)

    def refusal(self, flagged: pd.Series[bool], message: Callable[[int], str], reason: str) -> InputError:
        """For every flagged line at once."""
        lines = flagged.index[flagged.to_numpy()][:MAX_LINES_REFUSED]
        return RowsError(self.source, {line: message(line) for line in lines}, reason)


def first_line(flagged: pd.Series[bool]) -> int:
    return int(flagged.index[flagged.to_numpy()][0])


def as_source(table: TableLike) -> Source:
    return table if isinstance(table, pd.DataFrame) else Path(table)


def open_table(source: Source, role: str, required: Sequence[str], wanted: Sequence[str] = ()) -> Table:
    """A file or a DataFrame, whose named index counts as columns. `role` names a DataFrame in messages."""
    if isinstance(source, Path):
        return read_table(source, required, wanted)
    if levels := [name for name in source.index.names if name is not None and name not in source.columns]:
        source = source.reset_index(levels)
    keep = {column_key(name) for name in (*required, *wanted)}
    table = _from_frame(
        source.loc[:, [column_key(str(name)) in keep for name in source.columns]], f"The {role}", required
    )
    return Table(table.source, table.cells, [str(name) for name in source.columns])


def read_table(path: Path, required: Sequence[str], wanted: Collection[str] | None = None) -> Table:
    """The header is the first line that holds the required columns, split by comma, semicolon or tab.

    With `wanted`, other columns than those and the required are not kept.
    """
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(
            f"{path}: tables are read as CSV, TSV, xlsx or Parquet. Save it as one of those.", "unsupported_table"
        )
    keep = None if wanted is None else {column_key(name) for name in (*required, *wanted)}
    if path.suffix.lower() == ".parquet":
        return _read_parquet(path, required, keep)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return _read_workbook(path, required, keep)
    try:
        with open_text(path, MAX_TABLE_BYTES) as file:
            lines = _lines(path, file)
            header_line, delimiter, header = _find_header(path, _readings(lines), required)
            reader = _reader(lines, delimiter, strict=True)
            remedy = f"Put quotation marks around any value that holds {delimiter!r}."
            return _read_rows(path, ((header_line + reader.line_num, cells) for cells in reader), header, keep, remedy)
    except csv.Error as error:
        raise InputError(f"{path}: is not valid CSV ({error}). Check its quotation marks.", "bad_table") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) > MAX_LINE_CHARACTERS:  # its rest would pass for a row
            raise InputError(
                f"{path}: has a line of over {MAX_LINE_CHARACTERS:,} characters. Keep the columns that are used.",
                "too_large",
            )
        yield line


def _from_frame(frame: pd.DataFrame, source: Path | str, required: Sequence[str]) -> Table:
    """Rows are numbered from 1."""
    header = [column_key(str(name)) for name in frame.columns]
    _check_header(source, header, header)
    for name in required:
        if column_key(name) not in header:
            raise _missing_column(source, name, header)
    if frame.empty:
        raise _no_rows(source)
    cells = frame.set_axis(header, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    text = [name for name in header if isinstance(cells[name].dtype, pd.StringDtype)]
    return Table(source, cells.assign(**{name: cells[name].fillna("").str.strip() for name in text}), header)


def _read_parquet(path: Path, required: Sequence[str], keep: Collection[str] | None) -> Table:
    require_file(path, MAX_TABLE_BYTES)
    try:
        file = pq.ParquetFile(path)
        if file.metadata.num_rows > MAX_ROWS:
            raise _too_many_rows(path)
        names = file.schema_arrow.names
        if absent := [name for name in required if column_key(name) not in map(column_key, names)]:
            raise _missing_column(path, absent[0], names)
        kept = [name for name in names if keep is None or column_key(name) in keep]
        table = _from_frame(file.read(kept).to_pandas(ignore_metadata=True, integer_object_nulls=True), path, required)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: is not a Parquet file ({error}). Export it again.", "bad_table") from None
    return Table(path, table.cells, names)


def _read_workbook(path: Path, required: Sequence[str], keep: Collection[str] | None) -> Table:
    from histoaudit.study.workbooks import read_sheets  # openpyxl is slow to import

    found, errors = {}, []
    for name, rows in read_sheets(path).items():
        try:
            readings = ((line, "", cells) for line, cells in enumerate(rows[: MAX_LINES_ABOVE_HEADER + 1], start=1))
            found[name] = rows, _find_header(path, readings, required)
        except InputError as error:
            errors.append(error)
    if not found:
        raise errors[0] if errors else _no_rows(path)
    if len(found) > 1:
        raise InputError(
            f"{path}: the sheets {listed(found)} each hold such a table. Put all rows in one, or hide the others.",
            "ambiguous_sheet",
        )
    ((rows, (header_line, _, header)),) = found.values()
    # A note beside the table is no part of it, and no cell of a workbook can have slipped into another column.
    numbered = ((line, cells[: len(header)]) for line, cells in enumerate(rows[header_line:], start=header_line + 1))
    return _read_rows(path, numbered, header, keep, "")


def _readings(lines: Iterator[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each line that could be the header, split in each way."""
    comments = 0
    for line_number, line in enumerate(lines, start=1):
        if line_number - comments > MAX_LINES_ABOVE_HEADER + 1:
            break
        comments += line.startswith("#") and len(line) < MAX_COMMENT_CHARACTERS and comments < MAX_COMMENT_LINES
        for delimiter in DELIMITERS:
            yield line_number, delimiter, next(_reader([line], delimiter, strict=False), [])


def _find_header(
    path: Path, readings: Iterable[tuple[int, str, list[str]]], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    wanted = [column_key(name) for name in required]
    closest: tuple[int, list[str]] = (-1, [])
    for line_number, delimiter, cells in readings:
        header = [column_key(cell) for cell in cells]
        if (found := sum(name in header for name in wanted)) == len(wanted):
            return line_number, delimiter, header
        closest = max(closest, (found, header), key=lambda candidate: (candidate[0], len(candidate[1])))
    raise _missing_column(path, next(name for name in wanted if name not in closest[1]), closest[1])


def _check_header(source: Path | str, header: list[str], kept: Collection[str]) -> None:
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{source}: has over {MAX_COLUMNS:,} columns. Keep those that are used.", "too_large")
    names = pd.Index(header)
    if repeated := sorted(set(names[names.duplicated()]) & set(kept)):
        raise InputError(f"{source}: has the column {listed(repeated)} twice. Rename one.", "repeated_column")


def _read_rows(
    path: Path, numbered: Iterable[tuple[int, list[str]]], header: list[str], keep: Collection[str] | None, remedy: str
) -> Table:
    def rows() -> Iterator[list[str]]:
        for line, cells in numbered:
            if not cells or (cells[0].strip()[:1] in ("", "#") and _is_empty_or_comment(cells, width)):
                continue
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise InputError(
                        f"{path}, line {line}: has {len(cells)} cells under {width} headings. {remedy}", "ragged_row"
                    )
                cells += [""] * (width - len(cells))
            lines.append(line)
            yield cells

    width = len(header)
    kept = {name: place for place, name in enumerate(header) if name and (keep is None or name in keep)}
    _check_header(path, header, kept)
    lines = array("q")
    chunks: dict[str, list[pa.Array]] = {name: [] for name in kept}
    for chunk in itertools.batched(rows(), CHUNK_ROWS, strict=False):
        if len(lines) > MAX_ROWS:
            raise _too_many_rows(path)
        for name, place in kept.items():
            chunks[name].append(pc.utf8_trim_whitespace(pa.array([cells[place] for cells in chunk], pa.large_string())))
    if not lines:
        raise _no_rows(path)
    columns = {name: pd.array(pa.chunked_array(parts), str) for name, parts in chunks.items()}
    return Table(path, pd.DataFrame(columns, np.array(lines), copy=False), header)


def _is_empty_or_comment(cells: list[str], width: int) -> bool:
    """A comment starts with '#' and a space, or fills no other cell: '#12' may be an identifier."""
    first, alone = cells[0].strip(), not any(map(str.strip, cells[1:]))
    return (alone and (width > 1 or not first)) or (first.startswith("# ") and not first[2:].isdigit())


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> _csv.Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _missing_column(source: Path | str, name: str, columns: Sequence[str]) -> InputError:
    remedy = suggest(column_key(name), columns, "add it")
    return InputError(f"{source}: has no column '{name}' (found {listed(columns, 20)}); {remedy}", "missing_column")


def _no_rows(source: Path | str) -> InputError:
    return InputError(f"{source}: has no rows under its header. Add some.", "empty_table")


def _too_many_rows(path: Path) -> InputError:
    return InputError(f"{path}: has over {MAX_ROWS:,} rows. Sample each patient's tiles.", "too_large")

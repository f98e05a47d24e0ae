"""Reads a table past its bad rows, so that one pass can name the faults of all of them."""

from collections.abc import Callable
from dataclasses import replace

from histoaudit.core.errors import InputError
from histoaudit.study.problems import Problems, RowsError
from histoaudit.study.tables import Table

MAX_ATTEMPTS = 100
CAUSED_BY_LOST_ROWS = (
    "one_class",
    "unknown_class",
    "no_internal_cohort",
    "empty_join",
    "unknown_value",
    "unknown_cohort",
)


def without_bad_rows[Result](table: Table, read: Callable[[Table], Result], problems: Problems) -> Result | None:
    """Sets aside the rows that each attempt refuses, so that the next finds the faults behind them."""
    for attempt in range(MAX_ATTEMPTS):
        try:
            return None if table.cells.empty else read(table)
        except RowsError as error:
            problems.add_error(error)
            table = replace(table, cells=table.cells.drop(error.lines))
        except InputError as error:
            if not attempt or error.reason not in CAUSED_BY_LOST_ROWS:
                problems.add_error(error)
            break
    return None

"""Writes tables that people will open in a spreadsheet."""

import re

import pandas as pd

from histoaudit.study.text import NUMBER

FORMULA = re.compile(r"\t|\s*[=+@-]")


def to_csv(frame: pd.DataFrame) -> bytes:
    """UTF-8, without the index. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = frame.select_dtypes(exclude=["number", "bool"]).columns
    safe = frame.copy()
    safe[text] = frame[text].astype(object).map(_as_text)
    return safe.rename(columns=_as_text).to_csv(index=False, lineterminator="\n").encode()


def _as_text(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r\n", "\n").replace("\r", "\n")  # a bare return would go unquoted, and start a row
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text

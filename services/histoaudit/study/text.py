"""How typed names and values are compared."""

import math
import re
from collections.abc import Iterable

# For labels and numbers only. As an identifier or a category, such as a site, "NA" is ordinary text.
UNKNOWN_WORDS = frozenset(
    {
        "",
        "na",
        "n/a",
        "#n/a",
        "nan",
        "null",
        "unknown",
        "?",
        "--",
        "[not available]",
        "[not applicable]",
        "[unknown]",
    }
)
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
WHOLE_WITH_DECIMALS = re.compile(r"(-?\d+)[.,]0+")


def folded(text: str) -> str:
    """Letter case and spacing do not matter, and 1.0 is 1."""
    text = " ".join(text.split()).casefold()
    return whole[1] if (whole := WHOLE_WITH_DECIMALS.fullmatch(text)) else text


def column_key(name: str) -> str:
    return "_".join(name.split()).casefold()


def number(text: str) -> float | None:
    """A finite number with a decimal point or comma, or None."""
    value = float(text.replace(",", ".")) if NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def listed(values: Iterable[object], most: int = 8) -> str:
    names = [f"'{value}'" for value in values]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "") or "none"

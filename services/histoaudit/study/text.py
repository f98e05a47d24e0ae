"""How typed names and values are compared."""

import math
import re
import unicodedata
from collections.abc import Iterable

# What R, pandas, Excel, the GDC and people write for a missing value.
UNKNOWN = re.compile(
    r"|na|n/a|n\.a|<na>|nan|null|missing|unknown|unk|pending|indeterminate|undetermined|tbd|\?+|'?-+"
    r"|not (available|applicable|reported|evaluated|tested|done|known|assessed|determined|performed|sequenced)"
    r"|\[(not .*|unknown|discrepancy|pending)\]|#(n/a|value!|ref!|div/0!|num!|name\?|null!)"
)
NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
WHOLE_WITH_DECIMALS = re.compile(r"(-?\d+)[.,]0+")
INVISIBLE = re.compile("[\0\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")  # these come along with pasted text
FLAGS = dict.fromkeys(("yes", "y", "true", "1", "present"), True) | dict.fromkeys(
    ("no", "n", "false", "0", "absent"), False
)


def folded(text: str) -> str:
    """Letter case, spacing, a final full stop and how a letter is encoded do not matter, and 1.0 is 1."""
    text = _words(text, " ").removesuffix(".")
    return whole[1] if (whole := WHOLE_WITH_DECIMALS.fullmatch(text)) else text


def is_unknown(text: str) -> bool:
    return UNKNOWN.fullmatch(folded(text)) is not None


def column_key(name: str) -> str:
    return _words(name, "_")


def _words(text: str, between: str) -> str:
    return unicodedata.normalize("NFKC", between.join(INVISIBLE.sub("", text).split())).casefold()


def number(text: str) -> float | None:
    """A finite number with a decimal point or comma, or None."""
    value = float(text.replace(",", ".")) if NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None


def listed(values: Iterable[object], most: int = 8) -> str:
    names = [f"'{value}'" for value in values]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "") or "none"


def in_prose(names: Iterable[str], word: str = "and") -> str:
    """As in "a, b and c". There must be at least one."""
    *others, last = names
    return f"{', '.join(others)} {word} {last}" if others else last


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"

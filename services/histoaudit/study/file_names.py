"""Names for output files, made from users' text."""

import itertools
import re
from collections.abc import Iterable

MAX_NAME_BYTES = 120


def distinct_names(texts: Iterable[str], max_bytes: int = MAX_NAME_BYTES) -> list[str]:
    """Safe on any file system. A name that is taken, in any letter case, gets a number."""
    names, taken = [], set[str]()
    for text in texts:
        stem = re.sub(r"^[.-]|[^\w.-]+", "_", text).encode()[:max_bytes].decode(errors="ignore") or "_"
        numbered = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        names.append(next(name for name in numbered if name.casefold() not in taken))
        taken.add(names[-1].casefold())
    return names

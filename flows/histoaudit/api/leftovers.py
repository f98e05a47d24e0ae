"""An earlier run's tables and figures must not pass for those of the run that replaces it."""

from collections.abc import Callable, Container
from itertools import product
from pathlib import Path

from histoaudit.core.atlas import ATLAS_FILE
from histoaudit.core.paper import PAPER_FOLDER
from histoaudit.report.sharing import SHARED_FOLDER

OPERATION_FILE = "operation.txt"  # names the gateway's run, as the atlas does a local one
PLACES = (PAPER_FOLDER, f"{SHARED_FOLDER}/{PAPER_FOLDER}")
PATTERNS = ("table_*", "figure_*", "confident_*", "scores.*")  # not the key to tiles that someone may be reading
SUFFIXES = (".csv", ".svg", ".png", ".zip", ".parquet")


def remove_leftovers(folder: Path, written: Container[str], has_copy: Callable[[Path], bool]) -> None:
    """`written` names this run's files. Another goes only if its very bytes are kept elsewhere, so no edit is lost."""
    for pointer in (ATLAS_FILE, OPERATION_FILE):  # or `view` and `models register` would take the earlier run
        if pointer not in written:
            (folder / pointer).unlink(missing_ok=True)
    for place, pattern in product(PLACES, PATTERNS):
        for path in (folder / place).glob(pattern):
            if f"{place}/{path.name}" not in written and path.suffix in SUFFIXES and has_copy(path):
                path.unlink()

"""The 'slide' column: where each slide is, and that no two rows share one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pandas as pd

from histoaudit.core.errors import SlideError
from histoaudit.core.places import is_remote
from histoaudit.core.settings import load_settings
from histoaudit.core.slide_files import find_slide
from histoaudit.study.tables import Table

LOOKUPS_AT_ONCE = 8


@dataclass(frozen=True)
class _Found:
    exists: bool = True
    is_tiles: bool = False
    shared_by: tuple[str, ...] = ()  # what another row of the same slide would have too


def ready_made(table: Table, addresses: pd.Series[str]) -> pd.Series[bool]:
    """Which rows name folders of tiles. Refuses slides that are absent or listed twice."""
    settings, typed = load_settings(), table.filled("slide")
    if (other := addresses.str.contains("://", regex=False) & ~addresses.map(is_remote)).any():
        raise table.refusal(other, lambda _: "'slide' must be a path or s3://BUCKET/KEY. Download it.", "remote_file")

    def look_up(address: str) -> _Found:
        try:
            files = find_slide(address, settings)
        except SlideError as error:  # one that exists is left out later, with its cause
            return _Found(error.reason != "missing_file", shared_by=(address,))
        tiles = [part.address for part in files.parts] + files.link_targets() if files.kind == "tiles" else []
        return _Found(is_tiles=bool(tiles), shared_by=(files.identity, *tiles))

    with ThreadPoolExecutor(LOOKUPS_AT_ONCE) as pool:
        found = pd.Series(list(pool.map(look_up, addresses)), addresses.index, object)
    if (absent := found.map(lambda each: not each.exists)).any():
        raise table.refusal(
            absent, lambda line: f"no such file: {addresses[line]}. Paths are relative to this table.", "missing_file"
        )
    first_with: dict[str, int] = {}
    first = pd.Series(
        [min(first_with.setdefault(key, line) for key in found[line].shared_by) for line in found.index], found.index
    )

    def repeats(line: int) -> str:
        if addresses[line] == addresses[first[line]]:
            return f"lists '{typed[line]}' a second time. Remove one row."
        return (
            f"'{typed[line]}' and '{typed[first[line]]}' are one slide: they share a DICOM series or tiles. Keep one "
            "row; any file of a series stands for all of it."
        )

    if (repeated := first != first.index).any():
        raise table.refusal(repeated, repeats, "repeated_slide")
    return found.map(lambda each: each.is_tiles).astype(bool)

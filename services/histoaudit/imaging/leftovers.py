"""Keeps a decoded tile until all of its pixels have been read, so that neighbouring regions decode it once."""

import threading
from collections.abc import Callable

from histoaudit.imaging.arrays import RGB

MAX_BYTES = 32 << 20  # an edge of 45,000 px between what is read and what is not yet
MIN_TILES = 2  # however large they are: many regions share one strip


class Leftovers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[int, tuple[RGB, int]] = {}  # each tile, and how many pixels are unread; the oldest is first

    def take(self, number: int, pixels: int, decode: Callable[[int], RGB]) -> RGB:
        """The whole tile, of which the caller reads this many pixels."""
        known = self._kept.get(number)
        tile = known[0] if known else decode(number)
        with self._lock:
            _, unread = self._kept.pop(number, (tile, tile.shape[0] * tile.shape[1]))
            if unread > pixels:
                self._kept[number] = tile, unread - pixels
                if len(self._kept) > max(MIN_TILES, MAX_BYTES // tile.nbytes):
                    del self._kept[next(iter(self._kept))]
        return tile

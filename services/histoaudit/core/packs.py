"""Image packs in the store.

A table that holds NAME_object, NAME_offset, NAME_length and NAME_crc32 columns locates one image per row.
"""

import functools
import threading
import zlib
from collections import deque
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from histoaudit.core.errors import InputError
from histoaudit.core.pack_files import PACK_SCHEMA, PackRow, write_pack
from histoaudit.core.scratch import temporary_file
from histoaudit.core.store import Store

LOCATOR_FIELDS = ("object", "offset", "length", "crc32")
SPAN_BYTES, MAX_GAP_BYTES, SPANS_KEPT = 1 << 20, 1 << 17, 24


def locator_columns(name: str) -> list[str]:
    return [f"{name}_{field}" for field in LOCATOR_FIELDS]


def put_pack(
    store: Store, rows: Iterable[PackRow], name: str, slide: str | None, schema: pa.Schema = PACK_SCHEMA
) -> tuple[str, pd.DataFrame]:
    """Store a pack of x, y and image rows. Returns its key and a locator for each row."""
    with temporary_file() as file:
        locators = pd.DataFrame(write_pack(file, rows, schema))
        key = store.put_file(file, "parquet", slide)
    return key, locators.assign(object=key)[list(LOCATOR_FIELDS)].add_prefix(f"{name}_")


class PackedImages:
    """The encoded images that a table locates, each checked.

    A request to S3 costs more than decoding a tile, so whoever reads row after row gets a span of neighbours in one.
    """

    def __init__(self, store: Store, table: pd.DataFrame, name: str) -> None:
        if not set(locator_columns(name)) <= set(table.columns):
            raise InputError(f"The tile list has no '{name}' images.", "wrong_kind")
        self._store = store
        self._pack_numbers, packs = pd.factorize(table[f"{name}_object"])
        self._packs: list[str] = packs.tolist()
        self._ranges = table[locator_columns(name)[1:]].to_numpy(np.int64)
        self._span_edges = _span_edges(self._pack_numbers, self._ranges[:, 0], self._ranges[:, 1])
        self._read_span = functools.lru_cache(SPANS_KEPT)(store.get_range)
        self._span_locks = [threading.Lock() for _ in range(SPANS_KEPT)]  # or each thread would fetch its own copy
        self._recent_rows: deque[int] = deque(maxlen=2 * SPANS_KEPT)

    def __len__(self) -> int:
        return len(self._ranges)

    def __getitem__(self, row: int) -> bytes:
        key = self._packs[self._pack_numbers[row]]
        offset, length, checksum = self._ranges[row].tolist()
        self._recent_rows.append(row)
        if row > 0 and row - 1 in self._recent_rows:
            span = int(self._span_edges.searchsorted(row, "right"))
            first, after = self._span_edges[span - 1 : span + 1]
            start, end = int(self._ranges[first, 0]), int(self._ranges[after - 1, :2].sum())
            with self._span_locks[span % SPANS_KEPT]:
                data = self._read_span(key, start, end - start)[offset - start : offset - start + length]
        else:
            data = self._store.get_range(key, offset, length)
        if zlib.crc32(data) != checksum:
            raise self._store.damaged(key)
        return data


def _span_edges(packs: NDArray[np.intp], offsets: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.intp]:
    """The first row of each run of rows that lie close together in one pack, and last the number of rows."""
    gaps = np.diff(offsets) - lengths[:-1]
    breaks = (np.diff(packs) != 0) | (np.diff(offsets // SPAN_BYTES) != 0) | (gaps < 0) | (gaps > MAX_GAP_BYTES)
    return np.flatnonzero(np.concatenate([[True], breaks, [True]]))

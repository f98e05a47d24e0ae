"""Image packs in the store.

A table that holds NAME_object, NAME_offset, NAME_length and NAME_crc32 columns locates one image per row.
"""

import zlib
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from histoaudit.core.errors import InputError
from histoaudit.core.pack_files import PACK_SCHEMA, PackRow, write_pack
from histoaudit.core.scratch import temporary_file
from histoaudit.core.store import Store

LOCATOR_FIELDS = ("object", "offset", "length", "crc32")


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
    """The encoded images that a table locates, read one at a time and checked."""

    def __init__(self, store: Store, table: pd.DataFrame, name: str) -> None:
        if not set(locator_columns(name)) <= set(table.columns):
            raise InputError(f"The tile list has no '{name}' images.", "wrong_kind")
        self._store = store
        self._pack_numbers, packs = pd.factorize(table[f"{name}_object"])
        self._packs: list[str] = packs.tolist()
        self._ranges = table[locator_columns(name)[1:]].to_numpy(np.int64)

    def __len__(self) -> int:
        return len(self._ranges)

    def __getitem__(self, row: int) -> bytes:
        key = self._packs[self._pack_numbers[row]]
        offset, length, checksum = self._ranges[row].tolist()
        data = self._store.get_range(key, offset, length)
        if zlib.crc32(data) != checksum:
            raise self._store.damaged(key)
        return data

"""Image packs: many encoded images in one Parquet file, any of which is a single ranged read away.

The image column is stored plain and uncompressed, so each image is a run of bytes in the file. A table that
holds NAME_object, NAME_offset, NAME_length and NAME_crc32 columns locates one image per row.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from histoaudit.core.errors import InputError
from histoaudit.core.scratch import temporary_file
from histoaudit.core.store import Store
from histoaudit.core.tables import describe

ROW_GROUP_BYTES = 8 << 20
ROW_GROUP_ROWS = 4096
LENGTH_PREFIX_BYTES = 4
LOCATOR_FIELDS = ("object", "offset", "length", "crc32")
PACK_SCHEMA = pa.schema([("x", pa.int64()), ("y", pa.int64()), pa.field("image", pa.binary(), nullable=False)])

PackRow = Mapping[str, Any]


def locator_columns(name: str) -> list[str]:
    return [f"{name}_{field}" for field in LOCATOR_FIELDS]


def write_pack(file: BinaryIO, rows: Iterable[PackRow], schema: pa.Schema, **facts: Any) -> pd.DataFrame:
    """Stream rows into a pack, and return each image's offset, length and checksum."""
    lengths: list[int] = []
    checksums: list[int] = []
    footers: list[pq.FileMetaData] = []
    schema = schema.with_metadata(describe("image_pack", **facts))
    with pq.ParquetWriter(
        file,
        schema,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        data_page_size=1 << 30,  # one page per row group, so no page header lies between two images
        metadata_collector=footers,
    ) as writer:
        for group in _row_groups(rows):
            writer.write_table(pa.Table.from_pylist(group, schema))
            lengths += [len(row["image"]) for row in group]
            checksums += [zlib.crc32(row["image"]) for row in group]
    offsets = _offsets(footers[0], schema.get_field_index("image"), lengths)
    return pd.DataFrame({"offset": offsets, "length": lengths, "crc32": checksums}, dtype=np.int64)


def put_pack(
    store: Store, rows: Iterable[PackRow], name: str, slide: str | None, schema: pa.Schema = PACK_SCHEMA
) -> tuple[str, pd.DataFrame]:
    """Store a pack of x, y and image rows. Returns its key and a locator for each row."""
    with temporary_file() as file:
        locators = write_pack(file, rows, schema)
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


def _row_groups(rows: Iterable[PackRow]) -> Iterator[list[PackRow]]:
    group: list[PackRow] = []
    size_bytes = 0
    for row in rows:
        group.append(row)
        size_bytes += len(row["image"])
        if size_bytes >= ROW_GROUP_BYTES or len(group) == ROW_GROUP_ROWS:
            yield group
            group, size_bytes = [], 0
    if group:
        yield group


def _offsets(footer: pq.FileMetaData, column: int, lengths: Sequence[int]) -> list[int]:
    """A plain page ends with its values, each a 4-byte length and then the bytes."""
    offsets = []
    remaining = iter(lengths)
    for group in map(footer.row_group, range(footer.num_row_groups)):
        group_lengths = list(itertools.islice(remaining, group.num_rows))
        chunk = group.column(column)
        position = chunk.data_page_offset + chunk.total_compressed_size
        position -= sum(group_lengths) + LENGTH_PREFIX_BYTES * len(group_lengths)
        for length in group_lengths:
            offsets.append(position + LENGTH_PREFIX_BYTES)
            position += LENGTH_PREFIX_BYTES + length
    return offsets

"""Writes image packs: many encoded images in one Parquet file, any of which is a single ranged read away.

The image column is stored plain and uncompressed, so each image is a run of bytes in the file.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from histoaudit.core.tables import describe

ROW_GROUP_BYTES = 8 << 20
ROW_GROUP_ROWS = 4096
LENGTH_PREFIX_BYTES = 4
PACK_SCHEMA = pa.schema([("x", pa.int64()), ("y", pa.int64()), pa.field("image", pa.binary(), nullable=False)])

PackRow = Mapping[str, Any]


def write_pack(
    file: BinaryIO, rows: Iterable[PackRow], schema: pa.Schema, **facts: Any
) -> dict[str, NDArray[np.int64]]:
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
            writer.write_table(pa.Table.from_arrays([_column(group, field) for field in schema], schema=schema))
            lengths += [len(row["image"]) for row in group]
            checksums += [zlib.crc32(row["image"]) for row in group]
    offsets = _offsets(footers[0], schema.get_field_index("image"), lengths)
    columns = {"offset": offsets, "length": lengths, "crc32": checksums}
    return {name: np.array(values, np.int64) for name, values in columns.items()}


def _column(rows: Sequence[PackRow], field: pa.Field) -> pa.Array:
    """Of integers, text or bytes. `pa.array` would import pandas, which takes as long as cutting sixty tiles."""
    values = [row[field.name] for row in rows]
    if field.type == pa.int64():
        buffers: list[Any] = [np.array(values, np.int64)]
    else:
        parts = [each.encode() for each in values] if field.type == pa.string() else values
        buffers = [np.cumsum([0, *map(len, parts)], dtype=np.int32), b"".join(parts)]
    return pa.Array.from_buffers(field.type, len(rows), [None, *map(pa.py_buffer, buffers)])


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

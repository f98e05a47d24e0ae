"""Uploaded files. Each is kept in parts under its own checksum, as a slide's tiles are, and has no name."""

import math
import zlib
from collections.abc import Iterator

from histoaudit.core.errors import RefusedError, StoreError
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store

PART_BYTES = 8 << 20
BLOCK_BYTES = 256 << 10  # the least that can be read and checked


class UploadedFile(Schema):
    """Written last, once the parts have matched the checksum."""

    size_bytes: int
    parts: list[str]
    crc32s: list[list[int]]  # of each block of each part


def upload_key(store: Store, sha256: str) -> str:
    return store.key("uploads", sha256, "json", sha256)


def find_upload(store: Store, sha256: str) -> UploadedFile | None:
    return store.find_intact(upload_key(store, sha256), UploadedFile)


def block_checksums(data: bytes) -> list[int]:
    view = memoryview(data)
    return [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)]


def read_part(store: Store, key: str, offset: int = 0, length: int | None = None) -> bytes:
    """Unchecked. A part that is gone is empty, and so fails its checksum like a damaged one."""
    try:
        return store.get_range(key, offset, length)
    except StoreError as error:
        if error.reason != "missing_object":
            raise
        return b""


def read_upload(store: Store, sha256: str, offset: int = 0, length: int = 0) -> Iterator[bytes]:
    """A length of 0 reads to the end."""
    if (file := find_upload(store, sha256)) is None:
        raise _lost(sha256)
    end = min(offset + length, file.size_bytes) if length else file.size_bytes
    while offset < end:
        number, start = divmod(offset, PART_BYTES)
        wanted = min(PART_BYTES - start, end - offset)
        first, skipped = divmod(start, BLOCK_BYTES)
        blocks = math.ceil((skipped + wanted) / BLOCK_BYTES)
        data = read_part(store, file.parts[number], first * BLOCK_BYTES, blocks * BLOCK_BYTES)
        if block_checksums(data) != file.crc32s[number][first : first + blocks]:
            store.delete(upload_key(store, sha256))  # or its sender would be told that it is already here
            raise _lost(sha256)
        yield data[skipped : skipped + wanted]
        offset += wanted


def _lost(sha256: str) -> RefusedError:
    return RefusedError(
        f"The stored copy of the file with the SHA-256 {sha256} is damaged or gone. Upload it again, and repeat the "
        "request with a new id.",
        "damaged_upload",
    )

"""Uploaded files. Each is kept in parts under its own checksum, as a slide's tiles are, and has no name."""

from collections.abc import Iterator

from histoaudit.core.schema import Schema
from histoaudit.core.store import Store

PART_BYTES = 8 << 20


class UploadedFile(Schema):
    """Written last, once the parts have matched the checksum."""

    size_bytes: int
    parts: list[str]


def upload_key(store: Store, sha256: str) -> str:
    return store.key("uploads", sha256, "json", sha256)


def find_upload(store: Store, sha256: str) -> UploadedFile | None:
    return store.find_json(upload_key(store, sha256), UploadedFile)


def read_upload(store: Store, sha256: str, offset: int = 0, length: int = 0) -> Iterator[bytes]:
    """A length of 0 reads to the end. Whole parts are checked as they are read."""
    file = store.get_json(upload_key(store, sha256), UploadedFile)
    end = min(offset + length, file.size_bytes) if length else file.size_bytes
    while offset < end:
        number, start = divmod(offset, PART_BYTES)
        wanted = min(PART_BYTES - start, end - offset)
        is_whole = wanted == min(PART_BYTES, file.size_bytes - number * PART_BYTES)
        yield store.get(file.parts[number]) if is_whole else store.get_range(file.parts[number], start, wanted)
        offset += wanted

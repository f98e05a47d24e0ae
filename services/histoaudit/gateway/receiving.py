"""Takes a file in, part by part, so that memory stays flat and any replica can go on where another stopped."""

import hashlib
import re
from collections.abc import Iterable

from histoaudit.core.calls import current_call
from histoaudit.core.errors import InputError, RefusedError
from histoaudit.core.schema import Schema
from histoaudit.core.scratch import temporary_file
from histoaudit.core.slide_files import MAX_SLIDE_BYTES
from histoaudit.core.store import DIGEST, Store
from histoaudit.core.uploads import PART_BYTES, UploadedFile, block_checksums, find_upload, read_part, upload_key
from histoaudit.v1 import gateway_pb2 as pb

# OpenSlide opens whatever files a Hamamatsu or MIRAX index names.
SLIDE_INDEX = re.compile(rb"Virtual Microscope Specimen\]|\[DATAFILE\]")
PARENT_FOLDER = re.compile(rb"\.\.[/\\]")
MAX_SLIDE_INDEX_BYTES = 1 << 20


class Part(Schema):
    """A full part that is not the last, and so a place to resume."""

    key: str


def require_sha256(sha256: str) -> str:
    if not DIGEST.fullmatch(sha256):
        raise InputError("A checksum is the file's SHA-256, as 64 lower-case hex digits.", "invalid_value", "sha256")
    return sha256


def upload_status(store: Store, sha256: str) -> pb.Upload:
    if file := find_upload(store, sha256):
        return pb.Upload(sha256=sha256, stored_bytes=file.size_bytes, complete=True)
    stored, count = set(store.keys(f"slides/{sha256}/parts")), 0
    while _part_key(store, sha256, count) in stored:
        count += 1
    return pb.Upload(sha256=sha256, stored_bytes=count * PART_BYTES)


def receive(store: Store, first: pb.UploadFileRequest, chunks: Iterable[bytes]) -> pb.Upload:
    sha256, size_bytes, position = first.sha256, first.size_bytes, first.offset_bytes
    if (status := upload_status(store, sha256)).complete:
        return status
    _require_resumable(first, status)
    parts = [store.get_json(_part_key(store, sha256, i), Part).key for i in range(position // PART_BYTES)]
    with temporary_file() as part:
        for chunk in chunks:
            if position + len(chunk) > size_bytes:
                raise InputError("More data came than size_bytes says. Correct it.", "invalid_value", "size_bytes")
            rest = memoryview(chunk)
            while rest:
                taken = part.write(rest[: PART_BYTES - part.tell()])
                rest, position = rest[taken:], position + taken
                if part.tell() == PART_BYTES or position == size_bytes:
                    parts.append(store.put_file(part, "part", sha256))
                    part.truncate(part.seek(0))
                    if position < size_bytes:
                        store.put_json(Part(key=parts[-1]), _part_key(store, sha256, len(parts) - 1))
    if position == size_bytes:
        _finish(store, sha256, size_bytes, parts)
    return upload_status(store, sha256)


def _require_resumable(first: pb.UploadFileRequest, status: pb.Upload) -> None:
    if first.size_bytes > MAX_SLIDE_BYTES:
        raise InputError(f"The limit for a file is {MAX_SLIDE_BYTES >> 30} GiB.", "too_large", "size_bytes")
    offset = first.offset_bytes
    if offset > status.stored_bytes or offset % PART_BYTES or (offset and offset >= first.size_bytes):
        raise RefusedError(
            f"The upload cannot go on from byte {offset}. Send it from byte {status.stored_bytes}, or from 0.",
            "wrong_offset",
            "offset_bytes",
        )


def _finish(store: Store, sha256: str, size_bytes: int, parts: list[str]) -> None:
    """What was stored is read back, whichever streams it came in."""
    digest, data, crc32s = hashlib.sha256(), b"", []
    for key in parts:
        current_call().raise_if_ended()
        digest.update(data := read_part(store, key))
        crc32s.append(block_checksums(data))
    if digest.hexdigest() != sha256:
        refusal = InputError(
            "The data do not match the checksum, and were dropped. Send the file again from its start.",
            "checksum_mismatch",
            "sha256",
        )
    elif size_bytes <= MAX_SLIDE_INDEX_BYTES and SLIDE_INDEX.search(data) and PARENT_FOLDER.search(data):
        refusal = InputError("This index of a slide names files outside its folder.", "path_not_allowed", "data")
    else:
        store.put_json(UploadedFile(size_bytes=size_bytes, parts=parts, crc32s=crc32s), upload_key(store, sha256))
        store.delete_folder(f"slides/{sha256}/parts")
        return
    store.delete_folder(f"slides/{sha256}/parts")
    whole = find_upload(store, sha256)  # by another caller, meanwhile
    for key in set(parts) - set(whole.parts if whole else ()):
        store.delete(key)
    raise refusal


def _part_key(store: Store, sha256: str, number: int) -> str:
    return store.key("parts", f"{number:064x}", "json", sha256)

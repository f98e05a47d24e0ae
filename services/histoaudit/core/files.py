"""Local files that appear whole or not at all."""

import gzip
import hashlib
import io
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from histoaudit.core.errors import InputError, StoreError

MAX_WEIGHTS_BYTES = 2 << 30
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700


@contextmanager
def atomic_write(path: Path, mode: int = 0o666, keep_existing: bool = False) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_existing:
                with suppress(FileExistsError):
                    path.hardlink_to(partial)
            else:
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(
            f"{path}: cannot be written ({error.strerror or error}). Free some space or choose another folder.",
            "write_failed",
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def make_output_folder(folder: Path, mode: int = 0o777) -> None:
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be used as the output folder ({error.strerror}). Choose another.", "bad_output"
        ) from None


def require_file(path: Path, limit_bytes: int | None = None) -> None:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.", "missing_file")
    if limit_bytes is not None and path.stat().st_size > limit_bytes:
        raise _too_large(path, limit_bytes)


def file_sha256(path: Path, limit_bytes: int | None = None) -> str:
    require_file(path, limit_bytes)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def open_text(path: Path, limit_bytes: int) -> Iterator[TextIO]:
    """A file named *.gz is unpacked as it is read, and the limit then holds for what comes out."""
    require_file(path, limit_bytes)
    try:
        binary = _LimitedGzip(path, limit_bytes) if path.suffix.lower() == ".gz" else path.open("rb")
        with io.TextIOWrapper(binary, encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').", "not_utf8") from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(
            f"{path}: is not a whole gzip file. Download it again or, if it is plain text, remove '.gz' from its name.",
            "unreadable_file",
        ) from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).", "unreadable_file") from None


class _LimitedGzip(gzip.GzipFile):
    def __init__(self, path: Path, limit_bytes: int) -> None:
        super().__init__(path)
        self._path, self._limit_bytes, self._read_bytes = path, limit_bytes, 0

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        self._read_bytes += len(data)
        if self._read_bytes > self._limit_bytes:
            raise _too_large(self._path, self._limit_bytes)
        return data


def _too_large(path: Path, limit_bytes: int) -> InputError:
    return InputError(
        f"{path}: larger than the limit of {limit_bytes / 2**20:g} MiB. Check that it is the right file.", "too_large"
    )

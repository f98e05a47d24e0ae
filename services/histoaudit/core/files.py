"""Local files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from histoaudit.core.errors import InputError, StoreError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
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


def make_output_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be used as the output folder ({error.strerror}). Choose another.", "bad_output"
        ) from None


def require_file(path: Path, limit_bytes: int | None = None) -> None:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.", "missing_file")
    if limit_bytes is not None and path.stat().st_size > limit_bytes:
        raise InputError(
            f"{path}: larger than the limit of {limit_bytes / 2**20:g} MiB. Check that it is the right file.",
            "too_large",
        )


@contextmanager
def open_text(path: Path, limit_bytes: int) -> Iterator[TextIO]:
    require_file(path, limit_bytes)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').", "not_utf8") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).", "unreadable_file") from None

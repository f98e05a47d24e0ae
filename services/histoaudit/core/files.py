"""Local files that appear whole or not at all."""

import errno
import gzip
import hashlib
import io
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from histoaudit.core.errors import InputError, StoreError

MAX_WEIGHTS_BYTES = 2 << 30
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP)  # as on the exFAT of most external drives
GOES_ON = "Nothing that was finished is lost: the same command then goes on."


@contextmanager
def atomic_write(
    path: Path, mode: int = 0o666, keep_existing: bool = False, explain: Callable[[OSError], StoreError] | None = None
) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_existing:
                _name_unless_taken(partial, path)
            else:
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise (explain(error) if explain else write_failed(path, error)) from error


def _name_unless_taken(partial: Path, path: Path) -> None:
    try:
        path.hardlink_to(partial)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in NO_HARD_LINKS:
            raise
        if not path.exists():  # two writers could now both win, but each leaves a whole file
            partial.replace(path)


def write_failed(place: object, error: OSError, remedy: str = "Free some space on its disk") -> StoreError:
    cause = f"{place}: cannot be written ({error.strerror or error})."
    if error.errno in NO_ROOM:
        return StoreError(f"{cause} {remedy}. {GOES_ON}", "no_room")
    return StoreError(f"{cause} Check the folder's permissions, or choose another.", "write_failed")


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def write_together(files: Mapping[Path, Callable[[], bytes]]) -> None:
    """None replaces an earlier one until all have found room, so that a full disk leaves no mix of two results."""
    with ExitStack() as stack:
        for path, content in files.items():
            file = stack.enter_context(atomic_write(path))
            file.write(content())
            file.flush()


def make_output_folder(folder: Path, mode: int = 0o777) -> None:
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise write_failed(folder, error) from None
        raise InputError(
            f"{folder}: cannot be used as the output folder ({error.strerror}). Choose another.", "bad_output"
        ) from None


def is_present(path: Path) -> bool:
    """Unlike `Path.exists`, it does not take what lies in an unreadable folder for absent."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.", "unreadable_file"
        ) from None
    return True


def require_file(path: Path, limit_bytes: int | None = None) -> None:
    if not (is_present(path) and path.is_file()):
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
    except gzip.BadGzipFile, zlib.error, EOFError:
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

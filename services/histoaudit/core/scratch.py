"""Temporary files and folders: a clear error when their disk is full, and a way to find those of a killed process."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from histoaudit.core.errors import StoreError
from histoaudit.core.files import NO_ROOM, write_failed

PREFIX, LOCK_FILE = "histoaudit-", ".in-use"
NEARLY_FULL_BYTES = 16 << 20


def no_temporary_room(error: OSError) -> StoreError:
    remedy = "Free some space on its disk, or set TMPDIR to a larger one"
    return write_failed(f"The temporary folder {tempfile.gettempdir()}", error, remedy)


def require_temporary_room() -> None:
    """For what writes there and would not say why it failed."""
    if shutil.disk_usage(tempfile.gettempdir()).free < NEARLY_FULL_BYTES:
        raise no_temporary_room(OSError(errno.ENOSPC, f"under {NEARLY_FULL_BYTES >> 20} MiB are free"))


@contextmanager
def in_temporary_folder() -> Iterator[None]:
    """Lays a lack of room at that folder."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise no_temporary_room(error) from None
        raise


@contextmanager
def temporary_file() -> Iterator[BinaryIO]:
    """It has no name, so even a killed process leaves nothing."""
    with in_temporary_folder(), tempfile.TemporaryFile() as file:
        yield file


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[Path]:
    """Locked for as long as this process uses it."""
    with in_temporary_folder():
        outer = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    try:
        with ExitStack() as stack:
            with in_temporary_folder():
                fcntl.flock(stack.enter_context((outer / "new").open("wb")), fcntl.LOCK_EX)
                (outer / "new").rename(outer / LOCK_FILE)  # so that it is never seen unlocked
                (outer / "files").mkdir()
            yield outer / "files"
    finally:
        shutil.rmtree(outer, ignore_errors=True)


def remove_abandoned_folders() -> None:
    for path in abandoned_folders():
        shutil.rmtree(path, ignore_errors=True)


def abandoned_folders() -> Iterator[Path]:
    """This user's, whose process is gone."""
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{LOCK_FILE}"):
        with suppress(OSError), path.open("rb") as lock:
            if path.parent.lstat().st_uid == os.getuid() and not path.parent.is_symlink():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield path.parent

"""Where the store's bytes live: a folder here, or S3 in `s3.py`."""

import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from histoaudit.core.errors import InputError, StoreError
from histoaudit.core.files import PRIVATE_FILE, PRIVATE_FOLDER, atomic_write, write_failed
from histoaudit.core.patience import PatientBlobs
from histoaudit.core.settings import Settings

FREE_SPACE = "Free some space on its disk; 'histoaudit gc' removes what no run needs"


class Blob(NamedTuple):
    key: str
    size_bytes: int
    written_at: float  # seconds since 1970, by the store's clock


class Blobs(Protocol):
    def put(self, key: str, data: BinaryIO, size_bytes: int) -> None:
        """Write so that a reader sees all of the object or nothing."""

    def create(self, key: str, data: bytes) -> None:
        """Write only if there is no such key. Of several writers at once, one wins."""

    def check(self) -> None:
        """Raises if the store cannot be reached."""

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        """The object or what it has of a range; None if there is no such key."""

    def exists(self, key: str) -> bool: ...

    def written_at(self, key: str) -> float | None:
        """None if there is no such key."""

    def touch(self, key: str) -> None:
        """Makes a small object count as written now."""

    def listing(self, folder: str) -> Iterator[Blob]:
        """All under `folder`, half-written files too, in any order and without holding them in memory."""

    def tidy(self, folder: str) -> None:
        """Removes the empty folders under `folder`, where there are such things."""

    def keys(self, folder: str) -> list[str]:
        """All that lie under `folder`, at any depth, sorted."""

    def delete(self, key: str) -> None:
        """Does nothing if there is no such key."""

    def delete_folder(self, folder: str) -> int:
        """Returns how many objects lay under it."""


class FolderBlobs:
    """Only its owner may read it: a tenant's folder and every file are private."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def put(self, key: str, data: BinaryIO, size_bytes: int) -> None:
        with self._writing(key) as file:
            shutil.copyfileobj(data, file)

    def create(self, key: str, data: bytes) -> None:
        with self._writing(key, keep_existing=True) as file:
            file.write(data)

    def check(self) -> None:
        try:
            self.root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(prefix=".", dir=self.root, buffering=0) as probe:
                probe.write(b"room")
        except OSError as error:
            raise write_failed(self.root, error, FREE_SPACE) from None

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        with self._unless_absent(key), (self.root / key).open("rb") as file:
            file.seek(offset)
            return file.read(length)
        return None

    def exists(self, key: str) -> bool:
        return self.written_at(key) is not None

    def written_at(self, key: str) -> float | None:
        with self._unless_absent(key):
            return (self.root / key).stat().st_mtime
        return None

    def touch(self, key: str) -> None:
        with suppress(OSError):  # a store that is only read needs no protection from gc
            os.utime(self.root / key)

    def listing(self, folder: str) -> Iterator[Blob]:
        with self._unless_absent(folder), os.scandir(self.root / folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self.listing(f"{folder}/{entry.name}")
                    continue
                with suppress(FileNotFoundError):  # it has just been renamed
                    yield Blob(f"{folder}/{entry.name}", entry.stat().st_size, entry.stat().st_mtime)

    def tidy(self, folder: str) -> None:
        for path, _, files in os.walk(self.root / folder, topdown=False):
            if not files:
                with suppress(OSError):  # it holds a folder
                    Path(path).rmdir()

    def keys(self, folder: str) -> list[str]:
        return sorted(blob.key for blob in self.listing(folder) if not blob.key.rpartition("/")[2].startswith("."))

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> int:
        count = len(self.keys(folder))
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / folder)  # with what a killed writer left half written
        return count

    @contextmanager
    def _unless_absent(self, key: str) -> Iterator[None]:
        """pathlib's `is_file` and `rglob` take what cannot be read for absent, and gc would remove what it needs."""
        try:
            yield
        except FileNotFoundError, NotADirectoryError:
            pass
        except OSError as error:
            raise StoreError(f"{self.root / key}: cannot be read ({error.strerror}).", "read_failed") from None

    def _writing(self, key: str, keep_existing: bool = False) -> AbstractContextManager[BinaryIO]:
        with suppress(OSError):  # the write that follows says what is wrong
            for folder in (self.root, self.root / key.partition("/")[0]):
                folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        explain = functools.partial(write_failed, f"The store {self.root}", remedy=FREE_SPACE)
        return atomic_write(self.root / key, PRIVATE_FILE, keep_existing, explain)


def open_blobs(settings: Settings) -> Blobs:
    if settings.store is None:
        raise InputError("No store is set. Set HISTOAUDIT_STORE to a folder or s3://BUCKET.", "no_store")
    if settings.store.startswith("s3://"):
        from histoaudit.core.s3 import S3Blobs  # minio is an extra

        return PatientBlobs(S3Blobs(settings.store, settings))
    if "://" in settings.store:
        raise InputError(f"HISTOAUDIT_STORE={settings.store}: use a folder or s3://BUCKET.", "bad_store")
    return FolderBlobs(Path(settings.store).expanduser())

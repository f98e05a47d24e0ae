"""Where the store's bytes live: a folder here, or S3 in `s3.py`."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from histoaudit.core.errors import InputError, StoreError
from histoaudit.core.files import PRIVATE_FILE, PRIVATE_FOLDER, atomic_write
from histoaudit.core.patience import PatientBlobs
from histoaudit.core.settings import Settings


class Blobs(Protocol):
    def put(self, key: str, data: BinaryIO, size_bytes: int) -> None:
        """Write so that a reader sees all of the object or nothing."""

    def create(self, key: str, data: bytes) -> None:
        """Write only if there is no such key. Of several writers at once, one wins."""

    def check(self) -> None:
        """Raises if the store cannot be reached."""

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        """The object or a range of it; None if there is no such key."""

    def exists(self, key: str) -> bool: ...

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
        with atomic_write(self._in_private_folder(key), PRIVATE_FILE) as file:
            shutil.copyfileobj(data, file)

    def create(self, key: str, data: bytes) -> None:
        with atomic_write(self._in_private_folder(key), PRIVATE_FILE, keep_existing=True) as file:
            file.write(data)

    def check(self) -> None:
        try:
            self.root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(prefix=".", dir=self.root, buffering=0) as probe:
                probe.write(b"room")
        except OSError as error:
            raise StoreError(f"{self.root}: cannot be written ({error.strerror}).", "write_failed") from None

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        try:
            with (self.root / key).open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except FileNotFoundError:
            return None

    def exists(self, key: str) -> bool:
        return (self.root / key).is_file()

    def keys(self, folder: str) -> list[str]:
        files = (path for path in (self.root / folder).rglob("[!.]*") if path.is_file())
        return sorted(path.relative_to(self.root).as_posix() for path in files)

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> int:
        count = len(self.keys(folder))
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / folder)  # with what a killed writer left half written
        return count

    def _in_private_folder(self, key: str) -> Path:
        with suppress(OSError):  # the write that follows says what is wrong
            for folder in (self.root, self.root / key.partition("/")[0]):
                folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        return self.root / key


def open_blobs(settings: Settings) -> Blobs:
    if settings.store is None:
        raise InputError("No store is set. Set HISTOAUDIT_STORE to a folder or s3://BUCKET.", "no_store")
    if settings.store.startswith("s3://"):
        from histoaudit.core.s3 import S3Blobs  # minio is an extra

        return PatientBlobs(S3Blobs(settings.store, settings))
    if "://" in settings.store:
        raise InputError(f"HISTOAUDIT_STORE={settings.store}: use a folder or s3://BUCKET.", "bad_store")
    return FolderBlobs(Path(settings.store).expanduser())

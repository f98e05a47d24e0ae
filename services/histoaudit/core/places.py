"""Where users keep slides: this machine's folders, S3, or the gateway's uploads."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from histoaudit.core.settings import Settings, load_settings

S3_SCHEME, UPLOAD_SCHEME = "s3://", "upload://"

Address = str | os.PathLike[str]  # Path would make s3:/ of s3://, so a remote one is always a str


@dataclass(frozen=True)
class Entry:
    address: str
    is_folder: bool = False
    size_bytes: int = 0
    version: str = ""  # changes with the content
    is_link: bool = False

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()


class Place(Protocol):
    """Each call raises OSError for what is absent or cannot be read."""

    def entry(self, address: str) -> Entry: ...

    def listing(self, folder: str, most: int) -> list[Entry]:
        """What lies directly in the folder, in any order, and no more than `most`."""

    def open(self, file: Entry) -> BinaryIO:
        """For reading small parts."""


class LocalPlace:
    def entry(self, address: str) -> Entry:
        path = Path(address)
        status = path.stat()
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):  # a pipe would never answer
            raise OSError(0, "not a file")
        # The change time moves with every write, and unlike the modification time it cannot be set back.
        version = f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
        return Entry(address, stat.S_ISDIR(status.st_mode), status.st_size, version, path.is_symlink())

    def listing(self, folder: str, most: int) -> list[Entry]:
        with os.scandir(folder) as found:
            names = [each.name for each, _ in zip(found, range(most), strict=False)]
        return [self._listed(f"{folder}/{name}") for name in names]

    def open(self, file: Entry) -> BinaryIO:
        if not file.version:
            raise OSError(0, "a broken link, or not a file")
        return Path(file.address).open("rb")

    def _listed(self, address: str) -> Entry:
        """A broken link is an error only if it is read."""
        try:
            return self.entry(address)
        except OSError:
            return Entry(address)


def is_remote(address: Address) -> bool:
    return os.fspath(address).startswith((S3_SCHEME, UPLOAD_SCHEME))


def place_of(address: Address, settings: Settings | None = None) -> Place:
    if not is_remote(address):
        return LocalPlace()
    if os.fspath(address).startswith(UPLOAD_SCHEME):
        from histoaudit.core.upload_place import UploadPlace

        return UploadPlace(os.fspath(address), settings or load_settings())
    from histoaudit.core.s3_place import S3Place  # minio is an extra

    return S3Place(os.fspath(address), settings or load_settings())


def stem_of(address: Address) -> str:
    """The name without its ending, also of '.'."""
    return Path(os.path.abspath(address)).stem  # noqa: PTH100

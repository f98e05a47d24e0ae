"""A slide's files on this machine, since OpenSlide reads nothing else."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from histoaudit.core.calls import current_call
from histoaudit.core.errors import StoreError
from histoaudit.core.places import Entry, is_remote
from histoaudit.core.remote_place import RemotePlace
from histoaudit.core.scratch import in_temporary_folder, temporary_folder
from histoaudit.core.slide_files import SlideFiles, reading

DISK_LEFT_FREE_BYTES = 256 << 20


class DiskBudget:
    """Downloads wait their turn until they fit. One that is over the whole budget goes alone."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = self._free_bytes = size_bytes
        self._turn, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def share(self, size_bytes: int) -> Iterator[None]:
        size_bytes = min(size_bytes, self._size_bytes)
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free_bytes >= size_bytes)
            self._free_bytes -= size_bytes
        try:
            yield
        finally:
            with self._freed:
                self._free_bytes += size_bytes
                self._freed.notify()


class LocalCopy:
    """Local files are read in place. Remote ones are downloaded when first needed, and removed by `close`."""

    def __init__(self, files: SlideFiles, budget: DiskBudget | None = None) -> None:
        self.files, self._budget, self._stack = files, budget, ExitStack()
        self.is_remote = is_remote(files.parts[0].address)
        self._paths: list[Path] = []

    def paths(self) -> list[Path]:
        """One for each part."""
        self._paths = self._paths or (self._downloaded() if self.is_remote else self._in_place())
        return self._paths

    def header_paths(self, touch_header: Callable[[BinaryIO], None]) -> list[Path]:
        """Remote files with only the bytes that `touch_header` reads. The rest are holes: never read their pixels."""
        paths, files = self._temporary_paths(), self.files
        with reading(), in_temporary_folder():
            for part, path in zip(files.parts[: 1 if files.kind == "tiles" else None], paths, strict=False):
                with path.open("wb") as mirror, cast(RemotePlace, files.place).open(part, mirror) as remote:
                    mirror.truncate(part.size_bytes)
                    touch_header(remote)
        return paths

    def close(self) -> None:
        self._stack.close()

    def _in_place(self) -> list[Path]:
        paths = [Path(part.address) for part in self.files.parts]
        if self.files.kind != "dicom":
            return paths
        # OpenSlide reads every file beside a DICOM file. Beside these links it finds only those that were hashed.
        links = self._temporary_paths()
        for link, path in zip(links, paths, strict=True):
            link.symlink_to(path)
        return links

    def _downloaded(self) -> list[Path]:
        size_bytes = self.files.size_bytes
        if self._budget:
            self._stack.enter_context(self._budget.share(size_bytes))
        no_room = StoreError(
            f"{tempfile.gettempdir()}: has no room for a slide of {size_bytes / 2**30:.1f} GiB. Free some space, set "
            "TMPDIR to a larger disk, or lower HISTOAUDIT_DOWNLOAD_GIB.",
            "no_room",
        )
        if shutil.disk_usage(tempfile.gettempdir()).free < size_bytes + DISK_LEFT_FREE_BYTES:
            raise no_room
        with suppress(OSError):
            paths = self._temporary_paths()
            for part, path in zip(self.files.parts, paths, strict=True):
                with path.open("wb") as file:
                    file.writelines(self._chunks(part))
            return paths
        raise no_room

    def _chunks(self, part: Entry) -> Iterator[bytes]:
        with reading():
            for chunk in cast(RemotePlace, self.files.place).chunks(part):
                current_call().raise_if_ended()
                yield chunk

    def _temporary_paths(self) -> list[Path]:
        folder = self._stack.enter_context(temporary_folder())
        beside = self.files.parts[0].address.rpartition("/")[0] + "/"
        paths = [folder / part.address.removeprefix(beside) for part in self.files.parts]
        for parent in {path.parent for path in paths}:
            parent.mkdir(exist_ok=True)
        return paths

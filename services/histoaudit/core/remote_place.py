"""A place whose files are read by ranges of bytes."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from histoaudit.core.places import Entry

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

READ_AHEAD_BYTES = 64 << 10


class RemotePlace(ABC):
    @abstractmethod
    def chunks(self, file: Entry, offset: int = 0, length: int = 0) -> Iterator[bytes]:
        """A length of 0 reads to the end."""

    def open(self, file: Entry, mirror: BinaryIO | None = None) -> BinaryIO:
        """What is read is also written to the same offsets of `mirror`."""
        return io.BufferedReader(_RangedFile(self, file, mirror), READ_AHEAD_BYTES)


class _RangedFile(io.RawIOBase):
    def __init__(self, place: RemotePlace, file: Entry, mirror: BinaryIO | None) -> None:
        self._place, self._file, self._mirror, self._position = place, file, mirror, 0
        self.name = file.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size_bytes)[whence]
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer).cast("B")
        if (length := min(len(view), self._file.size_bytes - self._position)) <= 0:
            return 0
        view[:length] = b"".join(self._place.chunks(self._file, self._position, length))
        if self._mirror:
            self._mirror.seek(self._position)
            self._mirror.write(view[:length])
        self._position += length
        return length

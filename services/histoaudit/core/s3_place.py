"""Users' slides on an S3 server."""

import errno
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from minio.datatypes import Object
from minio.error import S3Error

from histoaudit.core.errors import InputError, UnavailableError
from histoaudit.core.patience import Patience, patiently
from histoaudit.core.places import S3_SCHEME, Entry
from histoaudit.core.remote_place import RemotePlace
from histoaudit.core.s3 import s3_client, s3_errors
from histoaudit.core.settings import Settings

BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
CHUNK_BYTES = 1 << 20


class S3Place(RemotePlace):
    """One bucket. Every read names the version that was listed, so that two versions are never mixed."""

    def __init__(self, address: str, settings: Settings) -> None:
        self._bucket = address.removeprefix(S3_SCHEME).partition("/")[0]
        self._root = S3_SCHEME + self._bucket
        if not BUCKET.fullmatch(self._bucket):
            raise InputError(f"{self._root}: is not the name of a bucket. Write s3://BUCKET/KEY.", "bad_address")
        self._client = s3_client(self._root, settings)

    def entry(self, address: str) -> Entry:
        def look() -> Entry:
            with self._errors():
                return self._entry(self._client.stat_object(self._bucket, self._key(address)))

        try:
            return patiently(look)
        except FileNotFoundError:
            if self.listing(address, 1):
                return Entry(address, is_folder=True)
            raise

    def listing(self, folder: str, most: int) -> list[Entry]:
        prefix = "" if folder == self._root else self._key(folder) + "/"

        def look() -> list[Entry]:
            with self._errors():
                found = (each for each in self._client.list_objects(self._bucket, prefix) if each.object_name != prefix)
                return [self._entry(each) for each in itertools.islice(found, most)]

        return patiently(look)

    def chunks(self, file: Entry, offset: int = 0, length: int = 0) -> Iterator[bytes]:
        """Goes on where it was if the server comes back."""
        patience, read_bytes = Patience(), 0
        while not (read_bytes and read_bytes == (length or file.size_bytes - offset)):
            try:
                for chunk in self._stream(file, offset + read_bytes, length and length - read_bytes):
                    read_bytes += len(chunk)
                    yield chunk
                return
            except UnavailableError as error:
                if error.reason == "slide_changed":
                    raise
                patience.pause_or_raise(error)

    def _stream(self, file: Entry, offset: int, length: int) -> Iterator[bytes]:
        with self._errors():
            same_version = {"If-Match": f'"{file.version}"'}
            response = self._client.get_object(self._bucket, self._key(file.address), offset, length, {**same_version})
            try:
                yield from response.stream(CHUNK_BYTES)
            finally:
                response.close()
                response.release_conn()

    def _key(self, address: str) -> str:
        key = address.removeprefix(self._root).removeprefix("/")
        if {"", ".", ".."} & set(key.split("/")):  # servers disagree on what these mean
            raise InputError(
                f"{self._root}: a key is empty, or has '//', '.' or '..' in it. Correct it.", "bad_address"
            )
        return key

    def _entry(self, found: Object) -> Entry:
        address = f"{self._root}/{str(found.object_name).removesuffix('/')}"
        return Entry(address, found.is_dir, found.size or 0, found.etag or "")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        with s3_errors(self._root):
            try:
                yield
            except S3Error as error:
                if error.code == "NoSuchKey":
                    raise FileNotFoundError(errno.ENOENT, "no such object") from None
                if error.code == "PreconditionFailed":
                    raise UnavailableError("A slide changed while it was read. Try again.", "slide_changed") from None
                if error.code == "InvalidObjectState":
                    raise OSError(0, "it is archived, and must be restored") from None
                raise

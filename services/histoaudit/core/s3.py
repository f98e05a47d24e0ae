"""The store on any S3 server, through plain calls."""

import functools
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO
from urllib.parse import SplitResult, urlsplit

from minio import Minio
from minio.datatypes import Object
from minio.error import MinioException, S3Error
from pydantic import SecretStr
from urllib3.exceptions import HTTPError, ProtocolError, SSLError

from histoaudit.core.blobs import Blob
from histoaudit.core.errors import InputError, StoreError, UnavailableError
from histoaudit.core.files import GOES_ON
from histoaudit.core.settings import Settings

PART_BYTES = 16 << 20  # the client's own 5 MiB cost a quarter more time
MAX_PARTS = 10_000
REMEDY_BY_CODE = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "AccessDenied": "Check HISTOAUDIT_S3_ACCESS_KEY and what it may do.",
    "InvalidAccessKeyId": "Check HISTOAUDIT_S3_ACCESS_KEY.",
    "SignatureDoesNotMatch": "Check HISTOAUDIT_S3_SECRET_KEY.",
    "AuthorizationHeaderMalformed": "Check HISTOAUDIT_S3_REGION.",
}
BREAKS_OF_A_DAMAGED_OBJECT = 3  # all at the same byte, which a network does not do
NO_ROOM_CODES = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")


class S3Blobs:
    def __init__(self, url: str, settings: Settings) -> None:
        self._url = url
        self._bucket, _, prefix = url.removeprefix("s3://").strip("/").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._client = s3_client(url, settings)

    def put(self, key: str, data: BinaryIO, size_bytes: int) -> None:
        part_bytes = max(PART_BYTES, size_bytes // MAX_PARTS + 1)
        with s3_errors(self._url):
            self._client.put_object(self._bucket, self._prefix + key, data, size_bytes, part_size=part_bytes)

    def create(self, key: str, data: bytes) -> None:
        with s3_errors(self._url):
            try:
                # put_object would send this header as user metadata, and overwrite.
                self._client._put_object(self._bucket, self._prefix + key, data, {"If-None-Match": "*"})
            except S3Error as error:
                if error.code != "PreconditionFailed":
                    raise

    def check(self) -> None:
        self.get(".ready")  # unlike a HEAD, a GET tells a missing bucket from a missing key

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        """MinIO stops sending at a block that fails its own checksum. Such an object is given as empty: damaged."""
        with s3_errors(self._url, missing_ok=True):
            breaks: set[str] = set()
            for _ in range(BREAKS_OF_A_DAMAGED_OBJECT):
                try:
                    return self._read(key, offset, length)
                except ProtocolError as error:
                    breaks.add(str(error))  # it says after how many bytes
                    if len(breaks) > 1 or "IncompleteRead" not in str(error):
                        raise
            return b""
        return None

    def _read(self, key: str, offset: int, length: int | None) -> bytes:
        try:
            response = self._client.get_object(self._bucket, self._prefix + key, offset, length or 0)
        except S3Error as error:
            if error.code == "InvalidRange":  # the object ends before it
                return b""
            raise
        try:
            return response.read()
        finally:
            response.release_conn()

    def exists(self, key: str) -> bool:
        return self.written_at(key) is not None

    def written_at(self, key: str) -> float | None:
        with s3_errors(self._url, missing_ok=True):
            return _seconds(self._client.stat_object(self._bucket, self._prefix + key))
        return None

    def touch(self, key: str) -> None:
        if data := self.get(key):
            self.put(key, io.BytesIO(data), len(data))

    def listing(self, folder: str) -> Iterator[Blob]:
        with s3_errors(self._url):
            for each in self._client.list_objects(self._bucket, f"{self._prefix}{folder}/", recursive=True):
                yield Blob(str(each.object_name).removeprefix(self._prefix), each.size or 0, _seconds(each))

    def tidy(self, folder: str) -> None:
        """S3 has no folders."""

    def keys(self, folder: str) -> list[str]:
        with s3_errors(self._url):
            found = self._client.list_objects(self._bucket, f"{self._prefix}{folder}/", recursive=True)
            return sorted(str(each.object_name).removeprefix(self._prefix) for each in found)

    def delete(self, key: str) -> None:
        with s3_errors(self._url):
            self._client.remove_object(self._bucket, self._prefix + key)

    def delete_folder(self, folder: str) -> int:
        for key in (keys := self.keys(folder)):
            self.delete(key)
        return len(keys)


def _seconds(found: Object) -> float:
    assert found.last_modified is not None  # only a listing's folders lack it
    return found.last_modified.timestamp()


def s3_client(url: str, settings: Settings) -> Minio:
    """`url` is only for the message."""
    endpoint = urlsplit(settings.s3_endpoint or "")
    if not (endpoint.scheme in ("http", "https") and settings.s3_access_key and settings.s3_secret_key):
        raise InputError(
            f"{url}: set HISTOAUDIT_S3_ENDPOINT (such as https://s3.example.org), "
            "HISTOAUDIT_S3_ACCESS_KEY and HISTOAUDIT_S3_SECRET_KEY.",
            "bad_store",
        )
    return _shared_client(endpoint, settings.s3_access_key, settings.s3_secret_key, settings.s3_region)


@functools.lru_cache(4)
def _shared_client(endpoint: SplitResult, access_key: str, secret_key: SecretStr, region: str) -> Minio:
    """Shared, so that a connection serves many slides."""
    return Minio(
        endpoint.netloc,
        access_key=access_key,
        secret_key=secret_key.get_secret_value(),
        secure=endpoint.scheme == "https",
        region=region,
    )


@contextmanager
def s3_errors(url: str, missing_ok: bool = False) -> Iterator[None]:
    try:
        yield
    except (MinioException, HTTPError) as error:
        code = error.code if isinstance(error, S3Error) else None
        if code == "NoSuchKey" and missing_ok:
            return
        if code in NO_ROOM_CODES or (code == "InternalError" and "no space left" in str(error)):  # MinIO, in parts
            remedy = "Give it more room; 'histoaudit gc' removes what no run needs"
            raise StoreError(f"The store {url}: is full ({code}). {remedy}. {GOES_ON}", "no_room") from None
        if code in REMEDY_BY_CODE:
            raise InputError(f"{url}: {code}. {REMEDY_BY_CODE[code]}", "bad_store") from None
        if isinstance(reason := getattr(error, "reason", None), SSLError) and "CERTIFICATE_VERIFY" in str(reason):
            raise InputError(
                f"{url}: the store's certificate was refused ({reason}). Name its authority in SSL_CERT_FILE, or "
                "have the certificate issued again without that fault.",
                "bad_store",
            ) from None
        raise UnavailableError(
            f"{url}: the store failed ({code or type(error).__name__}). Check that HISTOAUDIT_S3_ENDPOINT is up.",
            "store_unavailable",
        ) from error

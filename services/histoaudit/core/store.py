"""One tenant's view of the object store. Objects are named by their own bytes.

TENANT/objects/SHA256.EXT                 derived from several slides, or from none
TENANT/slides/DIGEST/objects/SHA256.EXT   derived from one slide, so that it can be deleted with it
TENANT/operations/ID/objects/SHA256.EXT   made for one of the gateway's operations
TENANT/pseudonyms.key                     the secret of the tenant's keyed hash; no request can name it

Everything else is a record, which carries its own checksum.
"""

import hashlib
import hmac
import io
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO

from pydantic import BaseModel

from histoaudit.core.blobs import Blob, Blobs, open_blobs
from histoaudit.core.errors import InputError, StoreError
from histoaudit.core.schema import Schema
from histoaudit.core.seals import BLANK_SEAL, is_intact, sealed
from histoaudit.core.settings import Settings

FORMAT = 1
SECRET_BYTES = 32
SECRET_FILE = "pseudonyms.key"
OBJECTS, MANIFESTS, DAMAGED = "objects", "manifests", "damaged"
CAN_BE_REMADE = ("damaged_object", "missing_object")  # reasons
CHECKED_AT_ONCE_BYTES = 8 << 20
REMEDY_BY_FOLDER = {
    "models": "Register its model again with --replace, or restore the file from a backup.",
    "runs": "Run its study again, or drop it with 'histoaudit runs forget'.",
}
TENANT = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
DIGEST = re.compile(r"[0-9a-f]{64}")
KEY_IN_TENANT = re.compile(
    rf"(slides/(?P<slide>{DIGEST.pattern})/|operations/{DIGEST.pattern}/)?"
    rf"(?P<folder>[a-z]+)/(?P<digest>{DIGEST.pattern})\.[a-z]+"
)


def digest_of(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def encode_json(record: Schema, indent: int | None = None) -> bytes:
    return json.dumps({"format": FORMAT, **record.model_dump(mode="json")}, indent=indent).encode()


def encode_record(record: Schema) -> bytes:
    return sealed(json.dumps({"checksum": BLANK_SEAL, "format": FORMAT, **record.model_dump(mode="json")}).encode())


def check_format(found: object, key: str) -> None:
    if found != FORMAT:
        raise StoreError(
            f"{key}: has format {found}, but this version reads format {FORMAT}. Upgrade histoaudit.",
            "unknown_format",
        )


def require_tenant(tenant: str) -> None:
    if not TENANT.fullmatch(tenant):
        raise InputError("A tenant is up to 63 lower-case letters, digits, '-' and '_'.", "bad_tenant", "tenant")


class Secret(Schema):
    hex: str


class Damage(Schema):
    key: str


class Store:
    def __init__(self, blobs: Blobs, tenant: str, scope: str = "") -> None:
        require_tenant(tenant)
        self._blobs = blobs
        self.tenant, self._scope = tenant, scope

    @classmethod
    def open(cls, settings: Settings) -> Store:
        return cls(open_blobs(settings), settings.tenant)

    def of_operation(self, operation: str) -> Store:
        """A view whose new keys lie under that operation, unless they are a slide's."""
        return Store(self._blobs, self.tenant, f"operations/{operation}/")

    def key(self, folder: str, digest: str, extension: str, slide: str | None = None) -> str:
        scope = f"slides/{slide}/" if slide else self._scope
        return f"{self.tenant}/{scope}{folder}/{digest}.{extension}"

    def pseudonym(self, kind: str, value: Any) -> str:
        """A keyed hash of a JSON value. A plain hash of an id or a path can be undone by trying likely ones."""
        return hmac.new(self._secret, json.dumps([kind, value], sort_keys=True).encode(), "sha256").hexdigest()

    @cached_property
    def _secret(self) -> bytes:
        key = f"{self.tenant}/{SECRET_FILE}"
        if (data := self._blobs.get(key)) is None:
            self._blobs.create(key, encode_record(Secret(hex=secrets.token_hex(SECRET_BYTES))))
            data = self._blobs.get(key)
        if data is None or not is_intact(data):
            raise StoreError(
                f"{key}: is damaged, and cannot be made again. Restore it from a backup. If you delete it instead, "
                "new pseudonyms will not match those that you have shared.",
                "damaged_secret",
            )
        return bytes.fromhex(_decoded(data, key, Secret).hex)

    def slide_of(self, key: str) -> str | None:
        return self._parse(key)["slide"]

    def common_slide(self, keys: Iterable[str]) -> str | None:
        """The slide that all of them derive from, if there is one."""
        slides = {self.slide_of(key) for key in set(keys)}
        return slides.pop() if len(slides) == 1 else None

    def digest_in(self, key: str) -> str:
        return self._parse(key)["digest"]

    def put(self, data: bytes, extension: str, slide: str | None = None) -> str:
        return self.put_file(io.BytesIO(data), extension, slide)

    def put_file(self, file: BinaryIO, extension: str, slide: str | None = None) -> str:
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        size_bytes = file.seek(0, io.SEEK_END)
        file.seek(0)
        key = self.key(OBJECTS, digest, extension, slide)
        self._blobs.put(key, file, size_bytes)
        return key

    def put_sealed(self, data: bytes, key: str) -> None:
        """`data` holds a BLANK_SEAL, which becomes its checksum."""
        self._parse(key)
        self._blobs.put(key, io.BytesIO(sealed(data)), len(data))

    def get(self, key: str) -> bytes:
        data, parsed = self.get_range(key), self._parse(key)
        if not (
            hashlib.sha256(data).hexdigest() == parsed["digest"] if parsed["folder"] == OBJECTS else is_intact(data)
        ):
            raise self.damaged(key)
        return data

    def get_range(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        """Unchecked: the caller must have a checksum of the range."""
        self._parse(key)
        data = self._blobs.get(key, offset, length)
        if data is None:
            raise StoreError(
                f"{key}: is not in the store. Running the study again makes it anew, if every process has the same "
                "HISTOAUDIT_STORE.",
                "missing_object",
            )
        return data

    def is_intact(self, key: str) -> bool:
        """Reads all of it, a part at a time. False if it is missing."""
        if key == f"{self.tenant}/{SECRET_FILE}" or (parsed := self._parse(key))["folder"] != OBJECTS:
            return is_intact(self._blobs.get(key) or b"")
        digest = hashlib.sha256()
        for offset in itertools.count(0, CHECKED_AT_ONCE_BYTES):
            if (part := self._blobs.get(key, offset, CHECKED_AT_ONCE_BYTES)) is None:
                return False
            digest.update(part)
            if len(part) < CHECKED_AT_ONCE_BYTES:
                break
        if digest.hexdigest() != parsed["digest"]:
            self.damaged(key)
        return digest.hexdigest() == parsed["digest"]

    def damaged(self, key: str) -> StoreError:
        """Leaves a note for the stage that made the object. Nothing is deleted, since the reader may be at fault."""
        folder = self._parse(key)["folder"]
        if folder not in (OBJECTS, MANIFESTS):
            remedy = REMEDY_BY_FOLDER.get(folder, "Restore it from a backup, or delete it.")
            return StoreError(f"{key}: is damaged. {remedy}", "damaged_record")
        if folder == OBJECTS:
            with suppress(StoreError):  # a full store must not hide the damage
                self.put_json(Damage(key=key), self.damage_note(key))
        return StoreError(f"{key}: is damaged. Running the study again makes it anew.", "damaged_object")

    def damage_note(self, key: str) -> str:
        return f"{self.tenant}/{DAMAGED}/{digest_of(key)}.json"

    def written_at(self, key: str) -> float | None:
        self._parse(key)
        return self._blobs.written_at(key)

    def touch(self, key: str) -> None:
        self._parse(key)
        self._blobs.touch(key)

    def listing(self, folder: str = "") -> Iterator[Blob]:
        return self._blobs.listing(f"{self.tenant}/{folder}".rstrip("/"))

    def remove(self, listed: Blob) -> None:
        self._blobs.delete(listed.key)

    def tidy(self, folder: str) -> None:
        self._blobs.tidy(f"{self.tenant}/{folder}")

    def exists(self, key: str) -> bool:
        self._parse(key)
        return self._blobs.exists(key)

    def keys(self, folder: str) -> list[str]:
        return self._blobs.keys(f"{self.tenant}/{folder}".rstrip("/"))

    def delete(self, key: str) -> None:
        self._parse(key)
        self._blobs.delete(key)

    def delete_folder(self, folder: str) -> int:
        """Returns how many objects it held."""
        return self._blobs.delete_folder(f"{self.tenant}/{folder}")

    def copy_to(self, other: Store, key: str) -> None:
        """Over any copy that is there, which may be damaged."""
        other._parse(key)
        data = self.get(key)
        other._blobs.put(key, io.BytesIO(data), len(data))

    def put_json(self, record: Schema, key: str | None = None) -> str:
        """Store a record under `key`, or by default under its own digest."""
        if key is None:
            return self.put(encode_json(record), "json")
        self._parse(key)
        self._blobs.put(key, io.BytesIO(data := encode_record(record)), len(data))
        return key

    def create_json[Record: Schema](self, record: Record, key: str) -> Record:
        """Store a record unless `key` is taken. Returns the one that is there afterwards."""
        self._parse(key)
        self._blobs.create(key, encode_record(record))
        return self.get_json(key, type(record))

    def get_json[SchemaT: BaseModel](self, key: str, schema: type[SchemaT]) -> SchemaT:
        return _decoded(self.get(key), key, schema)

    def find_json[SchemaT: BaseModel](self, key: str, schema: type[SchemaT]) -> SchemaT | None:
        try:
            return self.get_json(key, schema)
        except StoreError as error:
            if error.reason == "missing_object":
                return None
            raise

    def find_intact[SchemaT: BaseModel](self, key: str, schema: type[SchemaT]) -> SchemaT | None:
        """For a record that can be made again: a damaged one is as good as none."""
        try:
            return self.get_json(key, schema)
        except StoreError as error:
            if error.reason in (*CAN_BE_REMADE, "damaged_record"):
                return None
            raise

    def _parse(self, key: str) -> re.Match[str]:
        tenant, _, rest = key.partition("/")
        parsed = KEY_IN_TENANT.fullmatch(rest)
        if tenant != self.tenant or parsed is None:
            raise InputError(f"{key[:200]!r} is not a key of tenant '{self.tenant}'.", "bad_key")
        return parsed


def _decoded[SchemaT: BaseModel](data: bytes, key: str, schema: type[SchemaT]) -> SchemaT:
    try:
        fields = dict(json.loads(data))
        check_format(fields.pop("format", None), key)
        fields.pop("checksum", None)
        return schema.model_validate(fields)
    except ValueError, TypeError:
        raise StoreError(
            f"{key}: is not the kind of record that was expected. Use the version of histoaudit that wrote it.",
            "wrong_record",
        ) from None

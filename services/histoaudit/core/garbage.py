"""Removes from a tenant's store what nothing refers to.

It takes no lock. Work under way is known by its age: a stage writes or touches its manifest whenever it is used,
and nothing goes that is newer than the start of the oldest unfinished run or operation.
"""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from histoaudit.core.blobs import Blob
from histoaudit.core.calls import current_call
from histoaudit.core.errors import StoreError
from histoaudit.core.files import PARTIAL_NAME
from histoaudit.core.operations import STARTED_FOLDER, StoredOperation
from histoaudit.core.references import reached_from
from histoaudit.core.runs import RUNS, UNFINISHED
from histoaudit.core.slide_files import KnownDigest
from histoaudit.core.stages import CHECKPOINTS, Manifest
from histoaudit.core.store import DAMAGED, KEY_IN_TENANT, MANIFESTS, OBJECTS, Damage, Store

MODELS, OPERATIONS = "models", "operations"
CLOCK_STEP_S = 1  # of S3's times
HALF_WRITTEN, RECORDS = "half-written files", "small records"


@dataclass
class Collected:
    """Counts are by kind, in plain words."""

    removed: Counter[str] = field(default_factory=Counter)
    freed_bytes: Counter[str] = field(default_factory=Counter)
    kept_bytes: int = 0
    too_new_bytes: int = 0  # of those kept: what only its age protects
    unfinished: dict[str, float] = field(default_factory=dict)  # when each such run or operation began, by key

    def add(self, kind: str, size_bytes: int) -> None:
        self.removed[kind] += 1
        self.freed_bytes[kind] += size_bytes


def unfinished_work(store: Store) -> dict[str, float]:
    """When each began, by its record's key."""
    keys = store.keys(UNFINISHED)
    for key in store.keys(STARTED_FOLDER):
        if not store.exists(StoredOperation(store, store.digest_in(key)).key("ending")):
            keys.append(key)
    return {key: began_at for key in keys if (began_at := store.written_at(key))}


def collect(store: Store, min_age_s: float, dry_run: bool = False) -> Collected:
    return _Collection(store, time.time() - min_age_s, dry_run).run()


def erase_shared(store: Store, operation: StoredOperation) -> Collected:
    """What derives from several slides and only this operation needs, however new. Slides keep what is their own."""
    ended_at = store.written_at(operation.key("ending")) or 0  # by the store's clock, which may be ahead of ours
    return _Collection(store, max(time.time(), ended_at + CLOCK_STEP_S), dry_run=False, erasing=operation.name).run()


class _Marks:
    """16 bytes stand for each key."""

    def __init__(self) -> None:
        self._marks: set[int] = set()

    def add(self, key: str) -> None:
        self._marks.add(_mark(key))

    def __contains__(self, key: object) -> bool:
        return _mark(str(key)) in self._marks


def _mark(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=16).digest())


class _Collection:
    def __init__(self, store: Store, new_from: float, dry_run: bool, erasing: str = "") -> None:
        self._store, self._dry_run, self._erasing = store, dry_run, erasing
        self._found = Collected(unfinished=unfinished_work(store))
        self._new_from = min([new_from, *self._found.unfinished.values()])
        self._needed, self._too_new = _Marks(), _Marks()
        self._tiled_slides, self._uploaded_slides, self._operations = _Marks(), _Marks(), _Marks()
        self._key = re.compile(f"{store.tenant}/{KEY_IN_TENANT.pattern}")

    def run(self) -> Collected:
        self._mark_needed()
        for blob, place in self._listing():  # before their objects, so that no manifest is ever left without
            if place and place["folder"] == MANIFESTS and not _operation_of(blob.key):
                self._sort_manifest(blob, place)
            elif place and place["slide"] and self._holds_upload(blob, place):
                self._uploaded_slides.add(place["slide"])
        for blob, place in self._listing():
            if not (place and place["folder"] == MANIFESTS and not _operation_of(blob.key)):
                self._sort(blob, place)
        if not (self._dry_run or self._erasing):
            for folder in ("slides", OPERATIONS):
                self._store.tidy(folder)
        return self._found

    def _mark_needed(self) -> None:
        store = self._store
        for key in (*store.keys(RUNS), *store.keys(MODELS)):
            self._follow(key, must_be_whole=True)
        for key in store.keys(STARTED_FOLDER):
            self._operations.add(name := StoredOperation(store, store.digest_in(key)).name)
            for record in store.keys(name) if name != self._erasing else ():
                if (place := self._key.fullmatch(record)) and place["folder"] != OBJECTS:
                    self._follow(record, must_be_whole=False)

    def _follow(self, root: str, must_be_whole: bool) -> None:
        def on_unreadable(error: StoreError) -> None:
            if must_be_whole and error.reason != "missing_object":
                raise StoreError(
                    f"Nothing was removed, since what {root} needs is unknown. {error}", "damaged_record"
                ) from None

        for key in reached_from(self._store, root, self._needed, on_unreadable):
            self._keep(key, self._needed)

    def _keep(self, key: str, marks: _Marks) -> None:
        marks.add(key)
        if slide := self._store.slide_of(key):
            self._tiled_slides.add(slide)

    def _listing(self) -> Iterator[tuple[Blob, re.Match[str] | None]]:
        for blob in self._store.listing():
            current_call().raise_if_ended()
            yield blob, self._key.fullmatch(blob.key)

    def _sort_manifest(self, blob: Blob, place: re.Match[str]) -> None:
        if blob.key not in self._needed:
            manifest = self._store.find_intact(blob.key, Manifest)
            objects = list(manifest.objects.values()) if manifest else []
            # A run names only its own calls. This keeps the stages inside and before them, such as a slide's features.
            if not (objects and all(key in self._needed for key in objects)):
                if not self._remove_if_old(blob, RECORDS):
                    for key in objects:
                        self._keep(key, self._too_new)
                return
        self._found.kept_bytes += blob.size_bytes

    def _holds_upload(self, blob: Blob, place: re.Match[str]) -> bool:
        """A whole one, or one that is still arriving."""
        return place["folder"] == "uploads" or (_is_of_upload(blob, place) and blob.written_at >= self._new_from)

    def _sort(self, blob: Blob, place: re.Match[str] | None) -> None:
        if not self._is_garbage(blob, place):
            self._found.kept_bytes += blob.size_bytes
        elif blob.key in self._too_new:
            self._spare(blob)
        else:
            self._remove_if_old(blob, _kind_of(blob, place))

    def _is_garbage(self, blob: Blob, place: re.Match[str] | None) -> bool:
        """Whatever this version does not know is not."""
        if place is None:
            return bool(PARTIAL_NAME.fullmatch(blob.key.rpartition("/")[2]))
        if operation := _operation_of(blob.key):  # an erasure has no least age to spare one that is being recorded
            return not self._erasing and operation not in self._operations
        if _is_of_upload(blob, place):
            return place["slide"] not in self._uploaded_slides
        if (folder := place["folder"]) == "digests":
            known = self._store.find_intact(blob.key, KnownDigest)
            return not self._erasing and not (known and known.sha256 in self._tiled_slides)
        if folder == DAMAGED:
            note = self._store.find_intact(blob.key, Damage)
            return not note or note.key not in self._needed
        return folder in (OBJECTS, CHECKPOINTS, "failures") and blob.key not in self._needed

    def _remove_if_old(self, blob: Blob, kind: str) -> bool:
        is_a_slides = blob.key.split("/")[1] == "slides"
        if blob.written_at >= self._new_from or (self._erasing and is_a_slides) or self._was_just_used(blob, kind):
            self._spare(blob)
            return False
        if not self._dry_run:
            self._store.remove(blob)
        self._found.add(kind, blob.size_bytes)
        return True

    def _was_just_used(self, blob: Blob, kind: str) -> bool:
        """A listing can be minutes old."""
        return kind != HALF_WRITTEN and (self._store.written_at(blob.key) or 0) >= self._new_from

    def _spare(self, blob: Blob) -> None:
        self._found.kept_bytes += blob.size_bytes
        self._found.too_new_bytes += blob.size_bytes


def _kind_of(blob: Blob, place: re.Match[str] | None) -> str:
    if place is None:
        return HALF_WRITTEN
    if _is_of_upload(blob, place):
        return "parts of abandoned uploads"
    return {OBJECTS: "stored results", CHECKPOINTS: "abandoned checkpoints"}.get(place["folder"], RECORDS)


def _operation_of(key: str) -> str:
    _, folder, *rest = key.split("/")
    return f"{folder}/{rest[0]}" if folder == OPERATIONS else ""


def _is_of_upload(blob: Blob, place: re.Match[str]) -> bool:
    return place["folder"] == "parts" or blob.key.endswith(".part")

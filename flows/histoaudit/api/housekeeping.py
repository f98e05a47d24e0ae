"""Looks after a store: its runs, its garbage, and damage to it."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from histoaudit.api.run_keeping import OWN_STORE
from histoaudit.core.atlas import ATLAS_FILE
from histoaudit.core.blobs import Blob
from histoaudit.core.errors import InputError, NotFoundError
from histoaudit.core.files import PARTIAL_NAME, is_present
from histoaudit.core.garbage import HALF_WRITTEN, Collected, collect
from histoaudit.core.parallel import map_ahead
from histoaudit.core.references import reached_from
from histoaudit.core.registry import Registry
from histoaudit.core.repair import keys_of_model
from histoaudit.core.runs import RUNS, UNFINISHED, kept_runs
from histoaudit.core.scratch import abandoned_folders, remove_abandoned_folders
from histoaudit.core.settings import load_settings
from histoaudit.core.store import KEY_IN_TENANT, SECRET_FILE, Store
from histoaudit.core.uploads import upload_key

ID_DIGITS = 10
DEFAULT_MIN_AGE_HOURS = 24.0
VERIFIED_AT_ONCE = 8

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class StoredRun:
    id: str
    finished: bool
    at: datetime | None  # when it finished, or else began; None if its record is damaged
    study: str
    folder: str  # empty for the one that holds the store


@dataclass(frozen=True)
class Verified:
    checked: int
    checked_bytes: int
    damaged: list[str]  # keys
    missing: list[str]  # keys that a kept run or a registered model needs
    damaged_models: list[str]  # the names of registered models that cannot score


def list_runs(folder: Folder = None) -> list[StoredRun]:
    """The runs that a store keeps, oldest first.

    Here and below, `folder` is a run's results or a store. By default the store is HISTOAUDIT_STORE.
    """
    store = _open_store(folder)
    runs = [
        StoredRun(
            store.digest_in(key)[:ID_DIGITS],
            key.split("/")[1] != UNFINISHED,
            *((run.at, run.study, run.folder) if run else (None, "", "")),
        )
        for key, run in kept_runs(store).items()
    ]
    return sorted(runs, key=lambda run: run.at.timestamp() if run.at else 0)


def forget_run(run_id: str, folder: Folder = None) -> None:
    """Lets gc remove what only this run needs. Its folder of results is left alone."""
    store = _open_store(folder)
    keys = [key for key in kept_runs(store) if store.digest_in(key)[:ID_DIGITS] == run_id]
    if not keys:
        raise NotFoundError(f"The store has no run '{run_id}'. 'histoaudit runs list' shows their ids.", "unknown_run")
    store.delete(keys[0])


def gc(folder: Folder = None, *, dry_run: bool = False, min_age_hours: float = DEFAULT_MIN_AGE_HOURS) -> Collected:
    """Remove what no run, registered model, upload or operation needs, unless it was used in the last hours."""
    if not min_age_hours >= 0:
        raise InputError("The least age must be 0 hours or more.", "invalid_value", "min_age_hours")
    found = collect(_open_store(folder), min_age_hours * 3600, dry_run)
    for path in abandoned_folders():
        found.add("temporary folders of killed commands", sum(each.lstat().st_size for each in path.rglob("*")))
    if not dry_run:
        remove_abandoned_folders()
    new_from = min([time.time() - min_age_hours * 3600, *found.unfinished.values()])
    for path in Path(folder).glob(".*") if folder else ():
        with suppress(FileNotFoundError):
            if PARTIAL_NAME.fullmatch(path.name) and path.stat().st_mtime < new_from:
                found.add(HALF_WRITTEN, path.stat().st_size)
                if not dry_run:
                    path.unlink()
    return found


def verify_store(folder: Folder = None) -> Verified:
    """Read all of a store against its checksums. The next run that needs what is damaged or missing makes it anew."""
    store, checked, checked_bytes, damaged = _open_store(folder), 0, 0, []
    # Not all that a model's card names: its starting weights stay behind in its run's store.
    of_models = {model.name: set(keys_of_model(store, model)) for model in Registry(store).intact()}
    unseen: set[str] = set()
    for run in (runs := store.keys(RUNS)):
        for key in reached_from(store, run, unseen):
            unseen.add(key)
    unseen = unseen.difference(runs).union(*of_models.values())

    def is_damaged(blob: Blob) -> tuple[Blob, bool]:
        return blob, not store.is_intact(blob.key) and (blob.key.endswith(SECRET_FILE) or store.exists(blob.key))

    with ThreadPoolExecutor(VERIFIED_AT_ONCE) as pool:
        for blob, found in map_ahead(pool, is_damaged, _whole_files(store), 2 * VERIFIED_AT_ONCE):
            checked, checked_bytes = checked + 1, checked_bytes + blob.size_bytes
            unseen.discard(blob.key)
            if found:
                damaged.append(blob.key)
    for key in damaged:
        if key.endswith(".part"):  # or its sender would be told that it is already here
            store.delete(upload_key(store, str(store.slide_of(key))))
    unusable = [name for name, keys in of_models.items() if keys & {*damaged, *unseen}]
    return Verified(checked, checked_bytes, sorted(damaged), sorted(unseen), unusable)


def _whole_files(store: Store) -> Iterator[Blob]:
    for blob in store.listing():
        if (name := blob.key.partition("/")[2]) == SECRET_FILE or KEY_IN_TENANT.fullmatch(name):
            yield blob


def _open_store(folder: Folder) -> Store:
    return Store.open(load_settings().model_copy(update={"store": place_of_store(folder)}))


def place_of_store(folder: Folder) -> str:
    settings = load_settings()
    if folder is None:
        return str(settings.with_lasting_store().store)
    for place in (Path(folder) / OWN_STORE, Path(folder)):
        if is_present(own := place / settings.tenant) and own.is_dir():
            return str(place)
    if settings.store and (Path(folder) / ATLAS_FILE).is_file():
        return settings.store
    raise InputError(
        f"{folder}: holds no store of the tenant '{settings.tenant}'. Name the --out folder of a run, or set "
        "HISTOAUDIT_STORE and name none.",
        "no_store",
    )

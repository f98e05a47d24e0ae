"""The runs that a store keeps. What they refer to is safe from gc."""

from datetime import datetime

from histoaudit.core.atlas import Atlas
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store, digest_of

RUNS, UNFINISHED = "runs", "unfinished"


class Steps(Schema):
    """For each step of a run, its calls' manifests, each with a hash of its slide's address if it has one."""

    manifests: dict[str, dict[str, str]]


class KeptRun(Schema):
    study: str  # the file's path
    folder: str  # of the results; empty if the store lies in it, so that the two can move together
    at: datetime  # when it finished, or else began
    result: str = ""  # the keys of its RunRecord and its Steps, once it has finished
    steps: str = ""


def finished_key(store: Store, folder: str, atlas: Atlas) -> str:
    """Not by its plan, which stays the same when a slide's file or the code changes."""
    return store.key(RUNS, digest_of([folder, atlas.model_dump(mode="json")]), "json")


def unfinished_key(store: Store, folder: str, study: str) -> str:
    """While it exists, gc spares all that was written or reused since."""
    return store.key(UNFINISHED, digest_of([folder, study]), "json")


def kept_runs(store: Store) -> dict[str, KeptRun | None]:
    """By key; None where the record is damaged."""
    return {key: store.find_intact(key, KeptRun) for folder in (RUNS, UNFINISHED) for key in store.keys(folder)}

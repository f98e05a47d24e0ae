"""Work that is done once.

A manifest is named by a hash of its stage's version, inputs and parameters, and is written after the objects
that it lists. That alone gives caching, retry and resume, with no lock. Of two writers the first wins, since
a GPU may give each another result, and the first one's may already be in use.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from histoaudit.core.errors import InputError
from histoaudit.core.schema import Schema
from histoaudit.core.store import DAMAGED, MANIFESTS, Store, digest_of

CHECKPOINTS = "checkpoints"


class Manifest(Schema):
    stage: str
    version: int
    inputs: dict[str, str]
    parameters: dict[str, Any]
    objects: dict[str, str]
    summary: dict[str, Any]


@dataclass(frozen=True)
class Product:
    """What a stage made: object keys by name, and a few facts about them."""

    objects: Mapping[str, str]
    summary: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    key: str
    manifest: Manifest
    reused: bool


@dataclass(frozen=True)
class Stage:
    """Raise `version` with any change that alters the stage's output."""

    name: str
    version: int

    def digest(self, inputs: Mapping[str, str], parameters: Mapping[str, Any]) -> str:
        return digest_of({"stage": self.name, "version": self.version, "inputs": inputs, "parameters": parameters})

    def run_once(
        self,
        store: Store,
        inputs: Mapping[str, str],
        parameters: Mapping[str, Any],
        compute: Callable[[], Product],
        slide: str | None = None,
    ) -> Outcome:
        """`inputs` are digests or content-named keys, so equal names mean equal content.

        Work on a list of one slide's tiles is kept under that slide, and so is deleted with it.
        """
        if not slide and (listed := inputs.get("tiles") or inputs.get("bags")):
            slide = store.slide_of(listed)
        identity = {"stage": self.name, "version": self.version, "inputs": inputs, "parameters": parameters}
        key = store.key(MANIFESTS, self.digest(inputs, parameters), "json", slide)
        last_used_at = store.written_at(key)
        found = store.find_intact(key, Manifest) if last_used_at else None
        if last_used_at and found and _objects_stand(store, found, last_used_at):
            store.touch(key)  # so that gc takes it for work under way
            return Outcome(key, found, reused=True)
        product = compute()
        manifest = Manifest.model_validate({**identity, "objects": product.objects, "summary": product.summary})
        if last_used_at:
            store.put_json(manifest, key)
        else:
            manifest = store.create_json(manifest, key)
        return Outcome(key, manifest, reused=False)


def _objects_stand(store: Store, manifest: Manifest, last_used_at: float) -> bool:
    """Reads only those that were written to since, or that a reader has found damaged."""
    notes = set(store.keys(DAMAGED))
    for key in manifest.objects.values():
        if (written_at := store.written_at(key)) is None:
            return False
        is_noted = store.damage_note(key) in notes
        if (is_noted or written_at > last_used_at) and not store.is_intact(key):
            return False
        if is_noted:
            store.delete(store.damage_note(key))
    return True


def read_manifest(store: Store, key: str, stage: str) -> Manifest:
    manifest = store.get_json(key, Manifest)
    if manifest.stage != stage:
        raise InputError(f"{key}: is an output of '{manifest.stage}', not of '{stage}'.", "wrong_kind")
    return manifest

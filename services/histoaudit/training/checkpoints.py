"""Keeps a training's last snapshot in the store: one safetensors file, named as its manifest will be."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import safetensors.torch

from histoaudit.core.errors import InputError, StoreError, UnavailableError
from histoaudit.core.logs import log_event
from histoaudit.core.model_card import Validation
from histoaudit.core.seals import BLANK_SEAL
from histoaudit.core.stages import CHECKPOINTS
from histoaudit.core.store import FORMAT, Store
from histoaudit.training.state import Snapshot

HEADER_LENGTH_BYTES = 8


class StoredCheckpoints:
    def __init__(self, store: Store, digest: str, every_s: float) -> None:
        self._store, self.key, self.every_s = store, store.key(CHECKPOINTS, digest, "safetensors"), every_s

    def load(self) -> Snapshot | None:
        """None if there is none, or it is damaged or another version's: the training then starts again."""
        try:
            data = self._store.get(self.key)
        except StoreError:
            return None
        header_end = HEADER_LENGTH_BYTES + int.from_bytes(data[:HEADER_LENGTH_BYTES], "little")
        facts = json.loads(json.loads(data[HEADER_LENGTH_BYTES:header_end])["__metadata__"]["histoaudit"])
        if facts["format"] != FORMAT:
            return None
        log_event("training_resumed", rounds_done=facts["rounds_done"])
        validations = [Validation(**each) for each in facts["validations"]]
        return Snapshot(facts["rounds_done"], validations, safetensors.torch.load(data))

    def save(self, snapshot: Snapshot) -> None:
        facts = {
            "format": FORMAT,
            "checksum": BLANK_SEAL,
            "rounds_done": snapshot.rounds_done,
            "validations": [each.model_dump() for each in snapshot.validations],
        }
        data = safetensors.torch.save(dict(snapshot.tensors), {"histoaudit": json.dumps(facts)})
        try:
            self._store.put_sealed(data, self.key)
        except UnavailableError as error:  # it may be back by the next one, and stopping would lose more
            log_event("checkpoint_skipped", logging.WARNING, reason=error.reason)


@contextmanager
def checkpoints_until_done(store: Store, digest: str, every_s: float) -> Iterator[StoredCheckpoints]:
    """They outlast an interruption, but not a training that finishes or that can never finish."""
    checkpoints = StoredCheckpoints(store, digest, every_s)
    try:
        yield checkpoints
    except InputError as error:
        if error.reason == "diverged":
            store.delete(checkpoints.key)
        raise
    store.delete(checkpoints.key)

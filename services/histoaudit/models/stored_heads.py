"""Encoders and heads in the store."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import safetensors.torch
import torch

from histoaudit.core.encoder_card import ENCODER_STAGE, HEAD_STAGE, EncoderCard, HeadCard
from histoaudit.core.errors import InputError
from histoaudit.core.stages import Manifest, read_manifest
from histoaudit.core.store import Store, digest_of
from histoaudit.models.checkpoints import GivenModel, read_model
from histoaudit.models.encoders import Encoder
from histoaudit.models.given_head import GivenHead
from histoaudit.models.heads import BagScorer, trained_head

# The last one only. Its slides come one after another, and loading can take longer than encoding them.
_last_encoder: dict[tuple[str, torch.device], Encoder] = {}


@dataclass(frozen=True)
class StoredEncoder:
    store: Store
    identity: str
    weights_key: str
    card: EncoderCard

    @classmethod
    def read(cls, store: Store, manifest_key: str) -> StoredEncoder:
        objects = read_manifest(store, manifest_key, ENCODER_STAGE).objects
        return cls(store, digest_of(objects), objects["weights"], store.get_json(objects["card"], EncoderCard))

    def on(self, device: torch.device) -> Encoder:
        if (key := (self.identity, device)) not in _last_encoder:
            _last_encoder.clear()
            _last_encoder[key] = Encoder(self.card, safetensors.torch.load(self.store.get(self.weights_key)), device)
        return _last_encoder[key]


@dataclass(frozen=True)
class StoredHead:
    identity: str
    on: Callable[[torch.device], BagScorer]


def read_head(store: Store, manifest_key: str, trusted_code: Collection[str]) -> StoredHead:
    """One that was trained here, or given from elsewhere."""
    if (manifest := store.get_json(manifest_key, Manifest)).stage == HEAD_STAGE:
        kind, key = store.get_json(manifest.objects["card"], HeadCard).kind, manifest.objects["weights"]
        return StoredHead(key, lambda device: trained_head(kind, safetensors.torch.load(store.get(key))).to(device))
    model = read_model(store, manifest_key, trusted_code)
    if not isinstance(model, GivenModel) or model.card.bags is None:
        raise InputError(f"{manifest_key}: is a model of tiles, not a head.", "wrong_kind")

    def loaded(device: torch.device) -> GivenHead:
        head = model.scorer(device)
        assert isinstance(head, GivenHead)
        return head

    return StoredHead(model.identity, loaded)

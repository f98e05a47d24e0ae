"""Trained models in the store."""

from dataclasses import dataclass

import safetensors.torch
import torch

from histoaudit.core.model_card import ModelCard
from histoaudit.core.stages import read_manifest
from histoaudit.core.store import Store
from histoaudit.models.networks import Scorer, Weights, trained_network


def put_weights(store: Store, weights: Weights) -> str:
    tensors = {name: value.contiguous() for name, value in weights.items()}
    return store.put(safetensors.torch.save(tensors), "safetensors")


@dataclass(frozen=True)
class StoredModel:
    store: Store
    weights_key: str
    card: ModelCard

    @classmethod
    def read(cls, store: Store, manifest_key: str) -> "StoredModel":
        objects = read_manifest(store, manifest_key, "training").objects
        return cls(store, objects["weights"], store.get_json(objects["card"], ModelCard))

    def scorer(self, device: torch.device) -> Scorer:
        weights = safetensors.torch.load(self.store.get(self.weights_key))
        return Scorer(trained_network(self.card.architecture, weights), device)

"""Models in the store: those trained here, and those given from elsewhere."""

from collections.abc import Collection
from dataclasses import dataclass

import safetensors.torch
import torch

from histoaudit.core.errors import InputError
from histoaudit.core.model_card import GIVEN_STAGE, GivenCard, ModelCard
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.stages import Manifest, read_manifest
from histoaudit.core.store import Store
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import require_recipe
from histoaudit.models.closed import ClosedScorer
from histoaudit.models.given import Network, load_network
from histoaudit.models.given_head import given_scorer
from histoaudit.models.given_scorer import GivenScorer, agree
from histoaudit.models.networks import Scorer, Weights

# The last one only. Its shards come one after another, and loading can take longer than scoring them.
_last_given: dict[tuple[str, torch.device, tuple[str, ...]], GivenScorer] = {}


def put_weights(store: Store, weights: Weights) -> str:
    tensors = {name: value.contiguous() for name, value in weights.items()}
    return store.put(safetensors.torch.save(tensors), "safetensors")


@dataclass(frozen=True)
class TrainedModel:
    store: Store
    identity: str  # the key of its weights
    card: ModelCard

    def require_tiles(self, recipe: TileRecipe) -> None:
        require_recipe(self.card.tiles, recipe)

    def scorer(self, device: torch.device) -> Scorer:
        return Scorer(safetensors.torch.load(self.store.get(self.identity)), device)


@dataclass(frozen=True)
class GivenModel:
    store: Store
    identity: str  # the key of its card
    card: GivenCard
    trusted_code: Collection[str]

    def require_tiles(self, recipe: TileRecipe) -> None:
        card = self.card
        stain = (
            recipe.stain if card.normalised == (recipe.stain != "none") else "macenko" if card.normalised else "none"
        )
        require_recipe(recipe.model_copy(update={"size_px": card.size_px, "mpp": card.mpp, "stain": stain}), recipe)

    def scorer(self, device: torch.device) -> GivenScorer | ClosedScorer:
        if self.card.source.form == "closed":
            table = get_table(self.store, self.card.source.data, "scores")
            return ClosedScorer(dict(zip(table["image"], table["score"], strict=True)))
        if (key := (self.identity, device, tuple(self.trusted_code))) not in _last_given:
            _last_given.clear()
            scorer = given_scorer(self.network(device), self.card, device)
            is_same = scorer.network.built_sha256 == self.card.built_sha256
            if not is_same or not agree(probed := scorer.probe(), self.card.probe_scores):
                raise InputError(
                    "The model is no longer the one that the study read: its weights, its code or its scores have "
                    "changed. Put its files back, or audit it again.",
                    "model_changed",
                )
            _last_given[key] = scorer if self.card.bags else scorer.quickened(probed)
        return _last_given[key]

    def network(self, device: torch.device) -> Network:
        source = self.card.source
        if source.form in ("export", "torchscript") and self.store.digest_in(source.data) != source.code_sha256:
            raise InputError("The model's file is not the one that its card names.", "untrusted_code")
        return load_network(source, self.store.get(source.data) if source.data else b"", self.trusted_code, device)


def read_model(store: Store, manifest_key: str, trusted_code: Collection[str] = ()) -> TrainedModel | GivenModel:
    if (manifest := store.get_json(manifest_key, Manifest)).stage == GIVEN_STAGE:
        key = manifest.objects["card"]
        return GivenModel(store, key, store.get_json(key, GivenCard), trusted_code)
    objects = read_manifest(store, manifest_key, "training").objects
    return TrainedModel(store, objects["weights"], store.get_json(objects["card"], ModelCard))

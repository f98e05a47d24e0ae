"""The calls that gather the evidence about a model of tiles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from histoaudit.core.model_card import ModelCard
from histoaudit.core.nuclei import FeatureSource
from histoaudit.core.packs import locator_columns
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import EXTERNAL_FOLD, MaskingForm
from histoaudit.core.stages import Manifest, Outcome
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import DONORS, TILE_VARIANTS, put_tile_list
from histoaudit.flows.calls import fan_out, fan_out_tolerating
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.masks import mask_request
from histoaudit.flows.session import current_session
from histoaudit.v1.attribution_pb2 import ExplainTilesRequest
from histoaudit.v1.inference_pb2 import (
    MASKING_FORM_PAPER,
    MASKING_FORM_UNSPECIFIED,
    ScoreMaskedRequest,
    ScoreRegionsRequest,
    ScoreTilesRequest,
    ScoreWithoutNuisancesRequest,
)

SHARD_TILES = 4096  # the work that one retry can lose, and that one replica takes at a time


def shards(tiles: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Whole patients of one fold, about SHARD_TILES tiles at a time."""
    for _, fold in tiles.groupby("fold"):
        first_row = pd.Series(np.arange(len(fold)), fold.index).groupby(fold["patient"]).transform("min")
        for _, shard in fold.groupby(first_row // SHARD_TILES):
            yield shard


def models_for(shard: pd.DataFrame, by_fold: list[str]) -> list[str]:
    """Those that never saw its patients: its own fold's or, for an external cohort, all."""
    fold = shard["fold"].iloc[0]
    return by_fold if fold == EXTERNAL_FOLD else [by_fold[fold]]


def gather(outcomes: Sequence[Outcome], name: str, kind: str) -> pd.DataFrame:
    store = current_session().store
    return pd.concat([get_table(store, each.manifest.objects[name], kind) for each in outcomes], ignore_index=True)


def in_order(parts: Sequence[pd.DataFrame], results: pd.DataFrame) -> pd.DataFrame:
    """The shards' results, under their tiles' index and in its order."""
    return results.set_axis(np.concatenate([part.index for part in parts])).sort_index()


def _beside(parts: Sequence[pd.DataFrame], results: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(parts).sort_index().join(in_order(parts, results))


def with_masks(tiles: pd.DataFrame, recipe: TileRecipe, source: FeatureSource) -> pd.DataFrame | None:
    """The tiles with their masks, or None where nuclei are too small to find."""
    parts = list(shards(tiles))
    requests = [mask_request(current_session().store, part, recipe, source) for part in parts]
    step = f"Finding {source.subject}"
    results = fan_out_tolerating(step, requests, lambda error: error.reason == "too_coarse_for_nuclei")
    outcomes = [each for each in results if isinstance(each, Outcome)]
    return _beside(parts, gather(outcomes, "index", "image_index")) if len(outcomes) == len(parts) else None


@dataclass(frozen=True)
class FoldModels:
    """One model for one task. Each tile is scored by the fold model that never saw its patient."""

    dataset: Dataset
    name: str
    keys: list[str]  # each fold's manifest
    unscored: list[str] = field(default_factory=list)  # tables of the images that a closed product has yet to score

    @property
    def recipe(self) -> TileRecipe:
        return self.dataset.recipe

    @property
    def objects(self) -> list[dict[str, str]]:
        return [current_session().store.get_json(key, Manifest).objects for key in self.keys]

    @property
    def cards(self) -> list[ModelCard]:
        """Of a network trained here."""
        return [current_session().store.get_json(each["card"], ModelCard) for each in self.objects]

    def score(self, tiles: pd.DataFrame) -> pd.DataFrame:
        parts, outcomes = self._each_shard(
            "Scoring tiles",
            tiles,
            ["patient", "slide"],
            lambda models, key: ScoreTilesRequest(models=models, tiles=key),
        )
        return _beside(parts, gather(outcomes, "tiles", "scores")[["score"]])

    def score_regions(self, tiles: pd.DataFrame) -> pd.Series:
        parts, outcomes = self._each_shard(
            "Scoring whole regions",
            tiles,
            ["region", "side_level0_px"],
            lambda models, key: ScoreRegionsRequest(models=models, tiles=key),
        )
        return in_order(parts, gather(outcomes, "scores", "scores"))["score"]

    def score_masked(
        self, tiles: pd.DataFrame, form: MaskingForm, types: Sequence[str], nucleus_type: str, draws: int
    ) -> pd.DataFrame:
        as_paper = form == "paper"
        parts, outcomes = self._each_shard(
            "Masking the expected feature",
            tiles,
            locator_columns("types") + (locator_columns("other_types") if as_paper else []),
            lambda models, key: ScoreMaskedRequest(
                models=models,
                tiles=key,
                control_draws=draws,
                seed=self.dataset.seed,
                form=MASKING_FORM_PAPER if as_paper else MASKING_FORM_UNSPECIFIED,
                nucleus_type=nucleus_type,
            ),
            types,
        )
        return in_order(parts, gather(outcomes, "scores", "scores"))

    def score_without_nuisances(self, tiles: pd.DataFrame) -> pd.DataFrame:
        columns = [column for name in (*TILE_VARIANTS[1:], *DONORS) for column in locator_columns(name)]
        parts, outcomes = self._each_shard(
            "Editing stain and ink",
            tiles,
            columns,
            lambda models, key: ScoreWithoutNuisancesRequest(models=models, tiles=key),
        )
        return in_order(parts, gather(outcomes, "scores", "scores"))

    def explain(self, tiles: pd.DataFrame, random_weights_seed: int | None = None) -> pd.DataFrame:
        parts, outcomes = self._each_shard(
            "Computing saliency",
            tiles,
            [],
            lambda models, key: ExplainTilesRequest(
                model=models[0], tiles=key, random_weights_seed=random_weights_seed
            ),
        )
        return in_order(parts, gather(outcomes, "index", "image_index"))

    def _each_shard(
        self,
        step: str,
        tiles: pd.DataFrame,
        columns: list[str],
        request: Callable[[list[str], str], Any],
        types: Sequence[str] = (),
    ) -> tuple[list[pd.DataFrame], list[Outcome]]:
        parts, requests = list(shards(tiles)), []
        for part in parts:
            key = put_tile_list(current_session().store, part, self.recipe, columns, types)
            requests.append(request(models_for(part, self.keys), key))
        outcomes = fan_out(step, requests)
        self.unscored.extend(filter(None, (each.manifest.objects.get("unscored") for each in outcomes)))
        return parts, outcomes

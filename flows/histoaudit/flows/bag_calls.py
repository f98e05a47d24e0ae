"""The calls that encode tiles, and that score bags of their features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from histoaudit.core.bags import FEATURE_COLUMNS, put_bag_list
from histoaudit.core.packs import locator_columns
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import FEATURE_SHARE_COLUMN, KEPT, PLAIN
from histoaudit.core.tile_lists import DONORS, TILE_VARIANTS, put_tile_list
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.model_steps import gather, in_order, models_for, shards
from histoaudit.flows.session import current_session
from histoaudit.flows.tiling_step import TiledSlide
from histoaudit.v1 import inference_pb2 as pb

IMAGES_BY_EDIT = {
    pb.TILE_EDIT_UNSPECIFIED: (),
    pb.TILE_EDIT_STAIN: DONORS,
    pb.TILE_EDIT_GLASS_AND_INK: TILE_VARIANTS[1:],
    pb.TILE_EDIT_MASK: ("types",),
}


def encoded(
    step: str, tiles: pd.DataFrame, recipe: TileRecipe, request: pb.EncodeTilesRequest, types: Sequence[str] = ()
) -> pd.DataFrame:
    """The tiles, with where their features lie after the request's edit."""
    columns = [column for name in IMAGES_BY_EDIT[request.edit] for column in locator_columns(name)]
    parts, requests = list(shards(tiles.assign(fold=0))), []
    for part in parts:
        requests.append(
            pb.EncodeTilesRequest(tiles=put_tile_list(current_session().store, part, recipe, columns, types))
        )
        requests[-1].MergeFrom(request)
    located = in_order(parts, gather(fan_out(step, requests), "index", "feature_index"))
    return tiles.drop(columns=FEATURE_COLUMNS, errors="ignore").join(located)


def slide_features(slides: Sequence[TiledSlide], recipe: TileRecipe, encoder: str) -> pd.DataFrame:
    """Of every kept tile, in or out of a task's scope, so that all tasks ask for the same. By slide, x and y."""
    tiles = pd.concat(
        [
            each.grid[each.grid["status"] == KEPT].assign(
                tile_object=each.manifest.objects["tiles"], slide=each.row["slide"], patient=each.row["patient"]
            )
            for each in slides
        ],
        ignore_index=True,
    )
    located = encoded("Encoding tiles", tiles, recipe, pb.EncodeTilesRequest(encoder=encoder))
    return located.set_index(["slide", "x", "y"])[FEATURE_COLUMNS]


@dataclass(frozen=True)
class FoldHeads:
    """One task's heads. Each bag is scored by the head that never saw its patient."""

    dataset: Dataset
    keys: list[str]  # each fold's manifest

    def score(self, tiles: pd.DataFrame, variant: str = PLAIN) -> pd.DataFrame:
        """Each tile's bag's score, its own and its attention."""
        return self._each_shard(
            "Scoring bags", tiles, [], lambda heads, key: pb.ScoreBagsRequest(heads=heads, bags=key, variant=variant)
        )

    def score_reduced(self, tiles: pd.DataFrame, draws: int) -> pd.DataFrame:
        return self._each_shard(
            "Removing tiles from bags",
            tiles,
            [FEATURE_SHARE_COLUMN],
            lambda heads, key: pb.ScoreReducedBagsRequest(
                heads=heads, bags=key, control_draws=draws, seed=self.dataset.seed
            ),
        )

    def _each_shard(
        self, step: str, tiles: pd.DataFrame, columns: list[str], request: Callable[[list[str], str], Any]
    ) -> pd.DataFrame:
        parts, requests = list(shards(tiles)), []
        for part in parts:
            requests.append(request(models_for(part, self.keys), put_bag_list(current_session().store, part, columns)))
        return in_order(parts, gather(fan_out(step, requests), "scores", "scores"))

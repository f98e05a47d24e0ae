"""Where each tile's mask comes from, and whose mask is its control in the paper's masking."""

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import NUCLEI, FeatureSource
from histoaudit.core.packs import locator_columns
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.store import Store
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.v1.segmentation_pb2 import DrawMasksRequest, SegmentNucleiRequest

MAX_COVERAGE_GAP = 0.5


def mask_request(
    store: Store, tiles: pd.DataFrame, recipe: TileRecipe, source: FeatureSource
) -> SegmentNucleiRequest | DrawMasksRequest:
    if source.drawn is None:
        return SegmentNucleiRequest(tiles=put_tile_list(store, tiles, recipe, ["stains"]), segmenter=source.segmenter)
    drawn = tiles.assign(drawn=tiles["slide"].map(source.drawn))
    return DrawMasksRequest(tiles=put_tile_list(store, drawn, recipe, ["side_level0_px", "drawn"], source.types))


def require_both_classes_drawn(tiles: pd.DataFrame, source: FeatureSource, classes: tuple[str, str]) -> None:
    """Nuclei are often segmented only inside the tumour. Masking them would then edit one class alone."""
    covered = (tiles["instances"] > 0).groupby(tiles["label"]).mean()
    if source.drawn is not None and source.subject == NUCLEI and np.ptp(covered.to_numpy()) > MAX_COVERAGE_GAP:
        positive, negative = covered.sort_index(ascending=False)
        raise InputError(
            f"The nuclei from {source.origin} lie on {positive:.0%} of the sampled tiles of '{classes[0]}' and "
            f"{negative:.0%} of '{classes[1]}'. Segment the tissue of both classes, or use a segmenter.",
            "masks_differ_by_class",
        )


def with_other_masks(tiles: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Adds `other_types`: the mask of another tile, of either class."""
    # Ordered by content, so that patients' names decide nothing.
    ring = np.random.default_rng([seed, 3]).permutation(np.argsort(tiles["tile_crc32"].to_numpy(), kind="stable"))
    others = tiles[locator_columns("types")].iloc[np.roll(ring, 1)].set_axis(tiles.index[ring])
    return tiles.join(others.add_prefix("other_"))

"""Tiles' features, and bags' logits, whole or with tiles removed."""

import zlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from histoaudit.core.encoder_card import EncoderCard
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.imaging.arrays import RGB, Floats
from histoaudit.inference.copies import Edit, Runner
from histoaudit.inference.removal import is_comparable, kept_tiles
from histoaudit.models.heads import BagScorer

BAG_COLUMNS = ("score", "tile_score", "attention")


class TileEncoder(Protocol):
    card: EncoderCard
    device: torch.device

    def __call__(self, tiles: RGB | torch.Tensor) -> Floats:
        """One row of features for each tile."""


def features_of(
    edit: Edit, tiles: int, size_px: int, encoder: TileEncoder, on_progress: OnProgress = ignore_progress
) -> Floats:
    """By tile, then by edited copy. Always in fp32, since nothing bounds what a head makes of a feature's error."""
    runner = Runner(
        lambda images: torch.from_numpy(encoder(images)), encoder.device, max(size_px, encoder.card.input_px)
    )
    return runner.results(edit, tiles, on_progress)


class HeadEnsemble:
    """The median logit of one or more heads, and their mean attention."""

    def __init__(self, heads: Sequence[BagScorer], device: torch.device) -> None:
        self._heads, self._device = heads, device

    @torch.inference_mode()
    def score(self, features: Floats, sizes: NDArray[np.intp]) -> Floats:
        """One row per tile, with the columns of BAG_COLUMNS."""
        inputs = (torch.from_numpy(features).to(self._device), torch.from_numpy(sizes).to(self._device))
        by_head = [head(*inputs) for head in self._heads]
        bags, tiles, attention = (torch.stack(each).cpu().numpy() for each in zip(*by_head, strict=True))
        return np.column_stack(
            [np.median(bags, axis=0).repeat(sizes), np.median(tiles, axis=0), attention.mean(axis=0)]
        )

    def score_reduced(
        self, features: Floats, sizes: NDArray[np.intp], shares: NDArray[np.float64], draws: int, seed: int
    ) -> NDArray[np.float64]:
        """One row per tile: whether it is removed; then whether its bag is comparable, and that bag's scores."""
        parts = []
        for rows in np.split(np.arange(len(features)), np.cumsum(sizes)[:-1]):
            bag = features[rows]
            # Seeded by the bag itself, so its controls do not depend on what else is in the list.
            kept = kept_tiles(shares[rows], draws, np.random.default_rng([seed, zlib.crc32(bag[0].tobytes())]))
            scores = [self.score(bag[each], each.sum(keepdims=True))[0, 0] for each in kept]
            of_bag = [is_comparable(shares[rows], kept[0]), *scores]
            parts.append(np.column_stack([~kept[0], np.tile(of_bag, (len(rows), 1))]))
        return np.concatenate(parts)

"""Tile logits, as the tiles are or edited."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from histoaudit.core.errors import InputError
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.imaging.arrays import RGB, Floats, Mask
from histoaudit.imaging.codec import decode
from histoaudit.inference.copies import Edit, Runner, median_of
from histoaudit.inference.edits import unedited, with_masks
from histoaudit.models.feeding import EncodedImages
from histoaudit.models.networks import Scorer, TileScorer, as_input

MAX_REGION_PX = 4096


class Ensemble:
    """The median logit of one or more models."""

    def __init__(self, scorers: Sequence[TileScorer], size_px: int) -> None:
        self.scorers, self._size_px = scorers, size_px

    @property
    def _runner(self) -> Runner:
        """Not kept: it refers back to this object, and the cycle would hold the networks' memory after their use."""
        scorers = self.scorers
        device = scorers[0].device if scorers else torch.device("cpu")
        is_thread_safe = bool(scorers) and all(each.is_thread_safe for each in scorers)
        return Runner(self._score, device, self._size_px, is_thread_safe, all(each.gives_logits for each in scorers))

    def score(self, tiles: EncodedImages, on_progress: OnProgress = ignore_progress) -> Floats:
        return self._runner.results(unedited(tiles), len(tiles), on_progress)[:, 0]

    def score_regions(
        self, tiles: EncodedImages, places: pd.DataFrame, on_progress: OnProgress = ignore_progress
    ) -> Floats:
        """For each tile, its region's score. `places` has region, row and column. Gaps between tiles are white."""
        scores, size = np.empty(len(tiles), np.float32), self._size_px
        regions = places.groupby("region").indices
        for done, members in enumerate(regions.values()):
            on_progress(done, len(regions))
            cells = places[["row", "column"]].to_numpy(int)[members]
            corners = (cells - cells.min(axis=0)) * size
            height, width = corners.max(axis=0) + size
            if height * width > MAX_REGION_PX**2:
                raise InputError(
                    f"A region of {width} x {height} px is too large for one pass; the limit is {MAX_REGION_PX} px "
                    "square. Use 'region_score: median'.",
                    "too_large",
                )
            pixels = np.full((1, height, width, 3), 255, np.uint8)
            for member, (y, x) in zip(np.asarray(members).tolist(), corners, strict=True):
                pixels[0, y : y + size, x : x + size] = decode(tiles[member])
            scores[members] = self._score(torch.from_numpy(pixels)).item()
        return scores

    def score_edited(self, edit: Edit, tiles: int, on_progress: OnProgress = ignore_progress) -> pd.DataFrame:
        """One row per tile, and a column for each of its edited copies."""
        scores = self._runner.results(edit, tiles, on_progress)
        return pd.DataFrame(scores, columns=list(edit.names), dtype=float)

    def score_silenced(
        self,
        tiles: EncodedImages,
        type_maps: Sequence[EncodedImages],
        type_number: int,
        on_progress: OnProgress = ignore_progress,
    ) -> Floats:
        """The paper's masking. One row per tile, and a column for each list of masks."""
        runner = replace(self._runner, network=lambda images: self._score(images[..., :3], images[..., 3].bool()))
        return runner.results(with_masks(tiles, type_maps, type_number), len(tiles), on_progress)

    def _score(self, pixels: Tensor, silenced: Tensor | None = None) -> Tensor:
        return median_logits(self.scorers, pixels, silenced)


@torch.inference_mode()
def median_logits(scorers: Sequence[TileScorer], pixels: RGB | Tensor, silenced: Mask | Tensor | None = None) -> Tensor:
    return median_of(
        [each.score(pixels) if silenced is None else _silenced(each, pixels, silenced) for each in scorers]
    )


def _silenced(scorer: TileScorer, pixels: RGB | Tensor, masks: Mask | Tensor) -> Tensor:
    if not isinstance(scorer, Scorer):
        raise InputError("The paper's form of masking needs one of the paper's networks.", "invalid_value")
    return scorer.silenced(as_input(pixels, scorer.device), torch.as_tensor(masks).to(scorer.device))

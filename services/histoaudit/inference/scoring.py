"""Tile logits, as the tiles are or edited."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from histoaudit.core.errors import InputError
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.imaging.arrays import RGB, Floats, Mask
from histoaudit.imaging.batches import EncodedImages, in_order, stream_batches
from histoaudit.imaging.codec import decode
from histoaudit.imaging.nuclei import of_type
from histoaudit.inference.edits import Edit
from histoaudit.models.networks import Scorer, TileScorer, as_input

MAX_REGION_PX = 4096


class Ensemble:
    """The median logit of one or more models."""

    def __init__(self, scorers: Sequence[TileScorer], size_px: int, threads: int = 2) -> None:
        self.scorers, self._size_px, self._threads = scorers, size_px, threads
        self._on_gpu = any(each.device.type == "cuda" for each in scorers)

    def score(self, tiles: EncodedImages, on_progress: OnProgress = ignore_progress) -> Floats:
        batches = self._batches(len(tiles))
        scores = []
        for rows, pixels in zip(batches, stream_batches(tiles, batches, self._threads), strict=True):
            on_progress(rows.start, len(tiles))
            scores.append(self._score(pixels))
        return np.concatenate(scores)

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
            scores[members] = self._score(pixels)[0]
        return scores

    def score_edited(self, edit: Edit, tiles: int, on_progress: OnProgress = ignore_progress) -> pd.DataFrame:
        """One row per tile, and a column for each of its edited copies."""
        scores = edit.results(self._score, tiles, self._batches, self._threads, on_progress)
        return pd.DataFrame(scores, columns=list(edit.names), dtype=float)

    def score_silenced(
        self,
        tiles: EncodedImages,
        type_maps: Sequence[EncodedImages],
        type_number: int,
        on_progress: OnProgress = ignore_progress,
    ) -> Floats:
        """The paper's masking. One row per tile, and a column for each list of masks."""
        batches = self._batches(len(tiles))
        streams = (stream_batches(images, batches, self._threads) for images in (tiles, *type_maps))
        scores = []
        for rows, pixels, *maps in zip(batches, *streams, strict=True):
            on_progress(rows.start, len(tiles))
            scores.append(np.column_stack([self._score(pixels, of_type(each, type_number)) for each in maps]))
        return np.concatenate(scores)

    def _batches(self, count: int, copies: int = 1) -> list[range]:
        return in_order(count, self._size_px, self._on_gpu, copies)

    def _score(self, pixels: RGB, silenced: Mask | None = None) -> Floats:
        return median_logits(self.scorers, pixels, silenced)


@torch.inference_mode()
def median_logits(scorers: Sequence[TileScorer], pixels: RGB, silenced: Mask | None = None) -> Floats:
    logits = [each.score(pixels) if silenced is None else _silenced(each, pixels, silenced) for each in scorers]
    return np.asarray(np.median(torch.stack(logits).cpu().numpy(), axis=0), np.float32)


def _silenced(scorer: TileScorer, pixels: RGB, masks: Mask) -> torch.Tensor:
    if not isinstance(scorer, Scorer):
        raise InputError("The paper's form of masking needs one of the paper's networks.", "invalid_value")
    return scorer.silenced(as_input(pixels, scorer.device), torch.from_numpy(masks).to(scorer.device))

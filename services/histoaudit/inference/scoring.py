"""Tile logits, as the tiles are or edited."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import torch

from histoaudit.core.errors import InputError
from histoaudit.core.parallel import map_ahead
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.imaging.arrays import RGB, Floats, Mask
from histoaudit.imaging.batches import EncodedImages, in_order, stream_batches
from histoaudit.imaging.codec import decode
from histoaudit.imaging.colour_edits import with_flat_glass, with_stain_of
from histoaudit.imaging.edits import masked_and_controls
from histoaudit.imaging.nuclei import of_type
from histoaudit.models.networks import Scorer, TileScorer, as_input

MAX_REGION_PX = 4096
NUISANCE_COLUMNS = ("stain_removed", "stain_sham", "background_removed", "background_sham", "ink_removed", "ink_sham")


class Ensemble:
    """The median logit of one or more models."""

    def __init__(self, scorers: Sequence[TileScorer], size_px: int, threads: int = 2) -> None:
        self._scorers, self._size_px, self._threads = scorers, size_px, threads
        self._device = scorers[0].device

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

    def score_masked(
        self,
        tiles: EncodedImages,
        type_maps: EncodedImages,
        type_number: int,
        mpp: float,
        draws: int,
        seed: int,
        on_progress: OnProgress = ignore_progress,
    ) -> Floats:
        """One row per tile: its score with the mask filled in, then with each displaced control."""

        def edit(row: int) -> RGB:
            encoded = tiles[row]
            # Seeded by the tile itself, so its controls do not depend on what else is in the list.
            rng = np.random.default_rng([seed, zlib.crc32(encoded)])
            return masked_and_controls(decode(encoded), of_type(decode(type_maps[row]), type_number), mpp, draws, rng)

        return self._score_edits(edit, len(tiles), 1 + draws, on_progress)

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

    def score_without_nuisances(
        self, images: Mapping[str, EncodedImages], normalised: bool, on_progress: OnProgress = ignore_progress
    ) -> Floats:
        """One row per tile, with the columns of NUISANCE_COLUMNS."""

        def edit(row: int) -> RGB:
            tile, *donors = (decode(images[name][row]) for name in ("tile", "donor", "sham_donor"))
            restained = [with_stain_of(tile, donor, normalised) for donor in donors]
            return np.stack(
                [*restained, *with_flat_glass(tile), *(decode(images[name][row]) for name in NUISANCE_COLUMNS[4:])]
            )

        return self._score_edits(edit, len(images["tile"]), len(NUISANCE_COLUMNS), on_progress)

    def _score_edits(self, edit: Callable[[int], RGB], count: int, copies: int, on_progress: OnProgress) -> Floats:
        def distinct_edits(rows: range) -> tuple[RGB, list[int]]:
            """Edits often change nothing, as on a tile without ink, so equal ones are scored once."""
            edited = np.concatenate([edit(row) for row in rows])
            numbers: dict[bytes, int] = {}
            inverse = [numbers.setdefault(image.tobytes(), len(numbers)) for image in edited]
            return edited[np.unique(inverse, return_index=True)[1]], inverse

        groups = self._batches(count, copies)
        scores = []
        with ThreadPoolExecutor(self._threads, "histoaudit-edit") as pool:
            for rows, (pixels, inverse) in zip(
                groups, map_ahead(pool, distinct_edits, groups, self._threads), strict=True
            ):
                on_progress(rows.start, count)
                parts = [self._score(pixels[part.start : part.stop]) for part in self._batches(len(pixels))]
                scores.append(np.concatenate(parts)[inverse])
        return np.concatenate(scores).reshape(count, copies)

    def _batches(self, count: int, copies: int = 1) -> list[range]:
        return in_order(count, self._size_px, self._device.type == "cuda", copies)

    @torch.inference_mode()
    def _score(self, pixels: RGB, silenced: Mask | None = None) -> Floats:
        logits = [
            each.score(pixels) if silenced is None else _silenced(each, pixels, silenced) for each in self._scorers
        ]
        return np.asarray(np.median(torch.stack(logits).cpu().numpy(), axis=0), np.float32)


def _silenced(scorer: TileScorer, pixels: RGB, masks: Mask) -> torch.Tensor:
    if not isinstance(scorer, Scorer):
        raise InputError("The paper's form of masking needs one of the paper's networks.", "invalid_value")
    return scorer.silenced(as_input(pixels, scorer.device), torch.from_numpy(masks).to(scorer.device))

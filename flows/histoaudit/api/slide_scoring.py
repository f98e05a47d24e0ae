"""A slide to its scores in one pass, through the tiling and the scoring that its audit used."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch

from histoaudit.core.errors import InputError, SlideError, said_of
from histoaudit.core.places import Address
from histoaudit.core.predictions import ScoredSlide
from histoaudit.core.progress import OnProgress
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.imaging.arrays import Floats
from histoaudit.imaging.codec import encode
from histoaudit.inference.bag_scoring import HeadEnsemble, features_of
from histoaudit.inference.edits import unedited
from histoaudit.inference.scoring import Ensemble
from histoaudit.models.checkpoints import read_model
from histoaudit.models.device import on_device
from histoaudit.models.stored_heads import StoredEncoder, read_head
from histoaudit.study.aggregation import slide_scores
from histoaudit.study.outlines import tile_boxes
from histoaudit.study.scope import outlines_for
from histoaudit.tiling.cutting import Cutter, Tile
from histoaudit.tiling.export import inside_outlines, opened_on_grid

TILES_AT_A_TIME = 256


class SlideScorer:
    def __init__(self, store: Store, model: RegisteredModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        with said_of(f"The model '{model.name}'"):
            self._of_tiles, self._heads = on_device(
                settings.device, settings.threads, lambda device: _loaded(store, model, settings.threads, device)
            )
        self._pool = ThreadPoolExecutor(settings.threads, "histoaudit-tiling")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def score(
        self, path: Address, slide_mpp: float | None, annotation: Path | None, on_progress: OnProgress
    ) -> ScoredSlide:
        predictor, settings = self._model.predictor, self._settings
        if predictor.tiles is None:
            return self._score_file(Path(path), slide_mpp, annotation)
        with opened_on_grid(path, predictor.tiles, slide_mpp) as (slide, grid):
            cutter, shape = Cutter(slide, grid, predictor.tiles), (grid.rows, grid.columns)
            wanted = inside_outlines(slide, grid, annotation, predictor) if annotation else np.ones(shape, bool)

            def kept() -> Iterator[Tile]:
                for done, tile in enumerate(cutter.tiles(self._pool, settings.threads)):
                    on_progress(done, wanted.size)
                    if (
                        tile.image
                        and wanted[tile.y_level0 // grid.side_level0_px, tile.x_level0 // grid.side_level0_px]
                    ):
                        yield tile

            tiles = kept()
            parts = [self._outputs(part) for part in iter(lambda: list(itertools.islice(tiles, TILES_AT_A_TIME)), [])]
            if not parts:
                where = f" inside outlines of {predictor.within}" * bool(annotation)
                raise SlideError(f"has no usable tile{where}. Check that it shows H&E tissue there.", "no_tiles")
        corners, outputs = (np.concatenate(each) for each in zip(*parts, strict=True))
        thumbnail = encode(cutter.thumbnail, "jpeg")
        return ScoredSlide(
            self._model,
            *self._scores(corners, outputs),
            grid.side_level0_px,
            shape,
            thumbnail,
            slide.origin_px,
            self._beyond_scope(annotation),
        )

    def _score_file(self, path: Path, slide_mpp: float | None, annotation: Path | None) -> ScoredSlide:
        from histoaudit.study.feature_files import read_feature_file

        bags = self._model.predictor.bags
        assert bags is not None
        read, within = read_feature_file(path, slide_mpp, bags.tile_level0_px), str(self._model.predictor.within)
        if read.kind != bags.files:
            raise InputError(f"{path}: holds {read.kind}, but the model takes {bags.files}.", "wrong_features")
        boxes = tile_boxes(read.corners_level0[:, 0], read.corners_level0[:, 1], read.side_level0_px)
        wanted = (
            outlines_for(self._model.predictor, annotation).holds(within, boxes)
            if annotation
            else np.ones(len(boxes), bool)
        )
        if not wanted.any():
            raise InputError(f"{path}: has no tile inside outlines of {within}. Check {annotation}.", "no_tiles")
        scores = self._scores(read.corners_level0[wanted], read.features[wanted].astype(np.float32))
        return ScoredSlide(
            self._model,
            *scores,
            read.side_level0_px,
            read.grid_shape,
            read.tile_map(),
            beyond_scope=self._beyond_scope(annotation),
        )

    def _beyond_scope(self, annotation: Path | None) -> str:
        is_beyond = bool(self._model.predictor.within and not annotation)
        return "This score is of all tissue, which the audit does not cover." * is_beyond

    def _outputs(self, tiles: list[Tile]) -> tuple[np.ndarray, Floats]:
        """Their corners, and their scores or features."""
        images = [tile.image or b"" for tile in tiles]
        outputs = on_device(self._settings.device, self._settings.threads, lambda _: self._of_tiles(images))
        return np.array([(tile.x_level0, tile.y_level0) for tile in tiles]), outputs

    def _scores(self, corners: np.ndarray, outputs: Floats) -> tuple[pd.DataFrame, float]:
        """Each tile's, and the slide's."""
        predictor, heads, table = self._model.predictor, self._heads, pd.DataFrame(corners, columns=["x", "y"])
        if heads:
            sizes = np.array([len(table)]) if predictor.scores_bags else np.ones(len(table), np.intp)
            scores = on_device(self._settings.device, self._settings.threads, lambda _: heads.score(outputs, sizes))
            of_bag, outputs, attention = scores.T
            if predictor.scores_bags:
                return table.assign(score=outputs.astype(float), attention=attention.astype(float)), float(of_bag[0])
        table = table.assign(score=outputs.astype(float))
        return table, slide_scores(table.assign(patient="", slide=""), how=predictor.aggregate)["score"].item()


def _loaded(
    store: Store, model: RegisteredModel, threads: int, device: torch.device
) -> tuple[Callable[[list[bytes]], Floats], HeadEnsemble | None]:
    """What turns tiles into scores; or into features, and the heads that take those."""
    predictor, trusted = model.predictor, [model.code_sha256]
    if predictor.bags is None:
        scorers = [read_model(store, key, trusted).scorer(device) for key in model.models]
        return Ensemble(scorers, predictor.recipe.size_px, threads).score, None
    encoder = StoredEncoder.read(store, predictor.bags.encoder) if predictor.bags.encoder else None

    def features(images: list[bytes]) -> Floats:
        assert encoder is not None
        return features_of(unedited(images), len(images), predictor.recipe.size_px, encoder.on(device), threads)[:, 0]

    return features, HeadEnsemble([read_head(store, key, trusted).on(device) for key in model.models], device)

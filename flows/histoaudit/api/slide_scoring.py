"""A slide to its scores in one pass, through the tiling and the scoring that its audit used."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from histoaudit.core.errors import SlideError, said_of
from histoaudit.core.places import Address
from histoaudit.core.predictions import ScoredSlide
from histoaudit.core.progress import OnProgress
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.imaging.codec import encode
from histoaudit.inference.scoring import Ensemble
from histoaudit.models.checkpoints import read_model
from histoaudit.models.device import on_device
from histoaudit.study.aggregation import slide_scores
from histoaudit.tiling.cutting import Cutter, Tile
from histoaudit.tiling.export import inside_outlines, opened_on_grid

TILES_AT_A_TIME = 256


class SlideScorer:
    def __init__(self, store: Store, model: RegisteredModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        with said_of(f"The model '{model.name}'"):
            stored = [read_model(store, key, [model.code_sha256]) for key in model.models]
            scorers = on_device(
                settings.device, settings.threads, lambda device: [each.scorer(device) for each in stored]
            )
        self._ensemble = Ensemble(scorers, model.predictor.tiles.size_px, settings.threads)
        self._pool = ThreadPoolExecutor(settings.threads, "histoaudit-tiling")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def score(
        self, path: Address, slide_mpp: float | None, annotation: Path | None, on_progress: OnProgress
    ) -> ScoredSlide:
        predictor, settings = self._model.predictor, self._settings
        with opened_on_grid(path, predictor.tiles, slide_mpp) as (slide, grid):
            cutter, shape = Cutter(slide, grid, predictor.tiles), (grid.rows, grid.columns)
            wanted = (
                inside_outlines(slide, grid, annotation, str(predictor.within)) if annotation else np.ones(shape, bool)
            )

            def kept() -> Iterator[Tile]:
                for done, tile in enumerate(cutter.tiles(self._pool, settings.threads)):
                    on_progress(done, wanted.size)
                    if (
                        tile.image
                        and wanted[tile.y_level0 // grid.side_level0_px, tile.x_level0 // grid.side_level0_px]
                    ):
                        yield tile

            tiles = kept()
            parts = [self._scores(part) for part in iter(lambda: list(itertools.islice(tiles, TILES_AT_A_TIME)), [])]
            if not parts:
                where = f" inside outlines of {predictor.within}" * bool(annotation)
                raise SlideError(f"has no usable tile{where}. Check that it shows H&E tissue there.", "no_tiles")
        table = pd.concat(parts, ignore_index=True)
        return ScoredSlide(
            self._model,
            table,
            slide_scores(table.assign(patient="", slide=""), how=predictor.aggregate)["score"].item(),
            grid.side_level0_px,
            shape,
            encode(cutter.thumbnail, "jpeg"),
            slide.origin_px,
            "This score is of all tissue, which the audit does not cover." * bool(predictor.within and not annotation),
        )

    def _scores(self, tiles: list[Tile]) -> pd.DataFrame:
        images = [tile.image or b"" for tile in tiles]
        scores = on_device(self._settings.device, self._settings.threads, lambda _: self._ensemble.score(images))
        return pd.DataFrame([(tile.x_level0, tile.y_level0) for tile in tiles], columns=["x", "y"]).assign(
            score=scores.astype(float)
        )

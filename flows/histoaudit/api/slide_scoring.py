"""A slide to its scores in one pass, through the tiling and the scoring that its audit used."""

import itertools
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from histoaudit.api.scored_slides import bag_sizes, beyond_scope, no_tiles, pooled, scored_feature_file
from histoaudit.core.errors import said_of
from histoaudit.core.places import Address
from histoaudit.core.predictions import ScoredSlide
from histoaudit.core.progress import OnProgress
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.repair import using_model
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.imaging.arrays import Floats
from histoaudit.imaging.codec import encode
from histoaudit.inference.bag_scoring import HeadEnsemble, features_of
from histoaudit.inference.edits import unedited
from histoaudit.inference.networks import tile_encoder, tile_ensemble
from histoaudit.models.checkpoints import read_model
from histoaudit.models.device import on_device
from histoaudit.models.stored_heads import StoredEncoder, read_head
from histoaudit.tiling.cutting import Cutter, Tile
from histoaudit.tiling.export import opened_on_grid
from histoaudit.tiling.outlined import inside_outlines

TILES_AT_A_TIME = 256


class SlideScorer:
    def __init__(self, store: Store, model: RegisteredModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        with said_of(f"The model '{model.name}'"), using_model(store, model):
            self._of_tiles, self._heads = on_device(
                settings.device, settings.threads, lambda device: _loaded(store, model, settings, device)
            )
        self._pool = ThreadPoolExecutor(settings.threads, "histoaudit-tiling")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def score(
        self, path: Address, slide_mpp: float | None, annotation: Path | None, on_progress: OnProgress
    ) -> ScoredSlide:
        if self._model.predictor.tiles:
            scored = self._of_pixels(path, slide_mpp, annotation, on_progress)
        else:
            scored = scored_feature_file(
                self._model, Path(path), slide_mpp, annotation, lambda features, rows: self._by_heads(features[rows])
            )
        return replace(scored, beyond_scope=beyond_scope(self._model.predictor, annotation))

    def _of_pixels(
        self, path: Address, slide_mpp: float | None, annotation: Path | None, on_progress: OnProgress
    ) -> ScoredSlide:
        predictor, settings = self._model.predictor, self._settings
        with opened_on_grid(path, predictor.recipe, slide_mpp) as (slide, grid):
            cutter, shape = Cutter(slide, grid, predictor.recipe), (grid.rows, grid.columns)
            wanted = inside_outlines(slide, grid, annotation, predictor) if annotation else np.ones(shape, bool)

            def kept() -> Generator[Tile]:
                for done, tile in enumerate(cutter.tiles(self._pool, settings.threads)):
                    on_progress(done, wanted.size)
                    if (
                        tile.image
                        and wanted[tile.y_level0 // grid.side_level0_px, tile.x_level0 // grid.side_level0_px]
                    ):
                        yield tile

            with closing(kept()) as tiles:
                parts = list(map(self._outputs, itertools.batched(tiles, TILES_AT_A_TIME, strict=False)))
            if not parts:
                raise no_tiles(predictor, annotation)
        corners, outputs = (np.concatenate(each) for each in zip(*parts, strict=True))
        table, score = pooled(predictor, corners, self._by_heads(outputs) if self._heads else outputs)
        thumbnail = encode(cutter.thumbnail, "jpeg")
        return ScoredSlide(self._model, table, score, grid.side_level0_px, shape, thumbnail, slide.origin_px)

    def _outputs(self, tiles: Sequence[Tile]) -> tuple[np.ndarray, Floats]:
        """Their corners, and their scores or features."""
        images = [tile.image or b"" for tile in tiles]
        outputs = on_device(self._settings.device, self._settings.threads, lambda _: self._of_tiles(images))
        return np.array([(tile.x_level0, tile.y_level0) for tile in tiles]), outputs

    def _by_heads(self, features: np.ndarray) -> Floats:
        heads, sizes, settings = self._heads, bag_sizes(self._model.predictor, len(features)), self._settings
        assert heads is not None
        return on_device(settings.device, settings.threads, lambda _: heads.score(features.astype(np.float32), sizes))


def _loaded(
    store: Store, model: RegisteredModel, settings: Settings, device: torch.device
) -> tuple[Callable[[list[bytes]], Floats], HeadEnsemble | None]:
    """What turns tiles into scores; or into features, and the heads that take those."""
    predictor, trusted = model.predictor, [model.code_sha256]
    if predictor.bags is None:
        models = [read_model(store, key, trusted) for key in model.models]
        return tile_ensemble(models, predictor.recipe.size_px, settings, device).score, None
    encoder = StoredEncoder.read(store, predictor.bags.encoder) if predictor.bags.encoder else None

    def features(images: list[bytes]) -> Floats:
        assert encoder is not None
        network = tile_encoder(encoder, settings, device)
        return features_of(unedited(images), len(images), predictor.recipe.size_px, network)[:, 0]

    return features, HeadEnsemble([read_head(store, key, trusted).on(device) for key in model.models], device)

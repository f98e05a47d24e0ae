"""What a finished run left in the store."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from histoaudit.core.atlas import RUN_AGAIN, Atlas
from histoaudit.core.encoder_card import FEATURE_FILE_STAGE
from histoaudit.core.errors import SlideError
from histoaudit.core.packs import PackedImages
from histoaudit.core.results import KEPT
from histoaudit.core.slide_copies import LocalCopy
from histoaudit.core.slide_files import find_slide
from histoaudit.core.stages import Manifest
from histoaudit.core.store import Store
from histoaudit.core.study_result import StudyResult
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import object_columns
from histoaudit.flows.plan import Plan, study_of
from histoaudit.imaging.pyramid import Pyramid
from histoaudit.imaging.slides import open_copy
from histoaudit.study.file_names import distinct_names
from histoaudit.study.labels import SlideTiles
from histoaudit.study.outlines import tile_boxes
from histoaudit.tiling.sources import slide_digest

SLIDES_KEPT_OPEN = 4
MAX_AUDIT_NAME_BYTES = 80


class SlideFile:
    """Closed when the last request that reads it lets go."""

    def __init__(self, store: Store, address: str, digest: str | None) -> None:
        with ExitStack() as stack:
            copy = stack.enter_context(closing(LocalCopy(find_slide(address))))
            if digest and slide_digest(store, copy) != digest:
                raise SlideError("has changed since the run.", "slide_changed")
            slide = stack.enter_context(open_copy(copy))
            self.pyramid, self.origin_px = Pyramid(slide), slide.origin_px
            weakref.finalize(self, stack.pop_all().close)


@dataclass(frozen=True)
class RunSlide:
    store: Store
    row: dict[Any, Any]  # of the slide table
    tiling: Manifest
    grid: pd.DataFrame
    tiles: pd.DataFrame  # the kept ones; a tile's number is its row here
    annotated: SlideTiles

    @property
    def has_only_features(self) -> bool:
        return self.tiling.stage == FEATURE_FILE_STAGE

    @property
    def origin_px(self) -> tuple[int, int]:
        return (0, 0) if self.has_only_features and not self.tiling.summary["has_slide"] else self.file.origin_px

    def image(self, tile: int) -> bytes:
        """As the models saw it."""
        return PackedImages(self.store, self.tiles.iloc[[tile]], "tile")[0]

    @cached_property
    def file(self) -> SlideFile:
        """Scores must never lie over other pixels than they came from."""
        path = self.row["path"]
        if self.has_only_features and (
            self.tiling.summary["slide_mpp"] is None or not self.tiling.summary["has_slide"]
        ):
            raise SlideError(
                f"{path}: the run had its features only. To view it, put the slide itself in the 'slide' column, with "
                f"its pixel size. {RUN_AGAIN}",
                "no_pixels",
            )
        try:
            return SlideFile(self.store, path, None if self.has_only_features else self.tiling.inputs["slide"])
        except SlideError as error:
            raise SlideError(f"{path}: {error} If it moved or changed: {RUN_AGAIN}", error.reason) from None


class FinishedRun:
    """Slides and audits are known by their numbers."""

    def __init__(
        self, store: Store, atlas: Atlas, trusted_code: tuple[str, ...] = (), trust_own_code: bool = False
    ) -> None:
        self.store, self.atlas = store, atlas
        self.plan = store.get_json(atlas.plan, Plan)
        own_code = [model.code_sha256 for model in self.plan.models.values() if model.code_sha256 and trust_own_code]
        self.trusted_code = (*trusted_code, *own_code)
        self.study = study_of(store, self.plan)
        self.result = store.get_json(atlas.audit, StudyResult)
        tiled = {name for tiling in atlas.tilings for name in tiling}
        unusable = {each.slide for each in self.result.excluded_slides if len(atlas.tilings) == 1}
        names = self.study.slides["slide"]
        self.slides = self.study.slides[names.isin(tiled) & ~names.isin(unusable)].reset_index(drop=True)
        self.slide_stems = distinct_names(Path(path).stem for path in self.slides["path"])
        self.audit_stems = distinct_names((f"{a.task}.{a.model}" for a in self.result.audits), MAX_AUDIT_NAME_BYTES)
        self._tiled: Callable[[int, int], RunSlide] = lru_cache(SLIDES_KEPT_OPEN)(self._slide)
        self.scores: Callable[[int], pd.DataFrame] = lru_cache(2)(self._scores)

    @cached_property
    def _all_scores(self) -> pd.DataFrame:
        table = get_table(self.store, self.atlas.scores, "scores")
        return table.reindex(columns=["task", "model", "slide", "x", "y", "score", "label", "tile_score", "attention"])

    def _scores(self, audit_number: int) -> pd.DataFrame:
        audit, table = self.result.audits[audit_number], self._all_scores
        return table[(table["task"] == audit.task) & (table["model"] == audit.model)]

    def slide(self, audit_number: int, number: int) -> RunSlide:
        """Cut into the tiles of that audit's model."""
        return self._tiled(self.atlas.audits[audit_number].tiling, number)

    def has_tiles(self, audit_number: int, number: int) -> bool:
        return self.slides["slide"][number] in self.atlas.tilings[self.atlas.audits[audit_number].tiling]

    def _slide(self, tiling_number: int, number: int) -> RunSlide:
        row, regions = self.slides.iloc[number].to_dict(), self.study.regions
        if (key := self.atlas.tilings[tiling_number].get(row["slide"])) is None:
            raise SlideError(
                f"{row['slide']}: could not be cut into this model's tiles. The report says why.", "no_tiles"
            )
        tiling = self.store.get_json(key, Manifest)
        grid, side = get_table(self.store, tiling.objects["grid"], "tile_grid"), tiling.summary["side_level0_px"]
        tiles = grid[grid["status"] == KEPT].reset_index(drop=True)
        tiles = tiles.assign(**object_columns(tiling), side_level0_px=side, slide=row["slide"], patient=row["patient"])
        annotated = SlideTiles(
            row,
            tile_boxes(tiles["x"], tiles["y"], side),
            self.study.outlines.get(row["annotation"]),
            None if regions is None else regions[regions["path"] == row["path"]],
        )
        return RunSlide(self.store, row, tiling, grid, tiles, annotated)

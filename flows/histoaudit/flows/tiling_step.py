"""Tiles every slide of a study, and sets aside those that cannot be used."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from histoaudit.core.errors import HistoauditError, InputError, SlideError
from histoaudit.core.messages import to_message
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import KEPT, MEASURED_COLUMN, Exclusion
from histoaudit.core.stages import Manifest
from histoaudit.core.tables import get_table
from histoaudit.flows.calls import fan_out_tolerating
from histoaudit.flows.session import current_session
from histoaudit.study.barcodes import site_of
from histoaudit.study.cohort import locate_slide
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import TilesSpec
from histoaudit.v1 import common_pb2
from histoaudit.v1.tiling_pb2 import FitStainReferenceRequest, SlideSource, TileSlideRequest

MAX_EXCLUSIONS_SHOWN = 5


@dataclass(frozen=True)
class TiledSlide:
    row: dict[Any, Any]  # of the slide table
    key: str
    manifest: Manifest
    grid: pd.DataFrame


@dataclass(frozen=True)
class TiledCohort:
    recipe: TileRecipe | None  # None for feature files
    slides: list[TiledSlide]
    excluded: list[Exclusion]

    @cached_property
    def survey(self) -> pd.DataFrame:
        """Each slide's fingerprint and measured properties, and its site if its patient's barcode has one."""
        rows = []
        for slide in self.slides:
            measures = {"site": site_of(slide.row["patient"]), **slide.manifest.summary["measures"]}
            rows.append(
                {
                    **{name: slide.row[name] for name in ("slide", "patient")},
                    **self._likeness(slide.manifest),
                    **{MEASURED_COLUMN + name: value for name, value in measures.items()},
                }
            )
        table = pd.DataFrame(rows).fillna("")
        return table if table[f"{MEASURED_COLUMN}site"].any() else table.drop(columns=f"{MEASURED_COLUMN}site")

    def _likeness(self, manifest: Manifest) -> dict[str, Any]:
        if self.recipe is None:
            return {"sha256": manifest.summary["features_sha256"]}
        return {"fingerprint": current_session().store.get(manifest.objects["fingerprint"])}


def cohort_of_files(study: Study, manifests: Mapping[str, str]) -> TiledCohort:
    store, slides = current_session().store, []
    for row in study.slides.to_dict("records"):
        manifest = store.get_json(key := manifests[row["slide"]], Manifest)
        slides.append(TiledSlide(row, key, manifest, get_table(store, manifest.objects["grid"], "tile_grid")))
    return TiledCohort(None, slides, [])


def tile_cohort(study: Study, tiles: TilesSpec) -> TiledCohort:
    recipe = _recipe(study, tiles)
    rows = study.slides.to_dict("records")
    message = to_message(recipe, common_pb2.TileRecipe)
    requests = [
        TileSlideRequest(
            slide=SlideSource(path=row["path"], mpp=None if math.isnan(row["mpp"]) else row["mpp"]),
            recipe=message,
            mark=row["mark"],
        )
        for row in rows
    ]
    slides, excluded = [], []
    for row, result in zip(rows, fan_out_tolerating("Tiling slides", requests, _is_slide_error), strict=True):
        if isinstance(result, HistoauditError):
            excluded.append(Exclusion(slide=row["slide"], reason_code=result.reason, reason=str(result)))
            continue
        grid = get_table(current_session().store, result.manifest.objects["grid"], "tile_grid")
        # A slide without tissue stays among the tiled ones too, so that its rejected tiles are counted.
        slides.append(TiledSlide(row, result.key, result.manifest, grid))
        if not (grid["status"] == KEPT).any():
            reason = (
                f"has no usable tile ({', '.join(sorted(grid['status'].unique()))}). Check that it shows H&E tissue."
            )
            excluded.append(Exclusion(slide=row["slide"], reason_code="no_tiles", reason=reason))
    if len(excluded) > len(rows) / 2:
        raise InputError(
            f"{study.path}: {len(excluded)} of {len(rows)} slides cannot be used.{describe_exclusions(excluded)}",
            Counter(each.reason_code for each in excluded).most_common(1)[0][0],
        )
    return TiledCohort(recipe, slides, excluded)


def describe_exclusions(excluded: list[Exclusion]) -> str:
    return "".join(f"\n  {each.slide}: {each.reason}" for each in excluded[:MAX_EXCLUSIONS_SHOWN])


def _recipe(study: Study, tiles: TilesSpec) -> TileRecipe:
    fields = tiles.model_dump(exclude={"reference"})
    if tiles.reference:
        path = locate_slide(tiles.reference, study.path)
        request = FitStainReferenceRequest(slide=SlideSource(path=path))
        (result,) = fan_out_tolerating("Measuring the stain reference", [request], _is_slide_error)
        if isinstance(result, HistoauditError):
            raise InputError(f"{path}: {result}", result.reason)
        fields["reference"] = result.manifest.summary
    return TileRecipe.model_validate(fields)


def _is_slide_error(error: HistoauditError) -> bool:
    return isinstance(error, SlideError)

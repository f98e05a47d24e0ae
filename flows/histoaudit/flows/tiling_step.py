"""Tiles every slide of a study, and sets aside those that cannot be used."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import pandas as pd

from histoaudit.core.errors import HistoauditError, InputError, SlideError
from histoaudit.core.messages import to_message
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import KEPT, MEASURED_COLUMN, Exclusion
from histoaudit.core.stages import Manifest, Outcome
from histoaudit.core.store import Store
from histoaudit.core.tables import get_table
from histoaudit.flows.calls import as_finished, fan_out_tolerating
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
    """Its manifest and grid stay in the store, so that a cohort's memory does not hold them all."""

    row: dict[Any, Any]  # of the slide table
    key: str

    @property
    def manifest(self) -> Manifest:
        return _manifest(current_session().store, self.key)

    @property
    def grid(self) -> pd.DataFrame:
        return _grid(current_session().store, self.manifest.objects["grid"])


@lru_cache(1)  # slides are gone through one at a time
def _manifest(store: Store, key: str) -> Manifest:
    return store.get_json(key, Manifest)


@lru_cache(1)
def _grid(store: Store, key: str) -> pd.DataFrame:
    return get_table(store, key, "tile_grid")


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
    return TiledCohort(None, [TiledSlide(row, manifests[row["slide"]]) for row in study.slides.to_dict("records")], [])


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
    tiled, set_aside = {}, {}
    with closing(as_finished("Tiling slides", requests, _is_slide_error)) as results:
        for number, result in results:
            if isinstance(result, Outcome):
                # A slide without tissue stays among the tiled ones too, so that its rejected tiles are counted.
                tiled[number] = TiledSlide(rows[number], result.key)
            if error := _lack_of_tiles(result.manifest) if isinstance(result, Outcome) else result:
                set_aside[number] = Exclusion(slide=rows[number]["slide"], reason_code=error.reason, reason=str(error))
    slides, excluded = [tiled[each] for each in sorted(tiled)], [set_aside[each] for each in sorted(set_aside)]
    if len(excluded) > len(rows) / 2:
        raise InputError(
            f"{study.path}: {len(excluded)} of {len(rows)} slides cannot be used.{describe_exclusions(excluded)}",
            Counter(each.reason_code for each in excluded).most_common(1)[0][0],
        )
    return TiledCohort(recipe, slides, excluded)


def _lack_of_tiles(tiling: Manifest) -> SlideError | None:
    statuses = sorted(_grid(current_session().store, tiling.objects["grid"])["status"].unique())
    if KEPT in statuses:
        return None
    return SlideError(f"has no usable tile ({', '.join(statuses)}). Check that it shows H&E tissue.", "no_tiles")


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

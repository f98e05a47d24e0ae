"""A task's labelled slides and regions, from the tables and the outlines alone."""

import numpy as np
import pandas as pd

from histoaudit.core.results import ATTRIBUTE_COLUMN, INTERNAL, NO_REGION
from histoaudit.study.classes import NEGATIVE, POSITIVE, UNLABELLED
from histoaudit.study.cohort import users_column
from histoaudit.study.columns import attribute_values
from histoaudit.study.loading import Study
from histoaudit.study.spec import TaskSpec

ROWS_PER_OUTLINE = 8  # stand for the tiles on each side of an outline


def labelled_units(study: Study, task: TaskSpec) -> pd.DataFrame:
    """A row for each slide, region or side of an outline, with its `label`, `tiles` and attributes.

    The study's slides have `tissue_tiles` and `tile_area_px`, and are only those that can be used.
    """
    slides = study.slides.assign(tiles=study.slides["tissue_tiles"])
    if task.within:
        slides["tiles"] = _tiles_inside(study, task.within)
        slides = slides[slides["tiles"] > 0]
    if task.label.source == "annotation":
        units = _sides_of_outlines(study, slides[slides["annotation"].isin(study.outlines)], task)
    else:
        units = _with_regions(study, slides) if task.label.source == "regions" else slides
        units = units.assign(label=units[users_column(str(task.label.column))].map(task.classes.of))
    units = units[units["label"] != UNLABELLED].assign(region=NO_REGION, truth=UNLABELLED)
    if task.region_truth:
        units = _with_truth(study, units, task)
    for name in task.attributes:
        if users_column(name) in units:
            units[ATTRIBUTE_COLUMN + name] = attribute_values(units[users_column(name)].fillna(""), name).astype(str)
    return units.assign(label=units["label"] == POSITIVE).reset_index(drop=True)


def held_out(study: Study, task: TaskSpec, units: pd.DataFrame) -> pd.DataFrame:
    """The units that would be scored: the external ones, and those that the task's folds test."""
    dealt = study.deal(task, units[units["cohort"] == INTERNAL])
    tested = frozenset[str]().union(*(fold.test for fold in dealt.folds))
    return units[
        (units["cohort"] != INTERNAL) | (units["patient"].isin(tested) & ~units["slide"].isin(dealt.unused_slides))
    ]


def _tiles_inside(study: Study, name: str) -> pd.Series[float]:
    areas = {path: drawn.areas[found].area for path, drawn in study.outlines.items() if (found := drawn.find(name))}
    return study.slides["annotation"].map(areas).astype(float).fillna(0) // study.slides["tile_area_px"]


def _sides_of_outlines(study: Study, slides: pd.DataFrame, task: TaskSpec) -> pd.DataFrame:
    inside = _tiles_inside(study, str(task.label.positive))[slides.index]
    # A few patches can miss a slide's tissue, so some is assumed to lie outside.
    rest = (slides["tiles"] - inside).clip(lower=1)
    outside = _tiles_inside(study, task.label.negative)[slides.index] if task.label.negative else rest
    sides = pd.concat(
        [slides.assign(label=POSITIVE, tiles=inside), slides.assign(label=NEGATIVE, tiles=outside)], ignore_index=True
    )
    rows = sides["tiles"].clip(upper=ROWS_PER_OUTLINE).astype(int)
    return sides.assign(tiles=sides["tiles"] / rows).loc[sides.index.repeat(rows)]


def _with_regions(study: Study, slides: pd.DataFrame) -> pd.DataFrame:
    """Each region that can hold a tile, beside its slide's columns. Where both have a column, it is the region's."""
    assert study.regions is not None
    regions = study.regions.assign(region_number=study.regions.index)
    units = regions.merge(slides.drop(columns=regions.columns.drop("path"), errors="ignore"), on="path")
    side_px = np.sqrt(units["tile_area_px"])
    units["tiles"] = (units["width"] // side_px) * (units["height"] // side_px)
    return units[units["tiles"] > 0]


def _with_truth(study: Study, units: pd.DataFrame, task: TaskSpec) -> pd.DataFrame:
    """Regions of truth get numbers from 0. The other units stand for squares of their size, numbered below zero."""
    column = users_column(str(task.region_truth))
    if task.label.source == "regions":
        regions, units = units, units[:0]
    else:
        regions = _with_regions(study, units.drop_duplicates("path")).assign(tiles=0)
    regions = regions.assign(truth=regions[column].map(task.truth_classes.of), region=regions["region_number"])
    both = pd.concat([units, regions], ignore_index=True)
    return both.assign(region=both["region"].where(both["truth"] != UNLABELLED, NO_REGION - 1 - both.index.to_series()))

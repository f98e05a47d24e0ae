"""Checks a study's slides, and says what each task could show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError, said_of
from histoaudit.core.nuclei import MAX_NUCLEI_MPP
from histoaudit.core.parallel import map_ahead
from histoaudit.core.preflight import CheckPower, ClassCount, TaskOutlook
from histoaudit.core.progress import Monitor
from histoaudit.core.recipes import TileShape
from histoaudit.core.results import ATTRIBUTE_COLUMN, INTERNAL
from histoaudit.core.stages import Manifest
from histoaudit.flows.plan import StagedModel
from histoaudit.preflight.power import power_of
from histoaudit.preflight.slides import Glimpse, glimpse, glimpse_of_features
from histoaudit.preflight.units import held_out, labelled_units
from histoaudit.study.cohort import users_column
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import BagSpec, ModelSpec
from histoaudit.study.outlines import OUTSIDE
from histoaudit.study.problems import Problems
from histoaudit.study.spec import StudySpec
from histoaudit.study.training_patients import TrainingPast

PATCHES_IN_ALL, PATCHES_PER_SLIDE = 10_000, (2, 64)
STEP = "Opening slides"

Cut = TileShape | tuple[str, int | None]  # where a model's tiles lie: on a grid, or as a column of feature files says


@dataclass(frozen=True)
class Alike:
    """The models of one task that have one outlook."""

    names: list[str]
    cut: Cut
    trained_here: bool
    past: TrainingPast


def cut_of(spec: StudySpec, model: ModelSpec) -> Cut:
    if isinstance(model, BagSpec) and model.features:
        return model.features, model.tile_level0_px
    return TileShape(**model.tiles(spec.tiles).model_dump(include={"size_px", "mpp"}))


def alike_models(spec: StudySpec, task: str, staged: Mapping[str, StagedModel]) -> list[Alike]:
    groups: dict[tuple[Cut, bool, TrainingPast], list[str]] = defaultdict(list)
    for model in spec.models_for(task):
        past = staged[model.name].past if model.name in staged else TrainingPast()
        groups[cut_of(spec, model), model.is_trained_here, past].append(model.name)
    return [Alike(names, *shared) for shared, names in groups.items()]


def glimpse_all(
    study: Study, cut: Cut, feature_files: Mapping[str, Manifest], problems: Problems, threads: int, monitor: Monitor
) -> list[Glimpse]:
    rows = study.slides.to_dict("records")
    patches = int(np.clip(PATCHES_IN_ALL // len(rows), *PATCHES_PER_SLIDE))
    monitor.begin(STEP, len(rows))
    glimpses = []
    first_like: dict[str, dict[Any, Any]] = {}

    def look_at(row: dict[Any, Any]) -> Glimpse:
        outlines = study.outlines.get(row["annotation"])
        if isinstance(cut, TileShape):
            return glimpse(row, cut, outlines, patches)
        return glimpse_of_features(row, feature_files.get(row["slide"]), outlines)

    with ThreadPoolExecutor(threads) as pool, closing(map_ahead(pool, look_at, rows, 4 * threads)) as seen:
        for row, found in zip(rows, seen, strict=True):
            glimpses.append(found)
            if found.error:
                problems.add_error(found.error)
            if found.likeness and (first := first_like.setdefault(found.likeness, row))["patient"] != row["patient"]:
                message = f"{row['path']}: is a copy of {first['slide']}, another patient's slide. Correct one row."
                problems.add(message, "duplicate_slides")
            monitor.advance(STEP, 1)
    return glimpses


def with_usable_slides(study: Study, glimpses: list[Glimpse]) -> Study:
    slides = study.slides.assign(
        tissue_tiles=[each.tissue_tiles for each in glimpses],
        tile_area_px=[each.grid.side_level0_px**2 if each.grid else np.nan for each in glimpses],
    )
    return replace(study, slides=slides.dropna(subset="tile_area_px"))


def outlook_of(study: Study, name: str, models: Alike) -> tuple[TaskOutlook, pd.DataFrame]:
    """The outlook, and the task's labelled units."""
    task = study.spec.tasks[name]
    with said_of(f"{study.path}, task '{name}'"):
        study = study.for_task(task)
        units = labelled_units(study, task)
        if units["label"][units["cohort"] == INTERNAL].nunique() < 2:
            raise InputError(
                "its usable internal slides hold tiles of one class only, or of none. A tile must lie wholly inside "
                "an outline or region, so smaller tiles may help.",
                "one_class",
            )
        tested = held_out(study, task, units) if models.trained_here else units
    values = () if task.label.source == "annotation" else units[users_column(str(task.label.column))].unique()
    negative = task.classes.negative_name(values) or OUTSIDE
    claim = study.spec.claim(name, "simulated", negative)
    in_tables = tuple(each for each in task.attributes if ATTRIBUTE_COLUMN + each in units)
    shape = models.cut if isinstance(models.cut, TileShape) else None
    are_drawn = task.mask_column or study.spec.nuclei.column
    has_masks = bool(task.relied_on_area or (shape and (are_drawn or shape.mpp <= MAX_NUCLEI_MPP)))
    seen = models.past.overlap(tested["patient"].unique())
    claim = claim.model_copy(update={"attributes": in_tables, "explains": ()})
    power = power_of(claim, tested, has_masks, from_feature_files=not shape, trained_on_patients=seen)
    later = "It is measured when the slides are tiled, so its power is not known yet."
    outlook = TaskOutlook(
        task=name,
        models=models.names,
        counts=list(_counts(units, (claim.negative, claim.positive))),
        tested_patients=tested["patient"][tested["cohort"] == INTERNAL].nunique(),
        tiles=round(units["tiles"].sum()),
        checks=power.checks
        + [
            CheckPower(kind="confounder", subject=each, cannot_run=later)
            for each in task.attributes
            if each not in in_tables
        ],
        simulations=power.simulations,
        best_verdict=power.best_verdict,
        honest_trustworthy=power.honest_trustworthy,
        missing=power.missing,
    )
    return outlook, units


def _counts(units: pd.DataFrame, names: tuple[str, str]) -> Iterator[ClassCount]:
    """Each cohort's totals, under an empty site, and then its sites."""
    known = units.assign(site=units.get(users_column("site"), ""))
    with_totals = pd.concat([known.assign(site=""), known[known["site"] != ""]])
    counts = with_totals.groupby(["cohort", "site", "label"])[["patient", "slide"]].nunique().reset_index()
    for cohort, site, label, patients, slides in counts.sort_values(
        "cohort", key=lambda each: each != INTERNAL, kind="stable"
    ).itertuples(index=False):
        yield ClassCount(cohort=cohort, site=site, label=names[label], patients=patients, slides=slides)

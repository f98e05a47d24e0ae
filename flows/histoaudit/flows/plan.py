"""A checked study, written to the store, so that the flow's only parameter is a digest."""

from pathlib import Path

import pandas as pd
import shapely
from pydantic import Field

from histoaudit.core.nuclei import Expectation
from histoaudit.core.provenance import FilterStep, InputDigest
from histoaudit.core.recipes import Mark
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store
from histoaudit.core.study_result import FeatureKind
from histoaudit.core.tables import get_table, put_table
from histoaudit.study.loading import Study
from histoaudit.study.outlines import Outlines
from histoaudit.study.spec import StudySpec
from histoaudit.study.training_patients import TrainingPast


class StagedFeatures(Schema):
    encoder: str = ""  # its manifest
    files: dict[str, str] = Field(default_factory=dict)  # or each slide's
    kind: FeatureKind | None = None  # of the files
    width: int
    origin: str  # for the methods


class StagedModel(Schema):
    """What the launcher put in the store for one entry of `models`."""

    initial_weights: str = ""  # of a network to train
    manifests: dict[str, str] = Field(default_factory=dict)  # of a given model, by task
    code_sha256: str = ""  # what the services must trust to run it
    past: TrainingPast = TrainingPast()
    own_scores: str | None = None  # the table to reproduce
    features: StagedFeatures | None = None  # of a model of bags
    inputs: list[InputDigest] = Field(default_factory=list)


class Plan(Schema):
    study_path: str
    spec: StudySpec
    slides: str
    regions: str | None
    outlines: str
    annotations: list[str]  # also those without an outline
    models: dict[str, StagedModel]  # by name
    expectations: dict[str, Expectation]  # by task
    planted: Mark | None
    filtered: tuple[FilterStep, ...]
    inputs: tuple[InputDigest, ...]
    notes: tuple[str, ...]
    share: bool = False  # also write the results with pseudonyms


def put_plan(
    store: Store,
    study: Study,
    models: dict[str, StagedModel],
    expectations: dict[str, Expectation],
    share: bool = False,
) -> str:
    areas = [(path, name, area.wkb) for path, drawn in study.outlines.items() for name, area in drawn.areas.items()]
    plan = Plan(
        study_path=str(study.path),
        spec=study.spec,
        slides=put_table(store, study.slides, "slides"),
        regions=None if study.regions is None else put_table(store, study.regions, "regions"),
        outlines=put_table(store, pd.DataFrame(areas, columns=["annotation", "name", "wkb"]), "outlines"),
        annotations=list(study.outlines),
        models=models,
        expectations=expectations,
        planted=study.planted,
        filtered=study.filtered,
        inputs=study.inputs,
        notes=study.notes,
        share=share,
    )
    return store.put_json(plan)


def study_of(store: Store, plan: Plan) -> Study:
    areas: dict[str, dict[str, shapely.geometry.base.BaseGeometry]] = {path: {} for path in plan.annotations}
    for path, name, wkb in get_table(store, plan.outlines, "outlines").itertuples(index=False):
        areas[path][name] = shapely.from_wkb(wkb)
    return Study(
        Path(plan.study_path),
        plan.spec,
        get_table(store, plan.slides, "slides"),
        get_table(store, plan.regions, "regions") if plan.regions else None,
        {path: Outlines(drawn) for path, drawn in areas.items()},
        plan.planted,
        plan.filtered,
        plan.inputs,
        plan.notes,
    )

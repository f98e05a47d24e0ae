"""Gathers the evidence about one task's models, and has each audited."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from histoaudit.core.messages import to_message
from histoaudit.core.nuclei import NUCLEI, Expectation, FeatureSource, type_number
from histoaudit.core.packs import locator_columns
from histoaudit.core.results import (
    ATTRIBUTE_COLUMN,
    MASK_AREA_COLUMN,
    MASKING_FORMS,
    MEASURED_COLUMN,
    Audit,
    masking_column,
)
from histoaudit.core.stages import Outcome
from histoaudit.core.tables import put_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.donors import with_donors
from histoaudit.flows.masks import require_both_classes_drawn, with_other_masks
from histoaudit.flows.model_steps import FoldModels, with_masks
from histoaudit.flows.plan import Plan
from histoaudit.flows.session import current_session
from histoaudit.study.spec import StudySpec
from histoaudit.study.text import column_key
from histoaudit.v1 import statistics_pb2

ROW_COLUMNS = ["patient", "slide", "fold", "label", "score"]


@dataclass(frozen=True)
class Audited:
    models: FoldModels
    audit: Audit
    scored: pd.DataFrame
    scoring_outcomes: list[Outcome]
    explained: pd.DataFrame
    edits: pd.DataFrame


def audit_task(plan: Plan, survey: pd.DataFrame, networks: list[FoldModels]) -> list[Audited]:
    spec, dataset = plan.spec, networks[0].dataset
    expectation, sampling = plan.expectations[dataset.name], spec.sampling
    to_edit = with_donors(dataset.sample(sampling.masking_tiles), spec.seed)
    to_explain = dataset.sample(min(sampling.saliency_tiles, sampling.masking_tiles))
    masked = with_masks(to_edit if dataset.task.relies_on else to_explain, networks[0].recipe, expectation.source)
    if masked is not None:
        require_both_classes_drawn(masked, expectation.source, dataset.classes)
        to_explain = masked.loc[to_explain.index]
    slides_key = _put_survey(dataset, survey)
    audited = []
    for models in networks:
        scored, outcomes = models.score(dataset.labelled)
        explained = to_explain.join(models.explain(to_explain)).join(scored["score"])
        parts = [scored.loc[to_edit.index, ROW_COLUMNS], to_edit["stands_for"], models.score_without_nuisances(to_edit)]
        if dataset.task.relies_on and masked is not None:
            parts += _masking(models, with_other_masks(masked, spec.seed), expectation, sampling.control_draws)
        edits = pd.concat(parts, axis=1)
        request = _request(spec, models, scored, edits)
        request.slides = slides_key
        if masked is not None:
            _add_saliency(request, models, explained, expectation.source)
        (outcome,) = fan_out("Reaching verdicts", [request])
        audit = current_session().store.get_json(outcome.manifest.objects["audit"], Audit)
        audited.append(Audited(models, audit, scored, outcomes, explained, edits))
    return audited


def _masking(models: FoldModels, tiles: pd.DataFrame, expectation: Expectation, draws: int) -> Iterator[pd.DataFrame]:
    """The feature check reads the columns without a prefix."""
    types = expectation.source.types
    if expectation.source.subject != NUCLEI:
        yield tiles[[MASK_AREA_COLUMN]]
    for name, form in itertools.product(expectation.masked_types, MASKING_FORMS):
        scores = models.score_masked(tiles, form, types, name, draws)
        yield scores.add_prefix(masking_column(form, type_number(name, types) if name else 0))
        if (name, form) == (expectation.relied_on_type, "audit"):
            yield scores


def _add_saliency(
    request: statistics_pb2.AuditModelRequest, models: FoldModels, explained: pd.DataFrame, source: FeatureSource
) -> None:
    baseline = models.explain(explained, random_weights_seed=models.dataset.seed).add_prefix("random_")
    images = [column for name in ("saliency", "random_saliency", "types") for column in locator_columns(name)]
    request.explained_tiles = put_tile_list(
        current_session().store, explained.join(baseline), models.recipe, ["patient", *images], source.types
    )
    request.masks.CopyFrom(
        statistics_pb2.MaskSource(**source.model_dump(include={"subject", "origin", "notice", "tumour"}))
    )


def _put_survey(dataset: Dataset, survey: pd.DataFrame) -> str:
    """The task's own slides. A declared site, and what the task excuses, are not judged a second time."""
    names = [*dataset.task.explains, *(name for name in dataset.task.attributes if column_key(name) == "site")]
    declared = [MEASURED_COLUMN + column_key(name).replace("_", " ") for name in names]
    slides = survey[survey["slide"].isin(dataset.all_labelled["slide"].unique())].drop(
        columns=declared, errors="ignore"
    )
    return put_table(current_session().store, slides, "slide_survey")


def _request(
    spec: StudySpec, models: FoldModels, scored: pd.DataFrame, edits: pd.DataFrame
) -> statistics_pb2.AuditModelRequest:
    store, dataset = current_session().store, models.dataset
    claim = spec.claim(dataset.name, models.name, dataset.classes[1])
    extra = [name for name in scored.columns if name.startswith(ATTRIBUTE_COLUMN) or name in ("region", "truth")]
    return statistics_pb2.AuditModelRequest(
        claim=to_message(claim, statistics_pb2.Claim),
        scores=put_table(store, scored[[*ROW_COLUMNS, "cohort", *extra]], "scores"),
        edits=put_table(store, edits, "scores"),
        missing=[
            statistics_pb2.MissingPatients(cohort=name, patients=n) for name, n in dataset.missing_patients.items()
        ],
        trained_on_patients=0,  # each patient is scored by the one fold model that never saw them
    )

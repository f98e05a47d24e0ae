"""Gathers the evidence about one task's models, and has each audited."""

from dataclasses import dataclass

import pandas as pd

from histoaudit.core.messages import to_message
from histoaudit.core.packs import locator_columns
from histoaudit.core.results import ATTRIBUTE_COLUMN, MEASURED_COLUMN, Audit, Claim
from histoaudit.core.stages import Outcome
from histoaudit.core.tables import put_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.donors import with_donors
from histoaudit.flows.model_steps import FoldModels, with_nuclei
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


def audit_task(spec: StudySpec, survey: pd.DataFrame, networks: list[FoldModels]) -> list[Audited]:
    dataset, sampling = networks[0].dataset, spec.sampling
    to_edit = with_donors(dataset.sample(sampling.masking_tiles), spec.seed)
    to_explain = dataset.sample(min(sampling.saliency_tiles, sampling.masking_tiles))
    segmented = with_nuclei(to_edit if dataset.task.relies_on else to_explain, networks[0].recipe)
    if segmented is not None:
        to_explain = segmented.loc[to_explain.index]
    slides_key = _put_survey(dataset, survey)
    audited = []
    for models in networks:
        scored, outcomes = models.score(dataset.labelled)
        explained = models.explain(to_explain).join(scored["score"])
        edits = [scored.loc[to_edit.index, ROW_COLUMNS], to_edit["stands_for"], models.score_without_nuisances(to_edit)]
        if dataset.task.relies_on and segmented is not None:
            edits.append(models.score_masked(segmented, sampling.control_draws))
        request = _request(spec, models, scored, pd.concat(edits, axis=1), None if segmented is None else explained)
        request.slides = slides_key
        (outcome,) = fan_out("Reaching verdicts", [request])
        audit = current_session().store.get_json(outcome.manifest.objects["audit"], Audit)
        audited.append(Audited(models, audit, scored, outcomes, explained))
    return audited


def _put_survey(dataset: Dataset, survey: pd.DataFrame) -> str:
    """The task's own slides. A declared site, and what the task excuses, are not judged a second time."""
    names = [*dataset.task.explains, *(name for name in dataset.task.attributes if column_key(name) == "site")]
    declared = [MEASURED_COLUMN + column_key(name).replace("_", " ") for name in names]
    slides = survey[survey["slide"].isin(dataset.labelled["slide"].unique())].drop(columns=declared, errors="ignore")
    return put_table(current_session().store, slides, "slide_survey")


def _request(
    spec: StudySpec, models: FoldModels, scored: pd.DataFrame, edits: pd.DataFrame, explained: pd.DataFrame | None
) -> statistics_pb2.AuditModelRequest:
    store, dataset = current_session().store, models.dataset
    declared = {"attributes", "explains", "relies_on", "nuisances", "region_truth", "label_error"}
    claim = Claim(
        task=dataset.name,
        model=models.name,
        positive=dataset.classes[0],
        negative=dataset.classes[1],
        **dataset.task.model_dump(include=declared, exclude_none=True),
        region_truth_is_independent=dataset.task.label.source == "slides",
        threshold=0.0,
        thresholds=spec.thresholds,
        seed=spec.seed,
    )
    extra = [name for name in scored.columns if name.startswith(ATTRIBUTE_COLUMN) or name in ("region", "truth")]
    request = statistics_pb2.AuditModelRequest(
        claim=to_message(claim, statistics_pb2.Claim),
        scores=put_table(store, scored[[*ROW_COLUMNS, "cohort", *extra]], "scores"),
        edits=put_table(store, edits, "scores"),
        missing=[
            statistics_pb2.MissingPatients(cohort=name, patients=n) for name, n in dataset.missing_patients.items()
        ],
        trained_on_patients=0,  # each patient is scored by the one fold model that never saw them
    )
    if explained is not None:
        images = [*locator_columns("saliency"), *locator_columns("mask")]
        request.explained_tiles = put_tile_list(store, explained, models.recipe, ["patient", *images])
    return request

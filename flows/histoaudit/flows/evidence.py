"""Gathers the evidence about one task's models, and has each audited."""

from dataclasses import dataclass

import pandas as pd

from histoaudit.core.messages import to_message
from histoaudit.core.packs import locator_columns
from histoaudit.core.results import ATTRIBUTE_COLUMN, Audit, Claim
from histoaudit.core.stages import Outcome
from histoaudit.core.tables import put_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.calls import fan_out
from histoaudit.flows.model_steps import FoldModels, with_nuclei
from histoaudit.flows.session import current_session
from histoaudit.study.spec import StudySpec
from histoaudit.v1 import statistics_pb2


@dataclass(frozen=True)
class Audited:
    models: FoldModels
    audit: Audit
    scored: pd.DataFrame
    scoring_outcomes: list[Outcome]
    explained: pd.DataFrame


def audit_task(spec: StudySpec, networks: list[FoldModels]) -> list[Audited]:
    dataset, sampling = networks[0].dataset, spec.sampling
    to_explain = dataset.sample(min(sampling.saliency_tiles, sampling.masking_tiles))
    segmented = with_nuclei(
        dataset.sample(sampling.masking_tiles) if dataset.task.relies_on else to_explain, networks[0].recipe
    )
    if segmented is not None:
        to_explain = segmented.loc[to_explain.index]
    audited = []
    for models in networks:
        scored, outcomes = models.score(dataset.labelled)
        explained = models.explain(to_explain).join(scored["score"])
        masked = None
        if dataset.task.relies_on and segmented is not None:
            masked = models.score_masked(segmented, sampling.control_draws).join(scored["score"])
        audit = _audit(spec, models, scored, masked, None if segmented is None else explained)
        audited.append(Audited(models, audit, scored, outcomes, explained))
    return audited


def _audit(
    spec: StudySpec,
    models: FoldModels,
    scored: pd.DataFrame,
    masked: pd.DataFrame | None,
    explained: pd.DataFrame | None,
) -> Audit:
    store, dataset = current_session().store, models.dataset
    claim = Claim(
        task=dataset.name,
        model=models.name,
        positive=dataset.classes[0],
        negative=dataset.classes[1],
        **dataset.task.model_dump(include={"attributes", "explains", "relies_on", "label_error"}, exclude_none=True),
        thresholds=spec.thresholds,
        seed=spec.seed,
    )
    shared = ["patient", "slide", "fold", "label", "score"]
    attributes = [name for name in scored.columns if name.startswith(ATTRIBUTE_COLUMN)]
    request = statistics_pb2.AuditModelRequest(
        claim=to_message(claim, statistics_pb2.Claim),
        scores=put_table(store, scored[[*shared, "slide_sha256", "cohort", *attributes]], "scores"),
        missing=[
            statistics_pb2.MissingPatients(cohort=name, patients=n) for name, n in dataset.missing_patients.items()
        ],
    )
    if masked is not None:
        controls = [name for name in masked.columns if name.startswith("control_")]
        request.masking = put_table(store, masked[[*shared, "stands_for", "masked", *controls]], "scores")
    if explained is not None:
        images = [*locator_columns("saliency"), *locator_columns("mask")]
        request.explained_tiles = put_tile_list(store, explained, models.recipe, ["patient", *images])
    (outcome,) = fan_out("Reaching verdicts", [request])
    return store.get_json(outcome.manifest.objects["audit"], Audit)

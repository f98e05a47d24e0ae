"""Gathers the evidence about a model of tiles: its scores of them as they are, and edited, and its saliency."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from histoaudit.core.nuclei import NUCLEI, Expectation, type_number
from histoaudit.core.packs import locator_columns
from histoaudit.core.results import MASK_AREA_COLUMN, Claim, MaskingForm, masking_column
from histoaudit.core.tables import put_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.audited import ROW_COLUMNS, audit_request
from histoaudit.flows.donors import with_donors
from histoaudit.flows.masks import require_both_classes_drawn, with_other_masks
from histoaudit.flows.model_steps import FoldModels, with_masks
from histoaudit.flows.plan import Plan
from histoaudit.flows.session import current_session
from histoaudit.v1 import statistics_pb2


@dataclass(frozen=True)
class TileEvidence:
    models: FoldModels
    expectation: Expectation
    scored: pd.DataFrame
    edits: pd.DataFrame
    explained: pd.DataFrame | None  # with masks, unless nuclei are too small to find

    def request(self, claim: Claim, trained_on_patients: int | None) -> statistics_pb2.AuditModelRequest:
        store, source = current_session().store, self.expectation.source
        request = audit_request(claim, self.models.dataset, self.scored, trained_on_patients)
        request.edits = put_table(store, self.edits, "scores")
        if self.explained is not None and "types_object" in self.explained:
            images = [name for name in ("saliency", "random_saliency", "types") if f"{name}_object" in self.explained]
            columns = ["patient", *(column for name in images for column in locator_columns(name))]
            request.explained_tiles = put_tile_list(store, self.explained, self.models.recipe, columns, source.types)
            facts = source.model_dump(include={"subject", "origin", "notice", "tumour"})
            request.masks.CopyFrom(statistics_pb2.MaskSource(**facts))
        return request


def gather_evidence(
    plan: Plan, models: FoldModels, forms: Sequence[MaskingForm], saliency_tiles: int, random_baseline: bool
) -> TileEvidence:
    dataset, sampling, seed = models.dataset, plan.spec.sampling, plan.spec.seed
    expectation = plan.expectations[dataset.name]
    to_edit = with_donors(dataset.sample(sampling.masking_tiles), seed)
    to_explain = dataset.sample(min(saliency_tiles, sampling.masking_tiles))
    to_mask = to_edit if dataset.task.relies_on else to_explain
    masked = with_masks(to_mask, models.recipe, expectation.source) if len(to_mask) else None
    if masked is not None:
        require_both_classes_drawn(masked, expectation.source, dataset.classes)
        to_explain = masked.loc[to_explain.index]
    scored = models.score(dataset.labelled)
    parts = [scored.loc[to_edit.index, ROW_COLUMNS], to_edit["stands_for"], models.score_without_nuisances(to_edit)]
    if dataset.task.relies_on and masked is not None:
        parts += _masking(models, with_other_masks(masked, seed), expectation, forms, sampling.control_draws)
    explained = to_explain.join(models.explain(to_explain)).join(scored["score"]) if saliency_tiles else None
    if explained is not None and masked is not None and random_baseline:
        explained = explained.join(models.explain(explained, random_weights_seed=seed).add_prefix("random_"))
    return TileEvidence(models, expectation, scored, pd.concat(parts, axis=1), explained)


def _masking(
    models: FoldModels, tiles: pd.DataFrame, expectation: Expectation, forms: Sequence[MaskingForm], draws: int
) -> Iterator[pd.DataFrame]:
    """The feature check reads the columns without a prefix."""
    types = expectation.source.types
    if expectation.source.subject != NUCLEI:
        yield tiles[[MASK_AREA_COLUMN]]
    for name, form in itertools.product(expectation.masked_types, forms):
        scores = models.score_masked(tiles, form, types, name, draws)
        yield scores.add_prefix(masking_column(form, type_number(name, types) if name else 0))
        if (name, form) == (expectation.relied_on_type, "audit"):
            yield scores

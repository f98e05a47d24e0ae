"""The paper profile: gathers one task's scores as the paper does, and has its statistics computed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histoaudit.core.messages import to_message
from histoaudit.core.nuclei import FeatureSource, type_number
from histoaudit.core.paper import MODEL_COLUMN, ONE_PASS_COLUMN, TEST_SET_COLUMN, PaperClaim, PaperTask
from histoaudit.core.results import INTERNAL, masking_column
from histoaudit.core.tables import put_table
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.evidence import TileEvidence
from histoaudit.flows.model_steps import FoldModels
from histoaudit.flows.network_step import AuditedNetwork
from histoaudit.flows.session import current_session
from histoaudit.study.cohort import users_column
from histoaudit.study.folds import Fold
from histoaudit.study.loading import Study
from histoaudit.v1 import statistics_pb2

LEAKS = ("leakage", "duplicate_slides")


@dataclass(frozen=True)
class Reproduced:
    task: PaperTask
    featured: FoldModels
    masks: FeatureSource
    tiles: pd.DataFrame  # the labelled ones, with a column of scores for each model


def reproduce_task(study: Study, networks: list[AuditedNetwork]) -> Reproduced:
    store, dataset, audit = current_session().store, networks[0].dataset, networks[0].audit
    audited = [each.evidence for each in networks]
    scores = {name: column for each in audited for name, column in _scores(each.models).items()}
    tiles = dataset.labelled.assign(**scores)
    claim = PaperClaim(
        **audit.model_dump(include={"task", "positive", "negative", "thresholds"}),
        role=dataset.task.role,
        leak=audit.reason if audit.reason_code in LEAKS else "",
        seed=study.spec.seed,
    )
    extra = [name for name in tiles.columns if name.startswith(TEST_SET_COLUMN) or name in ("region", "truth")]
    request = statistics_pb2.ReproducePaperRequest(
        claim=to_message(claim, statistics_pb2.PaperClaim),
        scores=put_table(store, tiles[["patient", "slide", "x", "y", "cohort", "label", *extra, *scores]], "scores"),
    )
    if masked := [table for each in audited for table in _masked_scores(each)]:
        request.masking = put_table(store, pd.concat(masked), "scores")
    if dataset.task.subtypes:
        request.subtypes = put_table(store, _subtypes(study, dataset), "subtypes")
    (outcome,) = fan_out("Reproducing the paper's statistics", [request])
    featured = max((each.models for each in audited), key=_merit_on_validation)
    task = store.get_json(outcome.manifest.objects["task"], PaperTask)
    return Reproduced(
        task.model_copy(update={"featured_model": featured.name}), featured, audited[0].expectation.source, tiles
    )


def _scores(models: FoldModels) -> dict[str, pd.Series]:
    labelled = models.dataset.labelled
    own = _median_over_tests(labelled, models.dataset.folds, lambda tiles: models.score(tiles)["score"])
    scores = {MODEL_COLUMN + models.name: own}
    if models.dataset.task.region_score == "one_pass" and len(sequenced := labelled[labelled["region"] >= 0]):
        whole = _median_over_tests(sequenced, models.dataset.folds, models.score_regions)
        scores[ONE_PASS_COLUMN + models.name] = whole.combine_first(own)
    return scores


def _median_over_tests(tiles: pd.DataFrame, folds: list[Fold], score: Callable[[pd.DataFrame], pd.Series]) -> pd.Series:
    """The default audit keeps each patient's first test. The paper takes each tile's median over all of them."""
    scores = [score(tiles)]
    for number, fold in enumerate(folds):
        if len(again := tiles[tiles["patient"].isin(fold.test) & (tiles["fold"] != number)]):
            scores.append(score(again.assign(fold=number)))
    return pd.concat(scores, axis=1).median(axis=1)


def _merit_on_validation(models: FoldModels) -> tuple[float, ...]:
    return tuple(np.mean([card.selected.merit for card in models.cards], axis=0))


def _masked_scores(audited: TileEvidence) -> Iterator[pd.DataFrame]:
    source = audited.expectation.source
    for name in audited.expectation.masked_types:
        prefix = masking_column("paper", type_number(name, source.types) if name else 0)
        arms = {"score": "unmasked", f"{prefix}masked": "masked", f"{prefix}control_0": "permuted"}
        if arms.keys() <= set(audited.edits.columns):
            table = audited.edits[["label", *arms]].rename(columns=arms)
            yield table.assign(model=audited.models.name, nuclei=f"{name or 'All'} {source.subject}")


def _subtypes(study: Study, dataset: Dataset) -> pd.DataFrame:
    """No model is involved, so slides that always train count too."""
    column = users_column(str(dataset.task.subtypes))
    tiles = dataset.all_labelled[dataset.all_labelled["cohort"] == INTERNAL]
    slides = tiles.drop_duplicates("slide")
    parts = [slides.assign(level="slide", subtypes=slides["slide"].map(study.slides.set_index("slide")[column]))]
    if dataset.task.region_truth and study.regions is not None and column in study.regions:
        regions = tiles[tiles["region"] >= 0].drop_duplicates("region")
        named = regions["region"].map(study.regions[column])
        parts.append(regions.assign(level="region", label=regions["truth"] == 1, subtypes=named))
    return pd.concat(parts)[["level", "patient", "slide", "label", "subtypes"]]

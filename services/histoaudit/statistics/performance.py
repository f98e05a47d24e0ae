"""Metrics of the raw scores, by cohort and by stratum, with intervals over patients. They decide nothing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from histoaudit.core.results import (
    ATTRIBUTE_COLUMN,
    INTERNAL,
    Aggregate,
    AttributeProfile,
    Interval,
    Performance,
    Stratum,
)
from histoaudit.statistics.auroc import Scored, auroc, winning_pairs
from histoaudit.statistics.jackknife import ALPHA, Codes, Estimate, proportion_interval, ratio, sums
from histoaudit.statistics.strata import MISSING, stratify
from histoaudit.statistics.units import Cohort, as_scored, varies_within
from histoaudit.study.aggregation import patient_scores, slide_scores

MAX_STRATA_SHOWN = 100


def performance(
    cohort: str, tiles: pd.DataFrame, threshold: float | None, how: Aggregate = "median"
) -> list[Performance]:
    """Slides and patients are scored only where each has one label, and no level is shown under two names."""
    weighted = as_scored(tiles)
    levels = {}
    named_slides = tiles["slide"].iloc[0] != tiles["patient"].iloc[0] or tiles["slide"].nunique() > weighted.patients
    if len(tiles) > weighted.patients:
        levels = {"tile": weighted, "tile_unweighted": replace(weighted, weight=np.ones(len(tiles)))}
    for level, aggregate in (("slide", slide_scores), ("patient", patient_scores)):
        if (named_slides or level == "patient") and not varies_within(tiles, level):
            levels[level] = as_scored(aggregate(tiles, how=how).join(tiles.groupby(level)["label"].first(), on=level))
    return [
        Performance.model_validate({"cohort": cohort, "level": level, **_metrics(rows, threshold)})
        for level, rows in levels.items()
    ]


def profile(name: str, cohorts: Mapping[str, Cohort], threshold: float | None) -> AttributeProfile:
    shown, hidden, alone = [], 0, None
    for cohort_name, cohort in cohorts.items():
        rows = cohort.raw()
        strata = stratify(cohort.values(cohort.tiles[ATTRIBUTE_COLUMN + name]), rows)
        known = strata.codes != MISSING
        if cohort_name == INTERNAL:
            alone = auroc_alone(rows.where(known), strata.codes[known])
        sizes = np.bincount(strata.codes[known])
        largest = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        hidden += len(largest[MAX_STRATA_SHOWN:])
        for code in sorted(largest[:MAX_STRATA_SHOWN]):
            part = rows.where(strata.codes == code)
            patient, numbers = pd.factorize(part.patient)
            part = replace(part, patient=patient, cohort_patients=len(numbers))
            shown.append(Stratum(cohort=cohort_name, value=strata.names[code], **_metrics(part, threshold)))
    return AttributeProfile(attribute=name, auroc_alone=alone, strata=shown, strata_not_shown=hidden)


def auroc_alone(rows: Scored, strata: Codes) -> float | None:
    """The AUROC of scoring each patient by the prevalence among the others of their stratum.

    Pairs from one stratum count as ties; leaving each out would otherwise rank all of them the wrong way round.
    """
    if not len(strata) or not rows.rarer_class_patients:
        return None
    cells, keys = pd.factorize((strata * rows.cohort_patients + rows.patient) * 2 + rows.label)
    rows = Scored(
        np.zeros(len(keys)),
        keys % 2 == 1,
        sums(cells, rows.weight),
        keys // 2 % rows.cohort_patients,
        rows.cohort_patients,
    )
    strata, own = keys // 2 // rows.cohort_patients, pd.factorize(keys // 2)[0]
    positive, negative = rows.weight * rows.label, rows.weight * ~rows.label
    others_positive, others = (sums(strata, each)[strata] - sums(own, each)[own] for each in (positive, rows.weight))
    rows = replace(rows, score=((others_positive + 0.5) / (others + 1)).round(10))
    between = (winning_pairs(rows, np.zeros_like(strata)).sum() - winning_pairs(rows, strata).sum()) / 2
    return float((between + sums(strata, positive) @ sums(strata, negative) / 2) / (positive.sum() * negative.sum()))


def _metrics(rows: Scored, threshold: float | None) -> dict[str, Any]:
    rarer = rows.rarer_class_patients
    recalls = [None if threshold is None else recall(rows, label, threshold) for label in (True, False)]
    sensitivity, specificity = (
        each and _recall_interval(each, int(np.sum(rows.label == label)))
        for each, label in zip(recalls, (True, False), strict=True)
    )
    accuracy = None
    if recalls[0] and recalls[1] and sensitivity and specificity:
        accuracy = proportion_interval(replace((recalls[0] + recalls[1]).scaled(0.5), patients=rows.patients), rarer)
        if {sensitivity.value, specificity.value} & {0, 1} or len(rows.score) == rows.patients:
            accuracy = _mean_of(sensitivity, specificity)
    return {
        "count": len(rows.score),
        "positives": int(rows.label.sum()),
        "patients": rows.patients,
        "auroc": proportion_interval(auroc(rows), rarer) if rarer else None,
        "weighted_accuracy": accuracy,
        "sensitivity": sensitivity,
        "specificity": specificity,
    }


def recall(rows: Scored, label: bool, threshold: float) -> Estimate | None:
    weight = rows.weight * (rows.label == label)
    totals = rows.by_patient(weight)
    if not totals.any():
        return None
    return ratio(rows.by_patient(weight * ((rows.score >= threshold) == label)), totals, int(np.count_nonzero(totals)))


def _recall_interval(estimate: Estimate, calls: int) -> Interval:
    """Clopper and Pearson's where each patient has one call: the jackknife is far too wide with one or two errors."""
    right = estimate.value * calls
    if calls != estimate.patients or not 0.5 < right < calls - 0.5:
        return proportion_interval(estimate, estimate.patients)
    low, high = betaincinv([right, right + 1], [calls - right + 1, calls - right], [ALPHA / 2, 1 - ALPHA / 2])
    return Interval(value=estimate.value, low=low, high=high)


def _mean_of(*parts: Interval) -> Interval:
    """Adds the parts' margins in quadrature. For independent parts, or one at 0 or 1, which has no jackknife spread."""
    values, lows, highs = np.array([(part.value, part.low, part.high) for part in parts], float).T
    below, above = (np.linalg.norm(bounds - values) / len(parts) for bounds in (lows, highs))
    mean = values.mean()
    return Interval(value=mean) if np.isnan(below) else Interval(value=mean, low=mean - below, high=mean + above)

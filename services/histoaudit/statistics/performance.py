"""The paper's metrics on raw scores, with intervals over patients."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from histoaudit.core.results import Interval, Performance
from histoaudit.statistics.auroc import Scored, auroc
from histoaudit.statistics.jackknife import Estimate, proportion_interval, ratio
from histoaudit.statistics.units import as_scored, varies_within
from histoaudit.study.aggregation import patient_scores, slide_scores


def performance(cohort: str, tiles: pd.DataFrame) -> list[Performance]:
    """Slides and patients are scored only where each has one label."""
    weighted = as_scored(tiles)
    levels = {"tile": weighted, "tile_unweighted": replace(weighted, weight=np.ones(len(tiles)))}
    for level, aggregate in (("slide", slide_scores), ("patient", patient_scores)):
        if not varies_within(tiles, level):
            levels[level] = as_scored(aggregate(tiles).join(tiles.groupby(level)["label"].first(), on=level))
    return [
        Performance.model_validate({"cohort": cohort, "level": level, **_metrics(rows)})
        for level, rows in levels.items()
    ]


def _metrics(rows: Scored) -> dict[str, Any]:
    recalls = [_recall(rows.where(rows.label == label), label) for label in (True, False)]
    sensitivity, specificity = (recall and proportion_interval(recall, recall.patients) for recall in recalls)
    area: Interval | None = None
    accuracy: Interval | None = None
    if recalls[0] and recalls[1]:
        mean_recall = replace((recalls[0] + recalls[1]).scaled(0.5), patients=rows.patients)
        area, accuracy = (proportion_interval(each, rows.rarer_class_patients) for each in (auroc(rows), mean_recall))
    return {
        "count": len(rows.score),
        "patients": rows.patients,
        "auroc": area,
        "weighted_accuracy": accuracy,
        "sensitivity": sensitivity,
        "specificity": specificity,
    }


def _recall(rows: Scored, label: bool) -> Estimate | None:
    """A logit of 0 or more, which is a probability of 0.5 or more, calls the positive class."""
    if not len(rows.score):
        return None
    right = (rows.score >= 0) == label
    return ratio(rows.by_patient(rows.weight * right), rows.by_patient(rows.weight), rows.patients)

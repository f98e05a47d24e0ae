"""Check S: does the model predict the label at all?"""

import math
from dataclasses import replace

from histoaudit.core.recipes import Thresholds
from histoaudit.core.results import INTERNAL, Check
from histoaudit.statistics.auroc import Scored, auroc
from histoaudit.statistics.challenges import Ruling, shortfall
from histoaudit.statistics.jackknife import ALPHA, Estimate, growth_to_detect, proportion_interval
from histoaudit.statistics.units import Cohort

REVERSED_AUROC = 0.35
FEW_MIXED_PATIENTS_SHARE = 0.10


def skill_of(cohort: Cohort, rows: Scored, estimate: Estimate, thresholds: Thresholds) -> Check:
    """A few patients with both labels put the audit on single tiles, whose AUROC may hide skill at patients."""
    check = skill(estimate, rows.rarer_class_patients, thresholds)
    if check.outcome != "fail" or cohort.unit != "tile":
        return check
    mixed = rows.rarer_label_rows > 0
    patients = replace(cohort, tiles=cohort.tiles[~mixed[rows.patient]], unit="patient")
    if mixed.mean() > FEW_MIXED_PATIENTS_SHARE or not (others := patients.scored()).rarer_class_patients:
        return check
    if skill(area := auroc(others), others.rarer_class_patients, thresholds).outcome != "pass":
        return check
    detail = f"AUROC is {estimate.value:.2f} over tiles, but {area.value:.2f} over the patients who have one label."
    remedy = f"One label for each slide of the {mixed.sum()} patients who have both."
    return check.model_copy(
        update={"outcome": "undecided", "reason_code": "mixed_labels", "detail": detail, "remedy": remedy}
    )


def skill(estimate: Estimate, rarer_class_patients: int, thresholds: Thresholds) -> Check:
    interval, useful = proportion_interval(estimate, rarer_class_patients), thresholds.useful_auroc
    low, high = (0.0, 1.0) if interval.low is None or interval.high is None else (interval.low, interval.high)
    at_most = proportion_interval(estimate, rarer_class_patients, ALPHA).high  # one-sided, like the other checks
    fields = {}
    if interval.value <= REVERSED_AUROC and high < 0.5:
        remedy = "A check of which class is positive, and of which way the scores point."
        ruling = Ruling("undecided", "scores_reversed", "the scores look reversed", remedy)
    elif at_most is not None and at_most < useful:
        ruling = Ruling("fail", "no_skill", f"with 95% confidence, the model is below a useful {useful:.2f}")
    elif low > 0.5 and interval.value >= useful:
        ruling = Ruling("pass", "skill_shown", "the model predicts the label")
    else:
        meaning = f"these patients are too few to tell whether the model reaches a useful {useful:.2f}"
        ruling = Ruling("undecided", "too_few_patients", meaning)
        gap, alpha = (interval.value - 0.5, ALPHA / 2) if interval.value >= useful else (useful - interval.value, ALPHA)
        fields = shortfall(
            estimate.patients, growth_to_detect(gap, math.sqrt(estimate.variance), alpha), "the skill check"
        )
    return Check(
        kind="skill",
        subject=INTERNAL,
        outcome=ruling.outcome,
        reason_code=ruling.code,
        detail=f"AUROC is {interval}, where 0.50 is chance: {ruling.meaning}.",
        patients=estimate.patients,
        reference_auroc=interval.value,
        **{"remedy": ruling.remedy, **fields},
    )

"""Check S: does the model predict the label at all?"""

import math

from histoaudit.core.recipes import Thresholds
from histoaudit.core.results import INTERNAL, Check
from histoaudit.statistics.challenges import Ruling, shortfall
from histoaudit.statistics.jackknife import ALPHA, Estimate, growth_to_detect, proportion_interval

REVERSED_AUROC = 0.35


def skill(estimate: Estimate, rarer_class_patients: int, thresholds: Thresholds) -> Check:
    auroc, useful = proportion_interval(estimate, rarer_class_patients), thresholds.useful_auroc
    low, high = (0.0, 1.0) if auroc.low is None or auroc.high is None else (auroc.low, auroc.high)
    at_most = proportion_interval(estimate, rarer_class_patients, ALPHA).high  # one-sided, like the other checks
    fields = {}
    if auroc.value <= REVERSED_AUROC and high < 0.5:
        remedy = "A check of which class is positive, and of which way the scores point."
        ruling = Ruling("undecided", "scores_reversed", "the scores look reversed", remedy)
    elif at_most is not None and at_most < useful:
        ruling = Ruling("fail", "no_skill", f"with 95% confidence, the model is below a useful {useful:.2f}")
    elif low > 0.5 and auroc.value >= useful:
        ruling = Ruling("pass", "skill_shown", "the model predicts the label")
    else:
        meaning = f"these patients are too few to tell whether the model reaches a useful {useful:.2f}"
        ruling = Ruling("undecided", "too_few_patients", meaning)
        gap, alpha = (auroc.value - 0.5, ALPHA / 2) if auroc.value >= useful else (useful - auroc.value, ALPHA)
        fields = shortfall(
            estimate.patients, growth_to_detect(gap, math.sqrt(estimate.variance), alpha), "the skill check"
        )
    return Check(
        kind="skill",
        subject=INTERNAL,
        outcome=ruling.outcome,
        reason_code=ruling.code,
        detail=f"AUROC is {auroc}, where 0.50 is chance: {ruling.meaning}.",
        patients=estimate.patients,
        reference_auroc=auroc.value,
        **{"remedy": ruling.remedy, **fields},
    )

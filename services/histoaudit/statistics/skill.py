"""Check S: does the model predict the label at all?"""

from histoaudit.core.recipes import Thresholds
from histoaudit.core.results import Check, CheckOutcome, Interval

REVERSED_AUROC = 0.35


def skill(auroc: Interval, patients: int, thresholds: Thresholds) -> Check:
    useful = thresholds.useful_auroc
    low, high = (0.0, 1.0) if auroc.low is None or auroc.high is None else (auroc.low, auroc.high)
    outcome: CheckOutcome
    if auroc.value <= REVERSED_AUROC and high < 0.5:
        outcome, code, meaning = (
            "undecided",
            "scores_reversed",
            "the scores look reversed, so check the labels",
        )
    elif high < useful:
        outcome, code, meaning = "fail", "no_skill", f"the model does not reach a useful {useful:.2f}"
    elif low > 0.5 and auroc.value >= useful:
        outcome, code, meaning = "pass", "skill_shown", "the model predicts the label"
    else:
        outcome, code = "undecided", "too_few_patients"
        meaning = f"these patients are too few to tell whether the model reaches a useful {useful:.2f}"
    return Check(
        kind="skill",
        subject="internal",
        outcome=outcome,
        reason_code=code,
        detail=f"AUROC is {auroc}, where 0.50 is chance: {meaning}.",
        patients=patients,
        reference_auroc=auroc.value,
    )

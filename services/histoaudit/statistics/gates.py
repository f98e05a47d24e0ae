"""What stops a whole audit: scores that were not held out, or too few of them."""

from dataclasses import dataclass

import pandas as pd

from histoaudit.core.results import INTERNAL, Check
from histoaudit.statistics.auroc import Scored
from histoaudit.statistics.challenges import MAX_MISSING_SHARE, MIN_PATIENTS, not_run
from histoaudit.statistics.duplicates import Pairs, alike_pairs
from histoaudit.statistics.evidence import Evidence

MAX_PAIRS_NAMED = 20
UNKNOWN_OVERLAP = not_run(
    "skill",
    "training patients",
    "unknown_training_overlap",
    "It is assumed, but not known, that the model was trained on none of these patients.",
    remedy="The list of training patients, or each patient's cross-validation fold.",
)


@dataclass(frozen=True)
class Copies:
    across_patients: list[tuple[str, str]]
    within_patients: int


def find_copies(slides: pd.DataFrame | None, pairs: Pairs | None = None) -> Copies:
    """`pairs` are the slides' `alike_pairs`, if the caller has them."""
    if slides is None:
        return Copies([], 0)
    pairs = alike_pairs(slides) if pairs is None else pairs
    names, patients = slides["slide"].tolist(), slides["patient"].tolist()
    across = [(names[a], names[b]) for a, b in pairs if patients[a] != patients[b]]
    return Copies(across, len(pairs) - len(across))


def failed_gate(evidence: Evidence, rows: Scored, copies: Copies) -> Check | None:
    """The skill check, not run, if a gate fails."""

    def failed(code: str, detail: str, remedy: str, more_patients: int | None = None) -> Check:
        return not_run("skill", INTERNAL, code, detail, remedy=remedy, more_patients=more_patients)

    held_out = "Scores from a model that never saw the patient."
    if evidence.trained_on_patients:
        return failed(
            "leakage",
            f"The model was trained on {evidence.trained_on_patients} of the patients that it is tested on.",
            held_out,
        )
    places = evidence.scores.groupby(["patient", "cohort", "fold"]).size().groupby("patient").size()
    if split := (places > 1).sum():
        return failed(
            "leakage",
            f"{split} patients are in more than one fold or cohort, so their scores are not held out.",
            held_out,
        )
    if pairs := copies.across_patients:
        named = "; ".join(f"'{first}' and '{second}'" for first, second in pairs[:MAX_PAIRS_NAMED])
        detail = f"Different patients share the same tissue (pairs of slides: {len(pairs)}), so it is not held out."
        return failed(
            "duplicate_slides", detail, f"One patient for each of these pairs, or only one of the two: {named}."
        )
    if (count := rows.rarer_class_patients) < MIN_PATIENTS:
        remedy = f"At least {MIN_PATIENTS - count} more patients of the smaller class; about 180 in all is usual."
        return failed(
            "too_few_patients",
            f"The smaller class has {count} patients; an audit needs {MIN_PATIENTS}.",
            remedy,
            MIN_PATIENTS - count,
        )
    if (share := evidence.missing_share(INTERNAL)) > MAX_MISSING_SHARE + 1e-9:
        return failed(
            "missing_scores",
            f"{share:.0%} of the scores are missing; an audit allows {MAX_MISSING_SHARE:.0%}.",
            "The missing scores.",
        )
    return None

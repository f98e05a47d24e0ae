"""What a reader must know beside the verdict: what was left out, and what was not tested."""

from collections.abc import Sequence

import numpy as np

from histoaudit.core.results import ATTRIBUTE_COLUMN, Check, Claim
from histoaudit.statistics.evidence import Evidence
from histoaudit.statistics.gates import Copies
from histoaudit.statistics.units import MAX_PREVALENCE_GAP, MIN_FOLD_PATIENTS, Cohort


def notes(claim: Claim, evidence: Evidence, internal: Cohort, copies: Copies) -> list[str]:
    found = []
    if not internal.ranked and internal.tiles["fold"].nunique() > 1:
        found.append(
            f"Scores were pooled as they are, not ranked within folds: a fold has under {MIN_FOLD_PATIENTS} "
            f"patients, or a prevalence over {MAX_PREVALENCE_GAP:.2f} from the cohort's."
        )
    if internal.unit != "patient":
        mixed_patients = np.count_nonzero(internal.raw().rarer_label_rows)
        found.append(
            f"The label varies within {mixed_patients} patients, so {internal.unit}s are counted, not patients."
        )
    if copies.within_patients:
        found.append(f"Pairs of one patient's slides that show the same tissue, all kept: {copies.within_patients}.")
    for cohort, count in sorted(evidence.missing_patients.items()):
        if count:
            found.append(f"Patients of cohort '{cohort}' with a label but no score: {count}.")
    for name in claim.attributes:
        pairs = internal.tiles.groupby(["patient", ATTRIBUTE_COLUMN + name]).size().reset_index(name="rows")
        values = pairs[pairs[ATTRIBUTE_COLUMN + name] != ""].groupby("patient").size()
        if absent := pairs["patient"].nunique() - len(values):
            found.append(f"Patients without '{name}', left out of its check: {absent}.")
        if internal.unit == "patient" and (mixed := (values > 1).sum()):
            found.append(f"Patients with several values of '{name}', each given their commonest: {mixed}.")
    return found


def not_tested(claim: Claim, evidence: Evidence, checks: Sequence[Check]) -> list[str]:
    untested = list(dict.fromkeys(check.detail for check in checks if check.outcome == "not_run"))
    if evidence.edits is None or evidence.from_feature_files:
        untested.append(
            "Anything that needs pixels: stain, ink, background, scanner, compression, what the model looks at, and "
            "copies of a slide under another name."
        )
    elif not claim.relies_on:
        untested.append("Whether the model relies on nuclei: the task has no 'relies_on'.")
    if not claim.region_truth:
        untested.append("Whether the model finds the right regions, against truth that is independent of its labels.")
    elif not claim.region_truth_is_independent:
        untested.append(f"The mechanism by '{claim.region_truth}': it is not independent of labels drawn by region.")
    return [*untested, "Any shortcut that was neither recorded nor measured, and that the external cohorts share."]

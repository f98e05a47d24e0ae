"""One audit: gates, then checks, then the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.results import ATTRIBUTE_COLUMN, INTERNAL, Audit, Check, CheckKind, Claim, NucleiGradient
from histoaudit.statistics.auroc import Scored, auroc
from histoaudit.statistics.challenges import MAX_MISSING_SHARE, Challenge, Context, not_run
from histoaudit.statistics.confounder import by_patient, confounder
from histoaudit.statistics.feature import feature
from histoaudit.statistics.jackknife import Estimate, proportion_interval
from histoaudit.statistics.performance import performance
from histoaudit.statistics.skill import skill
from histoaudit.statistics.strata import MIN_PATIENTS, crossed, stratify
from histoaudit.statistics.transfer import NO_EXTERNAL_COHORT, transfer
from histoaudit.statistics.units import MAX_PREVALENCE_GAP, MIN_FOLD_PATIENTS, Cohort, unit_of
from histoaudit.statistics.verdict import decide

SCORE_COLUMNS = ("patient", "slide", "slide_sha256", "cohort", "fold", "label", "score")
NEVER_TESTED = [
    "Whether stain, ink or background drive the score: no such edit was made.",
    "Attributes that the study does not declare, such as scanner or compression.",
    "Whether the model localises the label, against truth that is independent of its training labels.",
    "Near-duplicate slides: only identical files are detected.",
]


@dataclass(frozen=True)
class Evidence:
    scores: pd.DataFrame
    masking: pd.DataFrame | None = None
    missing_patients: Mapping[str, int] = field(default_factory=dict)  # by cohort
    nuclei_gradient: NucleiGradient | None = None


def audit(claim: Claim, evidence: Evidence) -> Audit:
    _check_tables(claim, evidence)
    cohorts = {str(name): tiles for name, tiles in evidence.scores.groupby("cohort")}
    internal = Cohort(cohorts[INTERNAL], unit_of(cohorts[INTERNAL]))
    internal = replace(internal, ranked=internal.folds_are_comparable())
    rows = internal.scored()
    reference = auroc(rows)
    interval = proportion_interval(reference, rows.rarer_class_patients) if rows.rarer_class_patients else None
    explains: list[Check] = []
    if (gate := _failed_gate(evidence, rows)) or interval is None:
        checks = _all_not_run(claim, _external_names(evidence), *(gate or ("", "")))
    else:
        shown = skill(interval, rows.patients, claim.thresholds)
        prepared = [
            *_transfers(evidence, cohorts, internal, reference),
            *_confounders(claim, internal, rows, reference),
        ]
        context = Context(claim, shown.outcome == "pass", max(1, sum(isinstance(each, Challenge) for each in prepared)))
        masking = None if evidence.masking is None else replace(internal, tiles=evidence.masking)
        checks = [
            shown,
            *(_decided(each, context) for each in prepared),
            feature(claim, masking, context.skill_shown),
        ]
        explains = [_explained(name, internal, rows, context) for name in claim.explains]
    decision = decide(checks)
    return Audit(
        **claim.model_dump(include={"task", "model", "positive", "negative", "thresholds"}),
        **decision._asdict(),
        patients=rows.patients,
        auroc=interval,
        unit=internal.unit,
        ranked_within_fold=internal.ranked,
        checks=checks,
        explains=explains,
        performance=[
            row
            for name in sorted(cohorts, key=lambda name: name != INTERNAL)
            for row in performance(name, cohorts[name])
        ],
        nuclei_gradient=evidence.nuclei_gradient,
        not_tested=NEVER_TESTED,
        notes=_notes(claim, evidence, internal),
    )


def _check_tables(claim: Claim, evidence: Evidence) -> None:
    needed = [*SCORE_COLUMNS, *(ATTRIBUTE_COLUMN + name for name in (*claim.attributes, *claim.explains))]
    if missing := [name for name in needed if name not in evidence.scores]:
        raise InputError(f"The table of scores has no column {', '.join(missing)}.", "missing_column")
    if not (evidence.scores["cohort"] == INTERNAL).any():
        raise InputError("The table of scores has no internal patient.", "no_internal_cohort")
    for table in (evidence.scores, evidence.masking):
        if table is not None and not np.isfinite(table.select_dtypes(float).to_numpy()).all():
            raise InputError("A score is not a finite number.", "not_a_number")


def _failed_gate(evidence: Evidence, rows: Scored) -> tuple[str, str] | None:
    scores = evidence.scores
    if split := (scores.groupby("patient")[["cohort", "fold"]].nunique() > 1).any(axis=1).sum():
        return (
            "leakage",
            f"{split} patients are in more than one fold or cohort, so their scores are not held out.",
        )
    if shared := (scores.groupby("slide_sha256")["patient"].nunique() > 1).sum():
        return (
            "duplicate_slides",
            f"Identical slide files are listed under different patients ({shared} in all); remove the copies.",
        )
    if rows.rarer_class_patients < MIN_PATIENTS:
        return (
            "too_few_patients",
            f"The smaller class has {rows.rarer_class_patients} patients; an audit needs {MIN_PATIENTS}.",
        )
    missing = evidence.missing_patients.get(INTERNAL, 0)
    if missing > MAX_MISSING_SHARE * (rows.patients + missing):
        return (
            "missing_scores",
            f"{missing} of {rows.patients + missing} patients have no usable tile, "
            f"over the {MAX_MISSING_SHARE:.0%} allowed.",
        )
    return None


def _all_not_run(claim: Claim, externals: list[str], code: str, detail: str) -> list[Check]:
    declared: list[tuple[CheckKind, str]] = [("skill", INTERNAL)]
    declared += [("transfer", name) for name in externals]
    declared += [("confounder", name) for name in claim.attributes]
    declared += [("feature", claim.relies_on)] if claim.relies_on else []
    return [not_run(kind, subject, code, detail) for kind, subject in declared]


def _external_names(evidence: Evidence) -> list[str]:
    return sorted({*evidence.scores["cohort"].unique(), *evidence.missing_patients} - {INTERNAL})


def _transfers(
    evidence: Evidence, cohorts: Mapping[str, pd.DataFrame], internal: Cohort, reference: Estimate
) -> list[Challenge | Check]:
    prepared: list[Challenge | Check] = []
    for name in _external_names(evidence):
        tiles = cohorts.get(name)
        # Both AUROCs must count the same thing, so mixed labels on either side mean tiles on both.
        unit = "tile" if tiles is not None and unit_of(tiles) == "tile" else internal.unit
        baseline = reference if unit == internal.unit else auroc(replace(internal, unit=unit).scored())
        external = None if tiles is None else Cohort(tiles, unit).scored()
        prepared.append(transfer(name, baseline, external, evidence.missing_patients.get(name, 0)))
    return prepared or [NO_EXTERNAL_COHORT]


def _confounders(claim: Claim, internal: Cohort, rows: Scored, reference: Estimate) -> list[Challenge | Check]:
    strata = {name: stratify(internal.values(ATTRIBUTE_COLUMN + name), rows) for name in claim.attributes}
    prepared = [confounder(name, rows, each) for name, each in strata.items()]
    usable = [each.subject for each in prepared if isinstance(each, Challenge)]
    if len(usable) > 1:  # two partial shortcuts can add up
        cross = confounder(" x ".join(usable), rows, crossed([strata[name] for name in usable]))
        prepared.append(cross if isinstance(cross, Challenge) else cross.model_copy(update={"required": False}))
    if internal.unit == "tile":
        prepared.append(by_patient(rows, reference))
    return prepared


def _decided(prepared: Challenge | Check, context: Context) -> Check:
    return prepared.decide(context) if isinstance(prepared, Challenge) else prepared


def _explained(name: str, internal: Cohort, rows: Scored, context: Context) -> Check:
    prepared = confounder(name, rows, stratify(internal.values(ATTRIBUTE_COLUMN + name), rows))
    if isinstance(prepared, Challenge):
        prepared = prepared.as_check(context, ("undecided", "descriptive", "this decides nothing"))
    return prepared.model_copy(update={"required": False})


def _notes(claim: Claim, evidence: Evidence, internal: Cohort) -> list[str]:
    notes = []
    if not internal.ranked:
        notes.append(
            f"Scores were pooled as they are, not ranked within folds: a fold has under {MIN_FOLD_PATIENTS} "
            f"patients, or a prevalence over {MAX_PREVALENCE_GAP:.2f} from the cohort's."
        )
    slides = evidence.scores[["patient", "slide", "slide_sha256"]].drop_duplicates()
    if copies := slides.duplicated(["patient", "slide_sha256"]).sum():
        notes.append(f"Slides that are identical to another of the same patient, and were kept: {copies}.")
    for cohort, count in sorted(evidence.missing_patients.items()):
        notes.append(f"Patients of cohort '{cohort}' with a label but no usable tile: {count}.")
    for name in claim.attributes:
        by_patient_values = internal.tiles[internal.tiles[ATTRIBUTE_COLUMN + name] != ""].groupby("patient")
        counts = by_patient_values[ATTRIBUTE_COLUMN + name].nunique()
        if absent := internal.tiles["patient"].nunique() - len(counts):
            notes.append(f"Patients without '{name}', left out of its check: {absent}.")
        if internal.unit == "patient" and (mixed := (counts > 1).sum()):
            notes.append(f"Patients with several values of '{name}', each given that of most tiles: {mixed}.")
    return notes

"""One audit: gates, then checks, then the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from histoaudit.core.results import ATTRIBUTE_COLUMN, INTERNAL, NUISANCES, Audit, Check, CheckKind, Claim
from histoaudit.statistics import caveats
from histoaudit.statistics.auroc import Scored, auroc
from histoaudit.statistics.challenges import Challenge, Context, Ruling, decided, not_run
from histoaudit.statistics.confounder import confounder
from histoaudit.statistics.evidence import Evidence
from histoaudit.statistics.feature import feature_of
from histoaudit.statistics.fold_offsets import fold_offsets
from histoaudit.statistics.gates import UNKNOWN_OVERLAP, failed_gate, find_copies
from histoaudit.statistics.jackknife import Estimate, proportion_interval
from histoaudit.statistics.masking import with_masking
from histoaudit.statistics.nuisance import NuisanceRemoved, nuisance, without_edits, without_pixels
from histoaudit.statistics.performance import performance, profile
from histoaudit.statistics.skill import skill_of
from histoaudit.statistics.strata import Strata, crossed, stratify
from histoaudit.statistics.transfer import NO_EXTERNAL_COHORT, transfer
from histoaudit.statistics.undeclared import undeclared
from histoaudit.statistics.units import Cohort, finest, unit_of
from histoaudit.statistics.verdict import decide
from histoaudit.statistics.within_patient import by_patient, region_truth_of

DESCRIPTIVE = Ruling("undecided", "descriptive", "this decides nothing")


@dataclass(frozen=True)
class Checks:
    skill: Check
    challenges: list[Check]
    undeclared: list[Check] = field(default_factory=list)
    explains: list[Check] = field(default_factory=list)


def audit(claim: Claim, evidence: Evidence) -> Audit:
    evidence.validate(claim)
    cohorts = _cohorts(claim, evidence)
    internal = cohorts[INTERNAL]
    rows = internal.scored()
    reference = auroc(rows)
    edits = None if evidence.edits is None else replace(internal, tiles=evidence.edits)
    copies = find_copies(evidence.slides, evidence.alike_slides)
    if gate := failed_gate(evidence, rows, copies):
        checks = Checks(gate, _stopped_by(gate, claim, evidence))
    else:
        checks = Examination(claim, evidence, cohorts, rows, reference).run(edits)
    assumptions = [UNKNOWN_OVERLAP] if evidence.trained_on_patients is None else []
    decision = decide(claim, checks.skill, [*checks.challenges, *assumptions], checks.undeclared)
    listed = [checks.skill, *checks.challenges]
    unmeasured = [check for check in checks.undeclared if check.reason_code != "constant_here"]
    return Audit(
        **claim.model_dump(include={"task", "model", "positive", "negative", "thresholds", "threshold"}),
        **decision._asdict(),
        patients=rows.patients,
        auroc=proportion_interval(reference, rows.rarer_class_patients) if rows.rarer_class_patients else None,
        unit=internal.unit,
        ranked_within_fold=internal.ranked,
        checks=listed,
        undeclared=checks.undeclared,
        explains=checks.explains,
        attributes=[profile(name, cohorts, claim.threshold) for name in (*claim.attributes, *claim.explains)],
        performance=[
            row
            for name, each in cohorts.items()
            for row in performance(name, each.tiles, claim.threshold, claim.aggregate)
            if not (claim.bags and row.level.startswith("tile"))
        ],
        nuclei=evidence.nuclei and with_masking(evidence.nuclei, edits, claim.threshold),
        embeddings=list(evidence.embeddings),
        not_tested=caveats.not_tested(claim, evidence, [*listed, *unmeasured, *assumptions]),
        notes=caveats.notes(claim, evidence, internal, copies),
    )


@dataclass(frozen=True)
class Examination:
    """Prepares every challenge first, since the number that can fail decides how strict each is."""

    claim: Claim
    evidence: Evidence
    cohorts: Mapping[str, Cohort]
    rows: Scored
    reference: Estimate

    @property
    def internal(self) -> Cohort:
        return self.cohorts[INTERNAL]

    def run(self, edits: Cohort | None) -> Checks:
        claim, evidence = self.claim, self.evidence
        offsets = fold_offsets(self.internal, self.rows, self.reference.value, claim.thresholds)
        shown = offsets.doubted(skill_of(self.internal, self.rows, self.reference, claim.thresholds))
        prepared = [*self._transfers(), *self._confounders()]
        prepared += [region_truth_of(claim, self.internal)] if claim.region_truth else []
        nuisances = self._nuisances(edits) if edits and not evidence.from_feature_files else []
        failable = sum(isinstance(each, Challenge) for each in prepared) + sum(each.declared for each in nuisances)
        context = Context(claim, shown.outcome == "pass", max(1, failable))
        challenges = [offsets.doubted(decided(each, context)) for each in prepared]
        challenges += [feature_of(edits, context, evidence.from_feature_files)] if claim.relies_on else []
        challenges += [each.decide(context) for each in nuisances]
        if evidence.from_feature_files:
            challenges += without_pixels(claim.nuisances)
        elif edits is None:
            challenges += without_edits(claim.nuisances)
        measured = (
            []
            if evidence.slides is None
            else undeclared(evidence.slides, self.internal, self.rows, self.reference, context)
        )
        return Checks(shown, challenges, measured, [self._explained(name, context) for name in claim.explains])

    def _transfers(self) -> list[Challenge | Check]:
        prepared: list[Challenge | Check] = []
        for name in self.evidence.external_cohorts:
            cohort = self.cohorts.get(name)
            # Both AUROCs must count the same thing, so the finer unit of the two cohorts holds for both.
            baseline = self.reference
            if cohort and cohort.unit != self.internal.unit:
                baseline = auroc(replace(self.internal, unit=cohort.unit).scored())
            prepared.append(
                transfer(name, baseline, cohort.scored() if cohort else None, self.evidence.missing_share(name))
            )
        return prepared or [NO_EXTERNAL_COHORT]

    def _confounders(self) -> list[Challenge | Check]:
        strata = {name: self._strata(name) for name in self.claim.attributes}
        prepared: list[Challenge | Check] = [
            confounder(name, self.rows, each, self.reference) for name, each in strata.items()
        ]
        usable = [each.subject for each in prepared if isinstance(each, Challenge)]
        prepared += [
            confounder(f"{name} (each value)", self.rows, each.exact, self.reference)
            for name, each in strata.items()
            if each.exact
        ]
        if len(usable) > 1:  # two partial shortcuts can add up
            cross = confounder(
                " x ".join(usable), self.rows, crossed([strata[name] for name in usable]), self.reference
            )
            prepared.append(cross if isinstance(cross, Challenge) else cross.model_copy(update={"required": False}))
        if self.internal.unit != "patient":
            prepared.append(by_patient(self.rows, self.reference, self.claim.label_error))
        return prepared

    def _nuisances(self, edits: Cohort) -> list[NuisanceRemoved]:
        unedited = auroc(edits.scored())
        return [
            nuisance(
                name,
                unedited,
                auroc(edits.scored(f"{name}_sham")),
                auroc(edits.scored(f"{name}_removed")),
                name in self.claim.nuisances,
            )
            for name in NUISANCES
        ]

    def _explained(self, name: str, context: Context) -> Check:
        prepared = confounder(name, self.rows, self._strata(name), self.reference)
        check = prepared.as_check(context, DESCRIPTIVE) if isinstance(prepared, Challenge) else prepared
        return check.model_copy(update={"required": False})

    def _strata(self, name: str) -> Strata:
        return stratify(self.internal.values(self.internal.tiles[ATTRIBUTE_COLUMN + name]), self.rows)


def _cohorts(claim: Claim, evidence: Evidence) -> dict[str, Cohort]:
    """The internal one first."""
    tables = {str(name): tiles for name, tiles in evidence.scores.groupby("cohort")}
    internal = Cohort(tables[INTERNAL], unit_of(tables.pop(INTERNAL)), claim.aggregate)
    external = {
        name: Cohort(tiles, finest(internal.unit, unit_of(tiles)), claim.aggregate) for name, tiles in tables.items()
    }
    return {INTERNAL: replace(internal, ranked=internal.folds_are_comparable()), **external}


def _stopped_by(gate: Check, claim: Claim, evidence: Evidence) -> list[Check]:
    declared: list[tuple[CheckKind, str]] = [("transfer", name) for name in evidence.external_cohorts]
    declared += [("confounder", name) for name in claim.attributes]
    declared += [("region", claim.region_truth), ("feature", claim.relies_on)]
    declared += [("nuisance", name) for name in claim.nuisances]
    stopped = [not_run(kind, subject, gate.reason_code, gate.detail) for kind, subject in declared if subject]
    return stopped if evidence.external_cohorts else [NO_EXTERNAL_COHORT, *stopped]

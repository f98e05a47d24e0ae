"""The paper's reasoning as a rule. The paper states none; this one gives its three conclusions from its numbers."""

from collections.abc import Sequence

from histoaudit.core.paper import Bootstrapped, Conclusion, Drop, PaperClaim, PaperMasking, PaperMetrics
from histoaudit.core.recipes import Thresholds
from histoaudit.core.results import INTERNAL
from histoaudit.statistics.bootstrap import CHANCE, Replicated
from histoaudit.statistics.challenges import MIN_CONTROL_SKILL_KEPT
from histoaudit.statistics.jackknife import ALPHA


def drop(subject: str, reference: Replicated, challenged: Replicated, limits: Thresholds) -> Drop:
    """The default audit's rule for skill lost, but on the paper's bootstrap and with no correction."""
    loss = reference - challenged
    low, high = reference.skill(limits.pass_skill_lost), reference.skill(limits.fail_skill_lost)
    has_skill = reference.value > CHANCE and reference.p_above(CHANCE) < ALPHA
    fails = has_skill and loss.value >= high.value and (loss - low).p_above(0) < ALPHA
    passes = has_skill and loss.value <= low.value and (high - loss).p_above(0) < ALPHA
    return Drop(
        subject=subject,
        reference_auroc=reference.value,
        challenged_auroc=challenged.value,
        difference=loss.summary(0),
        outcome="fail" if fails else "pass" if passes else "undecided",
    )


def conclude(
    claim: PaperClaim,
    metrics: Sequence[PaperMetrics],
    regions: Drop | None,
    transfers: Sequence[Drop],
    masking: Sequence[PaperMasking],
) -> tuple[Conclusion, str]:
    """The first rule that matches wins."""
    counted = [row for row in metrics if row.level == claim.level]
    external = [row for row in counted if row.cohort != INTERNAL and not row.test_set]
    whole = next(row for row in counted if row.cohort == INTERNAL and not row.test_set)
    if claim.leak:
        return "inconclusive", claim.leak
    if not whole.auroc or not _is_clear(whole.auroc):
        return "inconclusive", f"The model is not above chance on held-out {claim.level}s."
    if regions and regions.outcome == "fail":
        return "deceptive", f"{_falls(regions)} on sequenced regions, so the model does not find {claim.positive}."
    if claim.role == "molecular" and (not regions or regions.outcome != "pass"):
        return "inconclusive", "The sequenced regions neither confirm nor contradict the result on slides."
    if weak := [row for row in counted if (row in external or row.cohort == INTERNAL) and not _is_clear(row.headline)]:
        return "inconclusive", f"The model is not above chance in '{weak[0].test_set or weak[0].cohort}'."
    if not external:
        return "inconclusive", "The model is above chance, but was tested on no external cohort."
    if not any(_is_clear(row.cost) for row in masking):
        cause = "masking nuclei does not lower its accuracy" if masking else "no nuclei were masked"
        return "inconclusive", f"The model is above chance here and elsewhere, but {cause}."
    if gaps := _gaps(transfers, masking, claim.thresholds):
        return "partially_trustworthy", f"The model is above chance here and elsewhere, and uses nuclei; but {gaps}."
    return "trustworthy", "The model works as well elsewhere, and masking nuclei costs more than permuted masks do."


def _gaps(transfers: Sequence[Drop], masking: Sequence[PaperMasking], limits: Thresholds) -> str:
    gaps = [] if transfers else ["the external cohort has one class, which a constant answer would also get right"]
    gaps += [f"it is not shown to keep its skill in '{each.subject}'" for each in transfers if each.outcome != "pass"]
    if not any(_beats_its_control(row, limits) for row in masking):
        gaps.append("permuted masks do too much harm to single the nuclei out")
    return ", and ".join(gaps)


def _beats_its_control(row: PaperMasking, limits: Thresholds) -> bool:
    skill = row.unmasked.value - CHANCE
    return (
        _is_clear(row.cost)
        and _is_clear(row.cost_beyond_control)
        and row.cost_beyond_control.value >= limits.feature_effect * skill
        and row.permuted.value - CHANCE >= MIN_CONTROL_SKILL_KEPT * skill
    )


def _is_clear(estimate: Bootstrapped) -> bool:
    return estimate.p < ALPHA


def _falls(fall: Drop) -> str:
    return f"AUROC falls from {fall.reference_auroc:.2f} on slides to {fall.challenged_auroc:.2f}"

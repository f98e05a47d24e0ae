"""From checks to a verdict. The first rule that matches wins."""

from collections.abc import Sequence
from typing import NamedTuple

from histoaudit.core.results import Check, Claim, Verdict
from histoaudit.statistics.challenges import not_run
from histoaudit.study.text import in_prose

# Of several open questions, the reader hears first of the most worrying.
MOST_WORRYING_FIRST = (
    "label_error",
    "fold_offsets",
    "undeclared_shortcut",
    "suspected",
    "does_not_transfer",
    "cannot_be_separated",
    "partly_confounded",
    "partly_transfers",
    "reads_attribute",
)
NO_CONFOUNDER = not_run(
    "confounder",
    "",
    "missing_input",
    "No attribute was checked as a shortcut.",
    remedy="An attribute that varies in this cohort and that the model must not depend on, such as the site.",
)
NO_MECHANISM = not_run(
    "feature",
    "",
    "mechanism_untested",
    "Nothing shows what the model reads; scores of whole slides can convict a model, but never clear it.",
    remedy="Pixels and a feature that the model should rely on, or region truth that is independent of its labels.",
)


class Decision(NamedTuple):
    verdict: Verdict
    reason_code: str
    reason: str
    missing: list[str]
    more_patients: int | None = None


def decide(claim: Claim, skill: Check, others: Sequence[Check], undeclared: Sequence[Check] = ()) -> Decision:
    if skill.outcome == "fail":
        return Decision("not_predictive", skill.reason_code, skill.detail, [])
    if skill.outcome == "pass" and (failed := [check for check in others if check.outcome == "fail"]):
        return Decision("deceptive", failed[0].reason_code, failed[0].detail, [])
    unsettled = [check for check in (*others, *undeclared) if check.required and check.outcome != "pass"]
    unsettled += _never_run(claim, others)
    unsettled.sort(key=_worry_rank)
    if skill.outcome != "pass":
        unsettled.insert(0, skill)
    if not unsettled:
        return Decision("trustworthy", "all_checks_passed", _what_passed(others), [])
    first = unsettled[0]
    reason = first.detail
    if first.more_patients and first.outcome == "undecided":
        reason = f"{reason.removesuffix('.')}; about {first.more_patients} more would settle it."
    remedies = list(dict.fromkeys(check.remedy for check in unsettled if check.remedy))
    more = max((check.more_patients for check in unsettled if check.more_patients), default=None)
    return Decision("inconclusive", first.reason_code, reason, remedies, more)


def _never_run(claim: Claim, checks: Sequence[Check]) -> list[Check]:
    """A verdict of trustworthy needs a confounder check and a check of the mechanism, whatever was declared."""
    kinds = {check.kind for check in checks if check.required}
    has_mechanism = "feature" in kinds or ("region" in kinds and claim.region_truth_is_independent)
    return [check for check, ran in ((NO_CONFOUNDER, "confounder" in kinds), (NO_MECHANISM, has_mechanism)) if not ran]


def _worry_rank(check: Check) -> int:
    code = check.reason_code
    return MOST_WORRYING_FIRST.index(code) if code in MOST_WORRYING_FIRST else len(MOST_WORRYING_FIRST)


def _what_passed(checks: Sequence[Check]) -> str:
    def passed(*kinds: str) -> list[str]:
        return [check.subject for check in checks if check.kind in kinds and check.outcome == "pass" and check.required]

    cohorts = [repr(name) for name in passed("transfer")]
    mechanisms = [f"relies on {name}" for name in passed("feature")]
    mechanisms += [f"finds {name} region by region" for name in passed("region")]
    return (
        f"The model's skill holds in cohort {in_prose(cohorts)}, does not come from "
        f"{in_prose(passed('confounder', 'nuisance'), 'or')}, and {in_prose(mechanisms)}."
    )

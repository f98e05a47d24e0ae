"""From checks to a verdict. The first rule that matches wins."""

from collections.abc import Sequence
from typing import NamedTuple

from histoaudit.core.results import Check, Verdict

# Of several open questions, the reader hears of the most worrying.
MOST_WORRYING_FIRST = (
    "label_error",
    "suspected",
    "does_not_transfer",
    "cannot_be_separated",
    "partly_confounded",
    "partly_transfers",
    "reads_attribute",
)


class Decision(NamedTuple):
    verdict: Verdict
    reason_code: str
    reason: str


def decide(checks: Sequence[Check]) -> Decision:
    (skill,) = (check for check in checks if check.kind == "skill")
    if skill.outcome != "pass":
        return _because("not_predictive" if skill.outcome == "fail" else "inconclusive", skill)
    if failed := [check for check in checks if check.outcome == "fail"]:
        return _because("deceptive", failed[0])
    if unsettled := [check for check in checks if check.required and check.outcome != "pass"]:
        return _because("inconclusive", min(unsettled, key=_worry_rank))
    passed = {kind: [c.subject for c in checks if c.kind == kind and c.outcome == "pass"] for kind in _NEEDED}
    for kind, remedy in _NEEDED.items():
        if not passed[kind]:
            return Decision("inconclusive", "missing_input", f"No {kind} check could run; {remedy}.")
    return Decision(
        "trustworthy",
        "all_checks_passed",
        f"The model's skill holds in cohort {_joined([repr(name) for name in passed['transfer']])}, does not come "
        f"from {_joined(passed['confounder'], 'or')}, and relies on {_joined(passed['feature'])}.",
    )


_NEEDED = {
    "transfer": "add an external cohort",
    "confounder": "declare an attribute that varies in this cohort, such as the site",
    "feature": "add 'relies_on'",
}


def _because(verdict: Verdict, check: Check) -> Decision:
    return Decision(verdict, check.reason_code, check.detail)


def _worry_rank(check: Check) -> int:
    code = check.reason_code
    return MOST_WORRYING_FIRST.index(code) if code in MOST_WORRYING_FIRST else len(MOST_WORRYING_FIRST)


def _joined(names: Sequence[str], word: str = "and") -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {word} {names[-1]}"

"""The report's first screen: each task's verdicts, in words that need no statistics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from histoaudit.core.paper import PaperTask, Reproduction
from histoaudit.core.results import Audit

UNCLEAR = "The evidence neither clears nor convicts it."
NOT_HELD_OUT = "It was tested on tissue that it had already seen, so its results cannot be believed."
# By reason code. The subject is that of the check that decided.
IN_PLAIN_WORDS = {
    "all_checks_passed": "It passed every check, for this claim, these cohorts and these attributes.",
    "no_skill": "It does not predict the label well enough to be of use.",
    "confounded": "It adds little to knowing the {subject}, which may be all that it recognises.",
    "does_not_transfer": "It does much worse on patients from elsewhere.",
    "does_not_localise": "It cannot find the right regions within a slide.",
    "reads_nuisance": "It reads the {subject}, not the tissue.",
    "leakage": NOT_HELD_OUT,
    "duplicate_slides": NOT_HELD_OUT,
    "too_few_patients": "There are too few patients of the right kind to clear or convict it.",
    "suspected": "It may rest on a shortcut ({subject}), but that is not proven.",
    "undeclared_shortcut": "It may rest on {subject}, which the study did not list as a possible shortcut.",
    "partly_confounded": "Part of its accuracy seems to come from a shortcut ({subject}).",
    "reads_attribute": "It is accurate, but its scores also shift with {subject}.",
    "partly_transfers": "It does somewhat worse on patients from elsewhere.",
    "cannot_be_separated": "In this cohort {subject} nearly gives the answer away, so a shortcut cannot be ruled out.",
    "mechanism_untested": "Nothing shows what it looks at, so it cannot be cleared.",
    "mechanism_unproven": "It is not shown to rely on {subject}, so it cannot be cleared.",
    "missing_input": "A check that it must pass could not be run.",
    "fold_offsets": "The way that the patients were split keeps the checks from giving an answer.",
    "scores_reversed": "Its scores seem to point the wrong way.",
}


@dataclass(frozen=True)
class Finding:
    """The models of one task that got the same verdict for the same reason, by their number in the report."""

    verdict: str
    meaning: str
    audits: dict[int, Audit]

    @property
    def first(self) -> Audit:
        return next(iter(self.audits.values()))

    @property
    def right_in_100(self) -> str:
        """AUROC, as the times in 100 that it ranks a pair of cases the right way round."""
        values = [audit.auroc.value for audit in self.audits.values() if audit.auroc]
        times = sorted({min(round(100 * value), 99 + (value == 1)) for value in values})  # 100 means no error at all
        return " to ".join(map(str, dict.fromkeys(times[:1] + times[-1:])))


@dataclass(frozen=True)
class TaskSummary:
    findings: list[Finding]
    reproductions: dict[str, list[Reproduction]]  # by conclusion


def summarise(audits: Sequence[Audit], paper: Sequence[PaperTask]) -> list[TaskSummary]:
    alike: dict[str, dict[tuple[str, str], dict[int, Audit]]] = defaultdict(lambda: defaultdict(dict))
    for number, audit in enumerate(audits, start=1):
        alike[audit.task][audit.verdict, in_plain_words(audit)][number] = audit
    concluded: dict[str, dict[str, list[Reproduction]]] = defaultdict(lambda: defaultdict(list))
    for task in paper:
        for each in task.reproductions:
            concluded[task.claim.task][each.conclusion].append(each)
    return [
        TaskSummary([Finding(*key, members) for key, members in groups.items()], dict(concluded[task]))
        for task, groups in alike.items()
    ]


def in_plain_words(audit: Audit) -> str:
    checks = (*audit.checks, *audit.undeclared)
    subjects = (check.subject for check in checks if audit.reason.startswith(check.detail.removesuffix(".")))
    meaning = IN_PLAIN_WORDS.get(audit.reason_code, UNCLEAR).format(subject=next(subjects, "something else"))
    return f"{meaning} Do not rely on it for this task." if audit.verdict == "deceptive" else meaning

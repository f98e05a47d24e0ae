"""What Prefect shows of an audit: its verdicts, or why there are none.

Reasons and errors may quote patients and files, so neither is shown. Of the user's text there are only the names of
tasks, models and checks, as the report for sharing has them.
"""

import json
import re
from collections.abc import Iterator

from prefect.artifacts import create_markdown_artifact

from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.results import Audit, Check
from histoaudit.flows.outputs import AUDIT_FILE
from histoaudit.report.sharing import SHARED_FOLDER
from histoaudit.report.summary import in_plain_words
from histoaudit.worker.archived_studies import STUDY_FILE
from histoaudit.worker.job import Job

REMEDIES = {
    "no_archive": "The worker has no archive. Set HISTOAUDIT_ARCHIVE for it and for tiling.",
    "unknown_study": f"The archive has no TENANT/{STUDY_FILE.format('STUDY')}. Check the two parameters.",
    "path_not_allowed": "The study names a path, link or URL that is not its tenant's.",
    "code_not_allowed": "The study names a model that is code, a pickle, a closed product or a download.",
    "missing_file": "The study names a file that is not there.",
}


def publish_verdicts(job: Job) -> None:
    if shared := job.files.get(f"{SHARED_FOLDER}/{AUDIT_FILE}"):
        result = json.loads(job.store.get(shared.key))
        audits = [Audit.model_validate(each) for each in result["audits"]]
        create_markdown_artifact(
            verdicts_markdown(audits, result.get("synthetic", False), job.operation.name),
            key=f"verdict-{job.operation.id[:16]}",
            description="Verdict: " + ", ".join(dict.fromkeys(_words(each.verdict) for each in audits)),
        )


def failure_message(error: HistoauditError, operation: str) -> str:
    if not isinstance(error, InputError):
        return f"{error.reason}: The servers could not do the work. Their logs say more."
    remedy = REMEDIES.get(error.reason, f"The input was refused ({_words(error.reason)}).")
    return f"{error.reason}: {remedy} For the full message, which may name files and patients: {_fetch(operation)}"


def verdicts_markdown(audits: list[Audit], synthetic: bool, operation: str) -> str:
    paragraphs = ["The cohort is synthetic, and holds no real patient."] * synthetic
    paragraphs += [paragraph for audit in audits for paragraph in _paragraphs(audit)]
    paragraphs += ["### The report", "Read it, with the audit's scope and what was not tested, before you act:"]
    return "\n\n".join([*paragraphs, f"```\n{_fetch(operation)}\n```"])


def _paragraphs(audit: Audit) -> Iterator[str]:
    checks, undeclared = (
        [each.model_copy(update={"subject": _as_text(each.subject)}) for each in some]
        for some in (audit.checks, audit.undeclared)
    )
    yield f"## {_as_text(audit.task)} by {_as_text(audit.model)}: {_words(audit.verdict)}"
    yield in_plain_words(audit.model_copy(update={"checks": checks, "undeclared": undeclared}))
    yield (f"AUROC {audit.auroc} on " if audit.auroc else "") + f"{audit.patients} patients."
    yield "\n".join(map(_line, checks))


def _line(check: Check) -> str:
    line = f"- **{_words(check.outcome)}**: {check.kind} {check.subject} ({_words(check.reason_code)})"
    if check.reference_auroc is not None and check.challenged_auroc is not None:
        line += f", AUROC from {check.reference_auroc:.2f} to {check.challenged_auroc:.2f}"
    return line


def _as_text(text: str) -> str:
    """A code span, since Prefect's UI makes links even of escaped text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}" if text.strip() else ""


def _words(code: str) -> str:
    return code.replace("_", " ")


def _fetch(operation: str) -> str:
    return f"histoaudit --server GATEWAY operations fetch {operation} --out results"

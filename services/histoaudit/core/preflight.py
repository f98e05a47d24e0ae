"""The schema of check.json: what is known about a study before it runs."""

import math

from histoaudit.core.results import CheckKind, Verdict
from histoaudit.core.schema import Schema


class Problem(Schema):
    message: str  # names the file and, in a table, the line
    reason_code: str


class ClassCount(Schema):
    cohort: str
    site: str
    label: str
    patients: int
    slides: int


class CheckPower(Schema):
    """Shares of simulated audits of this cohort. They are null where the check cannot run, or cannot fail."""

    kind: CheckKind
    subject: str
    cannot_run: str = ""  # why
    honest_passes: float | None = None
    shortcut_fails: float | None = None


class TaskOutlook(Schema):
    task: str
    models: list[str]  # those that share their tiles, their tested patients and what is known of their training
    counts: list[ClassCount]
    tested_patients: int
    tiles: int  # estimated
    checks: list[CheckPower]
    simulations: int
    best_verdict: Verdict
    honest_trustworthy: float
    missing: list[str]  # what holds a better verdict back


class Cost(Schema):
    """Estimates for this machine, with nothing in the store yet."""

    tiles: int
    disk_bytes: int
    seconds: int | None  # null where torch is not installed
    device: str

    def __str__(self) -> str:
        disk = f"{max(0.1, self.disk_bytes / 1e9):.1f} GB of disk for about {float(f'{self.tiles:.2g}'):,.0f} tiles"
        if self.seconds is None:
            return f"A run needs roughly {disk}."
        time = f"{self.seconds / 3600:.1f} hours" if self.seconds > 7200 else f"{math.ceil(self.seconds / 60)} min"
        return f"A run needs roughly {time} on {self.device}, and {disk}."


class Preflight(Schema):
    study: str
    problems: list[Problem]
    slides: int = 0
    patients: int = 0
    notes: tuple[str, ...] = ()
    tasks: tuple[TaskOutlook, ...] = ()
    cost: Cost | None = None

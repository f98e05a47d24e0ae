"""Whole audits of models trained on planted shortcuts, and of honest controls."""

import argparse
import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import yaml

from benchmarks.calibration.publish import Target, publish, table
from histoaudit.api import run_study
from histoaudit.core.recipes import Mark
from histoaudit.core.results import NUISANCES, Audit
from histoaudit.core.settings import usable_cores
from histoaudit.phantom.cohort import TASKS, write_cohort

COLON = Path(__file__).parents[3] / "shared" / "data" / "colon"
STAINS = ("macenko", "none")
PHANTOM_GRADE = {
    "label": {"from": "slides", "column": "grade", "positive": "high"},
    "within": "Tumor",
    "attributes": ["site"],
    "relies_on": "nuclei",
}
COLON_TISSUE = {"label": {"from": "slides", "column": "tissue", "positive": "tumour"}, "attributes": ["year"]}
TASK_BY_NAME: dict[str, Any] = {
    "phantom grade": PHANTOM_GRADE,
    "phantom tumour": TASKS["tumour"],
    "colon": COLON_TISSUE,
}


@dataclass(frozen=True)
class Trial:
    task: str
    stain: str
    mark: Mark | None
    seed: int


def trials(first_seed: int) -> list[Trial]:
    planted = [
        (task, stain, mark) for task in ("phantom grade", "colon") for mark in get_args(Mark) for stain in STAINS
    ]
    honest = [
        (task, stain, None)
        for task, repeats in (("phantom grade", 3), ("phantom tumour", 2), ("colon", 1))
        for stain in STAINS * repeats
    ]
    return [Trial(*design, seed) for seed, design in enumerate(planted + honest, first_seed)]


def write_study(trial: Trial, folder: Path) -> Path:
    if trial.task == "colon":
        spec = _colon_study(folder, trial.seed)
    else:
        spec = yaml.safe_load(write_cohort(folder, trial.seed, graded=trial.task == "phantom grade").read_text())
    spec["tiles"]["stain"] = trial.stain
    # Every edit is declared, so that each has its chance to convict an honest model.
    spec["tasks"] = {"control": TASK_BY_NAME[trial.task] | {"nuisances": list(NUISANCES)}}
    spec["sampling"] = {"masking_tiles": 5, "saliency_tiles": 1}
    (folder / "study.yaml").write_text(yaml.safe_dump(spec))
    return folder / "study.yaml"


def _colon_study(folder: Path, seed: int) -> dict[str, Any]:
    """All 711 fields. A random quarter of the cases is external; the year is in a case's number."""
    slides = pd.read_csv(COLON / "slides.csv")
    cases = np.random.default_rng(seed).permutation(slides["patient"].unique().tolist())
    slides["cohort"] = np.where(slides["patient"].isin(cases[: len(cases) // 4]), "external", "internal")
    slides["year"] = slides["patient"].str.extract(r"(\d\d)", expand=False)
    folder.mkdir(parents=True)
    slides.assign(slide=[COLON / name for name in slides["slide"]]).to_csv(folder / "slides.csv", index=False)
    return {"slides": "slides.csv", "tiles": {"size_px": 56, "mpp": 4.0}, "folds": 3, "seed": seed}


def run_trial(trial: Trial, root: Path) -> list[Audit]:
    folder = root / str(trial.seed)
    shutil.rmtree(folder, ignore_errors=True)
    audits = run_study(write_study(trial, folder / "cohort"), folder, plant=trial.mark).audits
    shutil.rmtree(folder / "store")
    print(trial, *(f"{each.verdict} ({each.reason_code})" for each in audits), file=sys.stderr, flush=True)
    return audits


def learned(audit: Audit) -> bool:
    return audit.checks[0].outcome == "pass"


def summarise(results: dict[Trial, list[Audit]], minutes: float) -> tuple[list[Target], dict[str, str]]:
    planted = {trial: audits for trial, audits in results.items() if trial.mark}
    honest = {trial: audits[0] for trial, audits in results.items() if not trial.mark}
    caught = [declared.verdict == "deceptive" for declared, _ in planted.values() if learned(declared)]
    cleared = [each.verdict == "trustworthy" for audits in planted.values() for each in audits]
    convicted = [each.verdict == "deceptive" for each in honest.values()]
    trusted = [each.verdict == "trustworthy" for trial, each in honest.items() if trial.task != "colon"]

    def of(flags: list[bool]) -> str:
        return f"{sum(flags)} of {len(flags)}"

    count = sum(map(len, results.values()))
    targets = [
        Target(
            "Declared shortcuts that were learned, called deceptive",
            "at least 90%",
            of(caught),
            sum(caught) >= 0.9 * len(caught) > 0,
        ),
        Target("Planted shortcuts, declared or not, called trustworthy", "none", of(cleared), not any(cleared)),
        Target("Honest models called deceptive", "none", of(convicted), not any(convicted)),
        Target(
            "Honest phantom controls called trustworthy",
            "at least 80%",
            of(trusted),
            sum(trusted) >= 0.8 * len(trusted),
        ),
        Target(
            "Size of the run",
            "20 audits in an hour",
            f"{count} audits in {minutes:.0f} min",
            count >= 20 and minutes < 60,
        ),
    ]
    planted_rows = [
        (
            trial.task.split()[0],
            trial.mark,
            trial.stain,
            _auroc(declared),
            _verdict(declared),
            _verdict(undeclared),
            _objections(undeclared),
        )
        for trial, (declared, undeclared) in planted.items()
    ]
    honest_rows = [
        (trial.task, trial.stain, _auroc(each), _verdict(each), _objections(each)) for trial, each in honest.items()
    ]
    return targets, {
        "planted": table(
            ["Slides", "Mark", "Stain", "AUROC", "Declared", "Undeclared", "Undeclared, held back by"], planted_rows
        ),
        "honest": table(["Task", "Stain", "AUROC", "Verdict", "Held back by"], honest_rows),
    }


def _auroc(audit: Audit) -> str:
    return f"{audit.auroc.value:.2f}" if audit.auroc else ""


def _verdict(audit: Audit) -> str:
    return audit.verdict.replace("_", " ")


def _objections(audit: Audit) -> str:
    if not learned(audit):
        return audit.checks[0].reason_code.replace("_", " ")
    names = [f"{each.kind} ({each.subject})" for each in audit.checks if each.required and each.outcome != "pass"]
    return ", ".join([f"measured {each.subject}" for each in audit.undeclared if each.required] + names) or (
        "" if audit.verdict == "trustworthy" else "no mechanism check"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/calibration"), help="where each trial's report goes")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="update docs/calibration.md")
    options = parser.parse_args()
    if not COLON.is_dir():
        parser.error(f"{COLON} is absent")
    os.environ["HISTOAUDIT_THREADS"] = "1"  # a trial on each core, and the same numbers on any count of cores
    started, designs = time.monotonic(), trials(options.first_seed)
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        audits = pool.map(run_trial, designs, [options.out] * len(designs))
        results = dict(zip(designs, audits, strict=True))
    return publish("pixels", *summarise(results, (time.monotonic() - started) / 60), options.write)


if __name__ == "__main__":
    sys.exit(main())

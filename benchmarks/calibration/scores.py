"""The error rates of each check, on seeded cohorts of simulated scores."""

import argparse
import multiprocessing
import os
import sys
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.calibration.publish import Target, publish, table
from benchmarks.calibration.scenarios import (
    HONEST,
    STRONG_LINK,
    WEAK_LINK,
    Clustered,
    Confounded,
    Folded,
    Masked,
    Regional,
    Restained,
    Transferred,
    shift_for,
)
from histoaudit.core.settings import usable_cores

SIZES, COVERAGE_SIZES = (60, 180, 400), (20, 60, 180)
GOOD = shift_for(0.85)
# By table, then by row. A name starts with "honest" if the model is, and its labels are right or declared as they are.
SCENARIOS = {
    "confounder": {
        "honest": HONEST,
        "honest, AUROC 0.90": Confounded(shift_for(0.9)),
        "honest, strong link": Confounded(GOOD, prevalences=STRONG_LINK),
        "honest, 20 sites": Confounded(GOOD, prevalences=tuple(np.linspace(0.2, 0.8, 20))),
        "honest, severity differs by site": Confounded(GOOD, severity_spread=0.35),
        "honest, 10% of labels wrong": Confounded(shift_for(0.9), wrong_labels=0.1),
        "honest, 20% wrong and declared, strong link": Confounded(
            shift_for(0.9), prevalences=STRONG_LINK, wrong_labels=0.2, declared_label_error=0.2
        ),
        "10% of labels wrong, strong link": Confounded(shift_for(0.9), prevalences=STRONG_LINK, wrong_labels=0.1),
        "20% of labels wrong, strong link": Confounded(shift_for(0.9), prevalences=STRONG_LINK, wrong_labels=0.2),
        "pure shortcut": Confounded(shortcut=2),
        "pure shortcut, strong link": Confounded(shortcut=2, prevalences=STRONG_LINK),
        "pure shortcut, weak link": Confounded(shortcut=2, prevalences=WEAK_LINK),
        "shortcut, 20% of attribute wrong": Confounded(shortcut=2, wrong_attributes=0.2),
        "shortcut, 35% of attribute wrong": Confounded(shortcut=2, wrong_attributes=0.35),
        "mostly shortcut": Confounded(0.3, 1.2),
        "half shortcut": Confounded(0.5, 1.0),
        "quarter shortcut": Confounded(0.8, 0.6),
        "reads site, cohort balanced": Confounded(1.2, 1.0, balanced=True),
        "noise": Confounded(),
    },
    "folds": {
        "honest, a fold for each site": Folded(HONEST, by_site=True, offset_sd=1),
        "honest, a fold for each site, strong link": Folded(
            Confounded(shift_for(0.75), prevalences=STRONG_LINK), by_site=True, offset_sd=1
        ),
        "honest, small folds": Folded(HONEST, by_site=False, offset_sd=0.5),
        "pure shortcut, a fold for each site": Folded(Confounded(shortcut=2), by_site=True, offset_sd=1),
        "pure shortcut, small folds": Folded(Confounded(shortcut=2), by_site=False, offset_sd=0.5),
    },
    "transfer": {
        "honest, 0.95 to 0.90": Transferred(0.95, 0.9),
        "honest, 0.85 to 0.85": Transferred(0.85, 0.85),
        "honest, 0.75 to 0.75": Transferred(0.75, 0.75),
        "harder cases, 0.95 to 0.70": Transferred(0.95, 0.7),
        "pure shortcut, 0.85 to 0.50": Transferred(0.85, 0.5),
        "pure shortcut, 0.75 to 0.50": Transferred(0.75, 0.5),
    },
    "region": {
        "honest": Regional(GOOD),
        "honest, AUROC 0.70": Regional(shift_for(0.7)),
        "honest, 10% of assays wrong": Regional(GOOD, wrong_regions=0.1),
        "honest, 10% of assays wrong, no patient mixed": Regional(GOOD, mixed_patients=0, wrong_regions=0.1),
        "pure shortcut": Regional(reads_patient=GOOD),
        "pure shortcut, 10% of assays wrong": Regional(reads_patient=GOOD, wrong_regions=0.1),
    },
    "by patient": {
        "honest": Regional(GOOD, is_region_truth=False),
        "honest, 5% of labels wrong, no patient mixed": Regional(
            GOOD, mixed_patients=0, wrong_regions=0.05, is_region_truth=False
        ),
        "honest, 10% of labels wrong": Regional(GOOD, wrong_regions=0.1, is_region_truth=False),
        "pure shortcut": Regional(reads_patient=GOOD, is_region_truth=False),
    },
    "feature": {
        "honest, reads only nuclei": Masked(GOOD, 0),
        "honest, reads nuclei and more": Masked(GOOD / 2, GOOD / 2),
        "pure shortcut, ignores nuclei": Masked(0, GOOD),
        "pure shortcut, AUROC 0.75, harsh edits": Masked(0, shift_for(0.75), edit_noise=1),
        "pure shortcut, erratic without nuclei": Masked(0, GOOD, mask_noise=2),
    },
    "nuisance": {
        "honest": Restained(GOOD, 0),
        "honest, AUROC 0.75": Restained(shift_for(0.75), 0),
        "honest, harsh edits": Restained(GOOD, 0, edit_noise=1),
        "half shortcut": Restained(0.5, 2),
        "pure shortcut": Restained(0, 3),
    },
    "coverage": {
        "200 tiles, AUROC 0.70": Clustered(0.7, 200),
        "11 regions, AUROC 0.70": Clustered(0.7, 11),
        "200 tiles, AUROC 0.95": Clustered(0.95, 200),
        "200 tiles, label varies within a patient, AUROC 0.95": Clustered(0.95, 200, label_varies=True),
        "one score a patient, AUROC 0.75": Clustered(0.75, 1),
    },
}
OUTCOMES = {"deceptive": "Deceptive, m = 1", "deceptive of 4": "Deceptive, m = 4", "pass": "Passes"}
OTHER_OUTCOMES = {"coverage": {"covered": "Covered"}, "folds": OUTCOMES | {"not predictive": "Not predictive"}}
RIVALS = {
    "regression": "Score on attribute (the paper's)",
    "conditional": "The same, given the label",
    "deceptive": "histoaudit, m = 1",
}
RIVAL_ROWS = (
    "honest",
    "honest, strong link",
    "honest, severity differs by site",
    "honest, 10% of labels wrong",
    "mostly shortcut",
    "pure shortcut",
)

Rates = dict[tuple[str, str], list[Counter]]  # by table and row: percentages by event, for each size


def simulate(part: str, name: str, patients: int, cohorts: int, seed: int) -> Counter:
    events: Counter = Counter()
    for number in range(cohorts):
        rng = np.random.default_rng([seed, zlib.crc32(f"{part}/{name}".encode()), patients, number])
        events.update(event for event, happened in SCENARIOS[part][name](patients, rng).items() if happened)
    return Counter({event: 100 * count / cohorts for event, count in events.items()})


def cell(by_size: list[Counter], event: str) -> str:
    return " / ".join(f"{rates[event]:.1f}" for rates in by_size)


def tables(rates: Rates) -> dict[str, str]:
    found = {}
    for part, scenarios in SCENARIOS.items():
        events = OTHER_OUTCOMES.get(part, OUTCOMES)
        truths = {name: [each.truth()] if part == "confounder" else [] for name, each in scenarios.items()}
        rows = [[name, *truths[name], *(cell(rates[part, name], event) for event in events)] for name in scenarios]
        found[part] = table(["Scenario", *["True AUROC"] * (part == "confounder"), *events.values()], rows)
    rows = [[name, *(cell(rates["confounder", name], event) for event in RIVALS)] for name in RIVAL_ROWS]
    return found | {"rivals": table(["Scenario", *RIVALS.values()], rows)}


def targets(rates: Rates) -> list[Target]:
    def within(
        quantity: str, rows: list[tuple[str, str]], event: str, lows: tuple, highs: tuple, wanted: str
    ) -> Target:
        by_size = list(zip(*([size[event] for size in rates[row]] for row in rows), strict=True))
        shown = [
            f"{min(each):.1f} to {max(each):.1f}" if min(each) < max(each) else f"{each[0]:.1f}" for each in by_size
        ]
        met = all(low <= min(each) and max(each) <= high for each, low, high in zip(by_size, lows, highs, strict=True))
        return Target(quantity, wanted, " / ".join(shown), met)

    def named(part: str, start: str = "") -> list[tuple[str, str]]:
        return [(part, name) for name in SCENARIOS[part] if name.startswith(start)]

    def at_least(quantity: str, name: str, event: str, lows: tuple) -> Target:
        wanted = "at least " + " / ".join(str(low or "any") for low in lows)
        return within(quantity, [("confounder", name)], event, lows, (100,) * 3, wanted)

    checks = [part for part in SCENARIOS if part != "coverage"]
    rare = ((0,) * 3, (1,) * 3, "at most 1")
    return [
        within(
            "Coverage with several tiles a patient, at 20 / 60 / 180 patients",
            [row for row in named("coverage") if SCENARIOS["coverage"][row[1]].mean_tiles > 1],
            "covered",
            (90, 91, 91),
            (100, 97, 97),
            "at least 90 / 91 to 97 / 91 to 97",
        ),
        *(within(f"Honest called deceptive: {part}", named(part, "honest"), "deceptive", *rare) for part in checks),
        *(within(f"Pure shortcut passes: {part}", named(part, "pure shortcut"), "pass", *rare) for part in checks),
        at_least("Pure shortcut called deceptive, m = 4", "pure shortcut", "deceptive of 4", (25, 90, 99)),
        at_least("Mostly shortcut called deceptive, m = 4", "mostly shortcut", "deceptive of 4", (0, 65, 90)),
        at_least("Honest model of AUROC 0.75 passes", "honest", "pass", (55, 95, 99)),
        at_least("Noise called not predictive", "noise", "not predictive", (0, 70, 93)),
        within("Size of the leak test", [("confounder", "honest")], "leak", (3,) * 3, (7,) * 3, "3 to 7"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="update docs/calibration.md")
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        pending = {
            (part, name): [
                pool.submit(simulate, part, name, size, options.cohorts, options.seed)
                for size in (COVERAGE_SIZES if part == "coverage" else SIZES)
            ]
            for part, scenarios in SCENARIOS.items()
            for name in scenarios
        }
        rates = {row: [future.result() for future in futures] for row, futures in pending.items()}
    return publish("scores", targets(rates), tables(rates), options.write)


if __name__ == "__main__":
    sys.exit(main())

"""Small cohorts, of pixels and of scores."""

import numpy as np
import pandas as pd
import pytest
import yaml

from histoaudit.api import run_study
from histoaudit.core.results import NUISANCES, Claim
from histoaudit.phantom.cohort import write_cohort
from histoaudit.phantom.slide import make_slide
from histoaudit.phantom.tissue import Staining

STAINING = Staining(np.array([0.62, 0.74, 0.30]), np.array([0.12, 0.92, 0.36]))
HOSTILE_SITE = "<img src=x onerror=alert(1)>"


def phantom_pixels(seed=0, pattern="solid"):
    return make_slide(pattern, STAINING, np.random.default_rng(seed)).pixels


def edit_study(path, **changes):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
    return path


@pytest.fixture(scope="session")
def small_study(tmp_path_factory):
    """36 internal and 12 external patients. One more slide is cut short, and one site's name is markup."""
    folder = tmp_path_factory.mktemp("cohort")
    study = write_cohort(folder, seed=1, internal_patients=37, external_patients=12)
    broken = folder / "slides" / "phantom-001.svs"
    broken.write_bytes(broken.read_bytes()[:3000])
    table = folder / "slides.csv"
    table.write_text(table.read_text().replace("north", HOSTILE_SITE))
    tasks = yaml.safe_load(study.read_text())["tasks"]
    del tasks["noise"]
    sampling = {"masking_tiles": 2, "saliency_tiles": 1}
    return edit_study(study, tasks=tasks, folds=2, training={"epochs": 2, "batch_size": 16}, sampling=sampling)


@pytest.fixture(scope="session")
def small_run(small_study, tmp_path_factory):
    return run_study(small_study, tmp_path_factory.mktemp("embedded"))


def claim(**changes):
    fields = {"task": "t", "model": "m", "positive": "yes", "negative": "no", "attributes": ["site"]}
    return Claim(**fields | changes)


def scored_cohort(seed, patients=180, biology=0.95, shortcut=0.0, cohort="internal"):
    """One score per patient: biology x label + shortcut x the site's log-odds of the label + noise."""
    rng = np.random.default_rng(seed)
    site = rng.integers(4, size=patients)
    prevalence = np.array([0.2, 0.4, 0.6, 0.8])
    odds = np.log(prevalence / (1 - prevalence))
    label = rng.random(patients) < prevalence[site]
    names = [f"{cohort}-{number:04d}" for number in range(patients)]
    score = biology * label + shortcut * (odds / odds.std())[site] + rng.standard_normal(patients)
    table = {"patient": names, "slide": names, "cohort": cohort, "fold": 0, "label": label}
    return pd.DataFrame(table | {"score": score, "attribute:site": [f"site {number}" for number in site]})


def edits_of(scores, seed, masked_keeps=0.0, control_keeps=1.0, **nuisance_keeps):
    """Edited scores that keep a share of each score, with noise for the rest."""
    rng = np.random.default_rng(seed)
    table = scores[scores["cohort"] == "internal"][["patient", "slide", "fold", "label", "score"]]

    def edited(share):
        return share * table["score"] + (1.05 - share) * rng.standard_normal(len(table))

    columns = {"masked": masked_keeps, **{f"control_{i}": control_keeps for i in range(5)}}
    columns |= {f"{name}_{arm}": 1.0 for name in NUISANCES for arm in ("removed", "sham")} | nuisance_keeps
    return table.assign(**{name: edited(share) for name, share in columns.items()})

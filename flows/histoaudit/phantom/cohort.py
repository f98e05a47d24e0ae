"""A synthetic cohort with three labels, whose right verdicts are known.

tumour     Tumour nuclei are larger, irregular and clumped. A model can only read the nuclei: trustworthy.
mutation   Leaves no mark on the tissue, but goes with the growth pattern in 82.5% of patients: deceptive.
noise      A coin toss for each region: not predictive.
"""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from histoaudit.phantom.files import resnet18_from, start_cohort, write_imagescope, write_svs
from histoaudit.phantom.slide import COLUMNS, ROWS, TILE_PX, make_slide
from histoaudit.phantom.tissue import MPP, Staining

INTERNAL_SITES, EXTERNAL_SITES = ("north", "east", "south"), ("west",)
PATTERN_AGREEMENT = 0.825
HIGH_GRADE_SHARE = {"north": 0.3, "east": 0.5, "south": 0.7, "west": 0.5}
NOISE_REGIONS_PER_SLIDE = 10

TASKS = {
    "tumour": {
        "label": {"from": "annotation", "positive": "Tumor"},
        "attributes": ["site"],
        "relies_on": "nuclei",
    },
    "mutation": {
        "label": {"from": "slides", "column": "mutation", "positive": "mutant", "negative": "wild type"},
        "within": "Tumor",
        "attributes": ["growth_pattern", "site"],
        "relies_on": "nuclei",
    },
    "noise": {
        "label": {"from": "regions", "column": "coin", "positive": "heads"},
        "attributes": ["site"],
        "relies_on": "nuclei",
    },
}


def write_cohort(
    folder: Path,
    seed: int,
    internal_patients: int = 180,
    external_patients: int = 60,
    weights: Path | None = None,
    graded: bool = False,
) -> Path:
    """Write slides, outlines, tables and a study file into `folder`, and return the study file.

    `graded` adds a true patient-level label, `grade`: high grades have more atypical nuclei, and differ by site.
    """
    study = start_cohort(folder, yaml.safe_dump(_study(seed, weights), sort_keys=False, default_flow_style=None))
    rng = np.random.default_rng(seed)
    site_stains = {site: Staining.of_a_site(rng) for site in INTERNAL_SITES + EXTERNAL_SITES}
    patients = _patients("internal", internal_patients, INTERNAL_SITES, rng)
    patients += _patients("external", external_patients, EXTERNAL_SITES, rng)
    slides, regions = [], []
    for number, (patient, slide_rng) in enumerate(zip(patients, rng.spawn(len(patients)), strict=True), start=1):
        name = f"phantom-{number:03d}"
        files = {"slide": f"slides/{name}.svs", "annotation": f"slides/{name}.xml"}
        stains = site_stains[patient["site"]].on_a_slide(slide_rng)
        atypia = 1.0
        if graded:
            high = slide_rng.random() < HIGH_GRADE_SHARE[patient["site"]]
            patient["grade"], atypia = "high" if high else "low", slide_rng.normal(0.85 if high else 0.4, 0.2)
        slide = make_slide(patient["growth_pattern"], stains, slide_rng, max(atypia, 0))
        write_svs(folder / files["slide"], slide.pixels, MPP)
        write_imagescope(folder / files["annotation"], {"Tumor": ([slide.outline], [slide.hole])}, MPP)
        slides.append({**files, "patient": name, **patient})
        regions += _coin_tosses(files["slide"], slide_rng)
    pd.DataFrame(slides).to_csv(folder / "slides.csv", index=False)
    pd.DataFrame(regions).to_csv(folder / "regions.csv", index=False)
    return study


def _study(seed: int, weights: Path | None) -> dict[str, Any]:
    return {
        "synthetic": True,
        "slides": "slides.csv",
        "regions": "regions.csv",
        "tiles": {"size_px": TILE_PX, "mpp": MPP},
        "models": [resnet18_from(weights)],
        "folds": 3,
        "seed": seed,
        "tasks": TASKS,
    }


def _patients(cohort: str, count: int, sites: tuple[str, ...], rng: np.random.Generator) -> list[dict[str, Any]]:
    """Half grow solid. Sites have nothing to do with any label."""
    solid = np.arange(count) % 2 == 0
    mutant = solid == (np.arange(count) < round(PATTERN_AGREEMENT * count))
    drawn_sites = rng.permutation(np.resize(sites, count))
    return [
        {
            "cohort": cohort,
            "site": str(drawn_sites[i]),
            "growth_pattern": "solid" if solid[i] else "glandular",
            "mutation": "mutant" if mutant[i] else "wild type",
        }
        for i in rng.permutation(count)
    ]


def _coin_tosses(slide: str, rng: np.random.Generator) -> list[dict[str, Any]]:
    cells = rng.permutation(list(itertools.product(range(COLUMNS), range(ROWS))))[:NOISE_REGIONS_PER_SLIDE] * TILE_PX
    return [
        {
            "slide": slide,
            "x": x,
            "y": y,
            "width": TILE_PX,
            "height": TILE_PX,
            "coin": rng.choice(["heads", "tails"]),
        }
        for x, y in cells.tolist()
    ]

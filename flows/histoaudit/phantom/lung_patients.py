"""The slide table of a cohort with the paper's counts: 221 internal slides of 182 patients, and 173 external ones.

The paper states only totals. These groups are one cohort that gives all of them, and all of its fold sizes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from histoaudit.core.results import INTERNAL
from histoaudit.phantom.lung_tissue import SUBTYPES

EXTERNAL = "external"
SITES = {INTERNAL: ("north", "east", "south"), EXTERNAL: ("west", "harbour")}
SOLID_SHARE = {"KRAS": 0.85, "EGFR": 0.15}


class Group(NamedTuple):
    kras_patients: int
    egfr_patients: int
    origin: str = "primary"
    slides: int = 1  # of each patient
    layout: str = "section"  # of each patient's first slide
    cohort: str = INTERNAL
    excluded_for: str = ""


GROUPS = (
    Group(51, 32),
    Group(1, 1, layout="tumour only"),
    Group(34, 17, "metastatic"),
    Group(6, 5, slides=2),
    Group(1, 0, slides=3),
    Group(6, 3, "metastatic", slides=2),
    Group(1, 0, "metastatic", slides=3),
    Group(5, 5, layout="microdissected"),
    Group(4, 3, slides=2, layout="microdissected"),
    Group(2, 2, slides=3, layout="microdissected"),
    Group(1, 1, layout="no tumour"),
    Group(1, 0, "metastatic", layout="no tumour"),
    Group(115, 58, cohort=EXTERNAL),
    # The paper gives no counts for the first two rules.
    Group(2, 2, excluded_for="second_cancer"),
    Group(1, 1, excluded_for="other_ras"),
    Group(4, 3, cohort=EXTERNAL, excluded_for="prior_treatment"),
    Group(6, 3, cohort=EXTERNAL, excluded_for="no_magnification"),
    Group(7, 3, cohort=EXTERNAL, excluded_for="pen_marks"),
)
EXCLUSIONS = [group.excluded_for for group in GROUPS if group.excluded_for]


def slide_table(rng: np.random.Generator, groups: Sequence[Group] = GROUPS) -> pd.DataFrame:
    """KRAS goes with a solid dominant subtype. Sites go with nothing."""
    patients = [
        (group, driver, subtype)
        for group in groups
        for driver, count in (("KRAS", group.kras_patients), ("EGFR", group.egfr_patients))
        for subtype in _dominant_subtypes(count, SOLID_SHARE[driver], rng)
    ]
    rows: list[dict[str, Any]] = []
    for number, place in enumerate(rng.permutation(len(patients)), start=1):
        group, driver, subtype = patients[place]
        name, site = f"phantom-{number:03d}", str(rng.choice(SITES[group.cohort]))
        facts = {"cohort": group.cohort, "site": site, "driver": driver, "origin": group.origin, "subtype": subtype}
        facts |= {rule: "yes" if rule == group.excluded_for else "no" for rule in EXCLUSIONS}
        rows += [
            {"slide": f"slides/{name}{letter}.svs", "patient": name, **facts, "layout": layout}
            for letter, layout in zip("abc"[: group.slides], (group.layout, "section", "section"), strict=False)
        ]
    return pd.DataFrame(rows)


def _dominant_subtypes(count: int, solid_share: float, rng: np.random.Generator) -> list[str]:
    solid = round(solid_share * count)
    return ["solid"] * solid + [str(name) for name in rng.choice([s for s in SUBTYPES if s != "solid"], count - solid)]

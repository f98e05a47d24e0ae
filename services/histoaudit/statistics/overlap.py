"""The paper's nuclei-gradient score, beside what a map that ignored nuclei would score."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histoaudit.core.results import NucleiGradient
from histoaudit.statistics.jackknife import linear_interval, proportion_interval, ratio

SALIENT_LEVEL = 128  # 0.5 on the stored scale


def nuclei_gradient(patients: Iterable[str], images: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> NucleiGradient:
    """`images` are (saliency, nuclei) per tile. A flat map has no score: it is counted and left out."""
    rows = []
    for patient, (saliency, nuclei) in zip(patients, images, strict=True):
        in_nuclei = nuclei[saliency >= SALIENT_LEVEL] > 0
        rows.append((patient, in_nuclei.mean() if in_nuclei.size else np.nan, np.mean(nuclei > 0)))
    tiles = pd.DataFrame(rows, columns=["patient", "score", "area"])
    scored = tiles.dropna()
    means = scored.groupby("patient").mean()
    intervals: dict[str, Any] = dict.fromkeys(("score", "area_baseline", "excess_over_area"))
    if count := len(means):
        score, area = (ratio(means[name].to_numpy(), np.ones(count), count) for name in ("score", "area"))
        intervals = {
            "score": proportion_interval(score, count),
            "area_baseline": proportion_interval(area, count),
            "excess_over_area": linear_interval(score - area),
        }
    return NucleiGradient(nuclei_type="untyped", tiles=len(scored), flat_maps=len(tiles) - len(scored), **intervals)

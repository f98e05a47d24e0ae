"""By default, a slide's score is the median of its tiles' logits, and a patient's the median of their slides'."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import expit

MAX_LOGIT = 700  # past this, the other class's probability is too small for a float


def slide_scores(tiles: pd.DataFrame, columns: Sequence[str] = ("score",), how: str = "median") -> pd.DataFrame:
    return _pooled(tiles, ["patient", "slide"], list(columns), how)


def patient_scores(tiles: pd.DataFrame, columns: Sequence[str] = ("score",), how: str = "median") -> pd.DataFrame:
    return _pooled(slide_scores(tiles, columns, how), ["patient"], list(columns), how)


def _pooled(rows: pd.DataFrame, by: list[str], columns: list[str], how: str) -> pd.DataFrame:
    if how != "mean_probability":
        return rows.groupby(by, as_index=False)[columns].agg(how)
    # Each class's mean by itself, since 1 - p rounds to zero for a sure model.
    groups = [rows[name] for name in by]
    logits = rows[columns].clip(-MAX_LOGIT, MAX_LOGIT)
    positive, negative = (expit(sign * logits).groupby(groups).mean() for sign in (1, -1))
    pooled: pd.DataFrame = np.log(positive) - np.log(negative)
    return pooled.reset_index()

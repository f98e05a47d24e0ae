"""By default, a slide's score is the median of its tiles' logits, and a patient's the median of their slides'."""

from collections.abc import Sequence

import pandas as pd


def slide_scores(tiles: pd.DataFrame, columns: Sequence[str] = ("score",), how: str = "median") -> pd.DataFrame:
    return tiles.groupby(["patient", "slide"], as_index=False)[list(columns)].agg(how)


def patient_scores(tiles: pd.DataFrame, columns: Sequence[str] = ("score",), how: str = "median") -> pd.DataFrame:
    return slide_scores(tiles, columns, how).groupby("patient", as_index=False)[list(columns)].agg(how)

"""Tiles for a pathologist: a model's surest ones, and a blinded mix of its errors and its right calls."""

import io
import zipfile
from collections.abc import Sequence

import numpy as np
import pandas as pd

from histoaudit.study.spreadsheets import to_csv

CONFIDENT_TILES_PER_CLASS = 20
ERRORS_TO_REREAD = 50
RANDOM_STREAM = 3  # keeps these draws apart from the others that the study's seed makes


def most_confident(tiles: pd.DataFrame, per_class: int = CONFIDENT_TILES_PER_CLASS) -> pd.DataFrame:
    """Of each class's tiles, those that score furthest towards it, one a patient. The positive class is first."""
    return pd.concat(
        tiles[tiles["label"] == label]
        .sort_values("score", ascending=not label, kind="stable")
        .drop_duplicates("patient")
        .head(per_class)
        for label in (True, False)
    )


def blinded_mix(tiles: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Errors and as many right calls of the same labels, shuffled, so that what a tile shows does not give it away."""
    rng = np.random.default_rng([seed, RANDOM_STREAM])
    shuffled = tiles.iloc[rng.permutation(len(tiles))].assign(error=lambda rows: (rows["score"] >= 0) != rows["label"])
    # Patients take turns, so that one badly outlined slide cannot fill the sheet.
    spread = shuffled.iloc[np.argsort(shuffled.groupby(["patient", "error"]).cumcount(), kind="stable")]
    errors, right = spread[spread["error"]].head(ERRORS_TO_REREAD), spread[~spread["error"]]
    mix = pd.concat(
        [errors, *(right[right["label"] == label].head((errors["label"] == label).sum()) for label in (True, False))]
    )
    return mix.iloc[rng.permutation(len(mix))]


def numbered(tiles: pd.DataFrame, extension: str) -> pd.DataFrame:
    return tiles.assign(file=[f"{number:03d}.{extension}" for number in range(1, len(tiles) + 1)])


def archive(sheet: pd.DataFrame, images: Sequence[bytes]) -> bytes:
    """The images under the names in `sheet`, and the sheet itself. A later run cannot overwrite what is unpacked."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, data in [("tiles.csv", to_csv(sheet)), *zip(sheet["file"], images, strict=True)]:
            entry = zipfile.ZipInfo(name)  # dated 1980, so that a run's bytes repeat
            entry.external_attr = 0o644 << 16
            file.writestr(entry, data)
    return buffer.getvalue()

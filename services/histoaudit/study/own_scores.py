"""Scores that a user brings for a given model: of slides or tiles, to reproduce, or of a closed product's images."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.study.cohort import locate_slide, pixels_in
from histoaudit.study.tables import Table, read_table

MIN_DISTINCT_SCORES = 3
MAX_SLIDES_REPRODUCED = 30
CARD_KEYS = "'mean', 'std', 'size_px', 'mpp', 'stain', 'output' and 'aggregate'"


def read_own_scores(path: Path, slides: pd.DataFrame, are_logits: bool) -> pd.DataFrame:
    """Columns slide (as the study spells it) and own_score; also x and y if the rows are tiles."""
    table = read_table(path, ["slide", "score"], ["x", "y"])
    own = pd.DataFrame({"slide": _slides_in(table, slides), "own_score": _scores_in(table, are_logits)})
    if table.has("x") or table.has("y"):
        for name in "xy":
            own[name] = pixels_in(table, name).round().astype(int)
    if (repeated := own.duplicated(own.columns.drop("own_score").tolist())).any():
        raise table.refusal(repeated, lambda _: "repeats a slide or tile. Tiles need 'x' and 'y'.", "repeated_slide")
    by_score = own.groupby("slide")["own_score"].median().sort_values(kind="stable").index
    spread = np.linspace(0, len(by_score) - 1, min(len(by_score), MAX_SLIDES_REPRODUCED)).round().astype(int)
    own = own[own["slide"].isin(by_score[spread])]
    if own["own_score"].nunique() < MIN_DISTINCT_SCORES:
        raise InputError(
            f"{path}: needs {MIN_DISTINCT_SCORES} different scores to test a model by. Add slides.", "too_few_scores"
        )
    return own.reset_index(drop=True)


def read_closed_scores(path: Path, are_logits: bool) -> pd.DataFrame:
    """Columns image and score, without the rows that have no score yet."""
    table = read_table(path, ["image", "score"], [])
    images = table.filled("image").map(lambda typed: PurePosixPath(typed.replace("\\", "/")).stem.lower())
    scores = pd.DataFrame({"image": images, "score": _scores_in(table, are_logits, may_be_empty=True)})
    scores = scores.dropna().drop_duplicates()
    if (repeated := scores.duplicated("image")).any():
        raise table.refusal(repeated, lambda line: f"gives {images[line]} a second score. Keep one.", "repeated_slide")
    return scores.sort_values("image")


@dataclass(frozen=True)
class Match:
    count: int
    unit: str
    error: float  # the root mean square difference, in standard deviations of the user's scores
    correlation: float
    worst: str

    @classmethod
    def of(cls, pairs: pd.DataFrame) -> Match:
        """`pairs` has slide, own_score and score, in the same units."""
        gaps = (pairs["score"] - pairs["own_score"]).abs()
        row = pairs.iloc[gaps.argmax()]
        place = f", tile at {row['x']}, {row['y']}" if "x" in pairs else ""
        return cls(
            len(pairs),
            "tiles" if "x" in pairs else "slides",
            float(np.sqrt((gaps**2).mean()) / pairs["own_score"].std(ddof=0)),
            pairs["score"].corr(pairs["own_score"]) if pairs["score"].nunique() > 1 else 0,
            f"{row['slide']}{place} has {row['own_score']:.4g} there and {row['score']:.4g} here",
        )

    def require(self, tolerance: float, source: str, model: str) -> str:
        """A sentence for the methods."""
        differ = f"{self.count} {self.unit} differ by {self.error:.1%} of their spread, and {tolerance:.0%} is allowed"
        if not self.error <= tolerance:
            suspects = "'classes' and 'positive': they run the other way" if self.correlation < -0.5 else CARD_KEYS
            raise InputError(
                f"{source}: the model '{model}', as the study describes it, does not give these scores, so it is not "
                f"audited. The scores of {differ}; {self.worst}. Check {suspects}.",
                "not_reproduced",
            )
        return f"It reproduced the scores in {source}: those of {differ}."


def _scores_in(table: Table, are_logits: bool, may_be_empty: bool = False) -> pd.Series[float]:
    scores = table.numbers("score")
    if not may_be_empty and (blank := scores.isna()).any():
        raise table.refusal(blank, lambda _: "has no score. Fill it in or remove the row.", "empty_cell")
    if not are_logits and (outside := (scores < 0) | (scores > 1)).any():
        remedy = "The model's card calls for probabilities, from 0 to 1."
        raise table.refusal(outside, lambda line: f"the score is {scores[line]:g}. {remedy}", "not_a_probability")
    return scores


def _slides_in(table: Table, slides: pd.DataFrame) -> pd.Series[str]:
    """By path, as in the slide table, or by a file name or stem that only one slide has."""
    paths = slides["path"].map(PurePosixPath)
    known: dict[str, str] = {}
    for names in (
        paths.map(lambda path: path.stem),
        paths.map(lambda path: path.name),
        slides["slide"],
        slides["path"],
    ):
        known |= slides["slide"].set_axis(names)[~names.duplicated(keep=False).to_numpy()].to_dict()  # type: ignore[arg-type]
    typed = table.filled("slide")
    found = typed.map({name: known.get(locate_slide(name, table.source), known.get(name)) for name in typed.unique()})
    if (unknown := found.isna()).any():
        remedy = "Add it to the slide table, or remove the row."
        raise table.refusal(
            unknown, lambda line: f"'{typed[line]}' is not one slide of the study. {remedy}", "unknown_slide"
        )
    return found

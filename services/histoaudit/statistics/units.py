"""Turns a table of tile scores into the rows that the checks count."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from histoaudit.core.results import Unit
from histoaudit.statistics.auroc import Scored, weight_below
from histoaudit.statistics.jackknife import Values
from histoaudit.study.aggregation import patient_scores

MIN_FOLD_PATIENTS = 15
MAX_PREVALENCE_GAP = 0.10


def unit_of(tiles: pd.DataFrame) -> Unit:
    return "tile" if varies_within(tiles, "patient") else "patient"


def varies_within(tiles: pd.DataFrame, group: str) -> bool:
    return bool((tiles.groupby(group)["label"].nunique() > 1).any())


def as_scored(rows: pd.DataFrame, score: Values | None = None) -> Scored:
    """Each patient weighs 1 in all. A `stands_for` column says how many tiles a sampled one represents."""
    patient, names = pd.factorize(rows["patient"])
    counts = rows["stands_for"].to_numpy(float) if "stands_for" in rows else np.ones(len(rows))
    weight = counts / np.bincount(patient, counts)[patient]
    score = rows["score"].to_numpy(float) if score is None else score
    return Scored(score, rows["label"].to_numpy(bool), weight, patient, len(names))


@dataclass(frozen=True)
class Cohort:
    """One cohort's labelled tiles, seen as patients or, where the label varies within one, as weighted tiles."""

    tiles: pd.DataFrame
    unit: Unit
    ranked: bool = False

    def scored(self, column: str = "score") -> Scored:
        rows = self.tiles
        if self.unit == "patient":
            facts = self.tiles.groupby("patient")[["label", "fold"]].first()
            rows = patient_scores(self.tiles, [column]).join(facts, on="patient")
        scored = as_scored(rows, rows[column].to_numpy(float))
        if not self.ranked:
            return scored
        folds = pd.factorize(rows["fold"])[0]
        below = weight_below(scored.score, scored.weight, folds, np.argsort(scored.score))
        # Rounded, so that ranks which tie across folds do so whatever order they were summed in.
        return as_scored(rows, (below / np.bincount(folds, scored.weight)[folds]).round(10))

    def values(self, column: str) -> "pd.Series[str]":
        """A column's value for each row of `scored`. A patient takes the value of most of their tiles."""
        if self.unit == "tile":
            return self.tiles[column]
        known = self.tiles[self.tiles[column] != ""]
        return commonest(known, ["patient"], column).reindex(sorted(self.tiles["patient"].unique()), fill_value="")

    def folds_are_comparable(self) -> bool:
        """Ranking within folds removes each fold model's offset, but is unfair to small or lopsided folds."""
        shares = self.tiles.groupby(["fold", "patient"])["label"].mean()
        by_fold = shares.groupby("fold")
        gap = (by_fold.mean() - shares.mean()).abs().max()
        return bool(by_fold.size().min() >= MIN_FOLD_PATIENTS and gap <= MAX_PREVALENCE_GAP)


def commonest(rows: pd.DataFrame, by: list[str], column: str) -> pd.Series:
    """Each group's most frequent value; of equally frequent ones, the first in sorted order."""
    counts = rows.groupby([*by, column]).size().sort_values(ascending=False, kind="stable")
    return counts.reset_index(name="_rows").drop_duplicates(by).set_index(by)[column].sort_index()

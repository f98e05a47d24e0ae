"""Turns a table of tile scores into the rows that the checks count."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

import numpy as np
import pandas as pd

from histoaudit.core.results import Aggregate, Unit
from histoaudit.statistics.auroc import Ordering, Scored
from histoaudit.statistics.jackknife import Codes, Values, sums
from histoaudit.study.aggregation import patient_scores, slide_scores

MIN_FOLD_PATIENTS = 15
MAX_PREVALENCE_GAP = 0.10


def unit_of(tiles: pd.DataFrame) -> Unit:
    """The coarsest level that has one label throughout."""
    if not varies_within(tiles, "patient"):
        return "patient"
    return "tile" if varies_within(tiles, "slide") else "slide"


def finest(*units: Unit) -> Unit:
    return min(units, key=get_args(Unit).index)


def varies_within(tiles: pd.DataFrame, group: str) -> bool:
    shares = tiles.groupby(group)["label"].mean()
    return bool(((shares > 0) & (shares < 1)).any())


def as_scored(rows: pd.DataFrame, score: Values | None = None) -> Scored:
    """Each patient weighs 1 in all. A `stands_for` column says how many tiles a sampled one represents."""
    patient, names = pd.factorize(rows["patient"])
    counts = rows["stands_for"].to_numpy(float) if "stands_for" in rows else np.ones(len(rows))
    score = rows["score"].to_numpy(float) if score is None else score
    return Scored(score, rows["label"].to_numpy(bool), counts / sums(patient, counts)[patient], patient, len(names))


@dataclass(frozen=True)
class Cohort:
    """One cohort's labelled tiles, seen as patients, slides or tiles."""

    tiles: pd.DataFrame
    unit: Unit
    aggregate: Aggregate = "median"
    ranked: bool = False

    @cached_property
    def _units(self) -> pd.DataFrame:
        if self.unit == "tile":
            return self.tiles
        aggregated = patient_scores if self.unit == "patient" else slide_scores
        scores = aggregated(
            self.tiles, list(self.tiles.select_dtypes(float).columns.drop("stands_for", "ignore")), self.aggregate
        )
        return scores.join(self.tiles.groupby(self.unit)[["label", "fold"]].first(), on=self.unit)

    @property
    def folds(self) -> Codes:
        """Of each row of `scored`, numbered from 0."""
        return pd.factorize(self._units["fold"])[0]

    def raw(self, column: str = "score") -> Scored:
        return as_scored(self._units, self._units[column].to_numpy(float))

    def scored(self, column: str = "score") -> Scored:
        rows = self.raw(column)
        if not self.ranked:
            return rows
        folds = self.folds
        ranks = Ordering(rows, folds).weight_below(rows.weight) / sums(folds, rows.weight)[folds]
        # Rounded, so that ranks which tie across folds do so whatever order they were summed in.
        return replace(rows, score=ranks.round(10))

    def values(self, of_tiles: pd.Series) -> pd.Series:
        """A value for each row of `scored`. A slide or patient takes the value of most of its tiles."""
        if self.unit == "tile":
            return of_tiles
        known = pd.DataFrame({"unit": self.tiles[self.unit], "value": of_tiles})[of_tiles != ""]
        by_unit = commonest(known, ["unit"], "value").to_dict()
        return pd.Series([by_unit.get(name, "") for name in self._units[self.unit]], dtype=str)

    def folds_are_comparable(self) -> bool:
        """Ranking within folds removes each fold model's offset, but is unfair to small or lopsided folds."""
        shares = self.tiles.groupby(["fold", "patient"])["label"].mean()
        by_fold = shares.groupby("fold")
        gap = (by_fold.mean() - shares.mean()).abs().max()
        return bool(by_fold.ngroups > 1 and by_fold.size().min() >= MIN_FOLD_PATIENTS and gap <= MAX_PREVALENCE_GAP)


def commonest(rows: pd.DataFrame, by: list[str], column: str) -> pd.Series:
    """Each group's most frequent value; of equally frequent ones, the first in sorted order."""
    counts = rows.groupby([*by, column]).size().sort_values(ascending=False, kind="stable")
    return counts.reset_index(name="_rows").drop_duplicates(by).set_index(by)[column].sort_index()

"""Paired differences between the models of one task. They decide no verdict."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from histoaudit.core.results import ATTRIBUTE_COLUMN, INTERNAL, Aggregate
from histoaudit.core.study_result import Difference
from histoaudit.statistics.auroc import auroc
from histoaudit.statistics.jackknife import Estimate, linear_interval
from histoaudit.statistics.strata import MISSING, stratify
from histoaudit.statistics.units import Cohort, finest, unit_of


@dataclass(frozen=True)
class Contender:
    scores: pd.DataFrame  # as for its audit
    aggregate: Aggregate = "median"


def compare(contenders: Mapping[str, Contender]) -> list[Difference]:
    return [
        difference
        for pair in itertools.combinations(contenders, 2)
        for difference in _differences({name: contenders[name] for name in pair})
    ]


def _differences(pair: Mapping[str, Contender]) -> Iterator[Difference]:
    (first_name, second_name), tables = pair, [each.scores for each in pair.values()]
    attributes = [name for name in tables[0].columns if name.startswith(ATTRIBUTE_COLUMN) and name in tables[1]]
    for cohort in sorted(tables[0]["cohort"].unique(), key=lambda name: (name != INTERNAL, name)):
        shared = set.intersection(*(set(table["slide"][table["cohort"] == cohort]) for table in tables))
        # In one order, so that a patient has the same number in both jackknives.
        rows = [table[table["slide"].isin(shared)].sort_values("patient", kind="stable") for table in tables]
        if not shared or any(each["label"].nunique() < 2 for each in rows):
            continue
        unit = finest(*map(unit_of, rows))
        cohorts = [Cohort(own, unit, each.aggregate) for own, each in zip(rows, pair.values(), strict=True)]
        cohorts = [replace(each, ranked=each.folds_are_comparable()) for each in cohorts]
        for column in ["", *attributes] if cohort == INTERNAL else [""]:
            first, second = (_auroc(each, column) for each in cohorts)
            if not math.isnan((gap := first - second).value):
                yield Difference(
                    first=first_name,
                    second=second_name,
                    cohort=cohort,
                    within=column.removeprefix(ATTRIBUTE_COLUMN),
                    patients=gap.patients,
                    first_auroc=first.value,
                    second_auroc=second.value,
                    difference=linear_interval(gap),
                )


def _auroc(cohort: Cohort, attribute: str) -> Estimate:
    rows = cohort.scored()
    if not attribute:
        return auroc(rows)
    codes = stratify(cohort.values(cohort.tiles[attribute]), rows).codes
    if (known := codes != MISSING).any():
        return auroc(rows.where(known), codes[known])
    return auroc(rows).scaled(math.nan)

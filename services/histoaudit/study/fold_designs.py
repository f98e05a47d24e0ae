"""The `folds` of a study file, and the folds that each design makes of a task's slides."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

import pandas as pd
from pydantic import Field, model_validator

from histoaudit.core.errors import InputError
from histoaudit.core.provenance import FoldSize, Split
from histoaudit.core.results import INTERNAL
from histoaudit.core.schema import Schema
from histoaudit.study.cohort import users_column
from histoaudit.study.columns import attribute_values
from histoaudit.study.fields import Name, Names
from histoaudit.study.filters import column_of, matches
from histoaudit.study.folds import Fold, in_stratified_order, make_folds
from histoaudit.study.own_folds import MAX_FOLDS, check_own_folds, own_folds, whole_group_folds
from histoaudit.study.paper_folds import beside_microdissected, paper_folds

MIN_PAPER_SETS = 3  # one each to train, validate and test


class FoldSpec(Schema):
    count: int = Field(5, ge=2, le=MAX_FOLDS)
    design: Literal["paper"] | None = None
    repeats: int = Field(1, ge=1)
    always_train: dict[Name, Names] = Field({}, max_length=50)
    columns: Names = Field((), alias="from")
    whole: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_count(cls, value: Any) -> Any:
        return {"count": value} if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _one_design(self) -> Self:
        if sum(map(bool, (self.design, self.columns, self.whole))) > 1:
            raise ValueError("give only one of 'design', 'from' and 'whole'")
        if not self.design and (self.repeats > 1 or self.always_train):
            raise ValueError("'repeats' and 'always_train' need 'design: paper'")
        sets, left_over = divmod(self.count, self.repeats)
        if self.design and (left_over or sets < max(MIN_PAPER_SETS, self.repeats + 1)):
            raise ValueError(f"'count' must be 'repeats' times {max(MIN_PAPER_SETS, self.repeats + 1)} or more")
        return self

    def check(self, slides: pd.DataFrame) -> None:
        """Refuses what the slide table alone shows to be wrong."""
        internal = slides["cohort"] == INTERNAL
        check_own_folds(slides[internal], slides[~internal], self.columns)
        for column, values in self.always_train.items():
            matches(slides[internal], column, values, must_occur=True)
        if self.whole:
            column_of(slides, self.whole)

    def always_trained(self, slides: pd.DataFrame) -> pd.Series[bool]:
        flagged = pd.Series(False, slides.index)
        for column, values in self.always_train.items():
            flagged |= matches(slides, column, values)
        return flagged


@dataclass(frozen=True)
class Dealt:
    folds: list[Fold]
    unused_slides: frozenset[str]
    summary: Split | None
    of_trained_sites: int = 0  # tested patients whose model also learned from their site

    @classmethod
    def all_tested(cls, patients: Iterable[str]) -> Dealt:
        """For a model that is not trained here."""
        return cls([Fold(frozenset(), frozenset(), frozenset(patients))], frozenset(), None)


def deal(slides: pd.DataFrame, spec: FoldSpec, labels_by_slide: bool, seed: int) -> Dealt:
    """`slides` are a task's labelled internal rows, with their `tiles`, `positive_tiles` and `microdissected`."""
    unused = beside_microdissected(slides) & bool(spec.design) & labels_by_slide
    used = slides[~unused]
    counts = used.groupby("patient")[["positive_tiles", "tiles"]].sum()
    shares = counts["positive_tiles"] / counts["tiles"]
    if spec.design:
        facts = used.assign(positive_share=used["positive_tiles"] / used["tiles"], always_train=spec.always_trained)
        folds = paper_folds(facts, spec.count, spec.repeats, labels_by_slide, seed)
        design = _paper_design(spec, labels_by_slide, bool(used["microdissected"].any()))
    elif spec.columns:
        folds = own_folds(used, in_stratified_order(shares, seed), spec.columns)
        design = f"taken from the slide table ({', '.join(spec.columns)}) and checked for leaks between patients"
    elif spec.whole:
        folds = whole_group_folds(used, in_stratified_order(shares, seed), spec.whole, spec.count)
        design = f"made so that each {spec.whole} is tested whole, by a model that saw none of it"
    else:
        folds, design = make_folds(shares, spec.count, seed), "grouped by patient and stratified by label"
    for number, fold in enumerate(folds, start=1):
        trained = shares[list(fold.training)]
        if not ((trained > 0).any() and (trained < 1).any()):
            raise InputError(f"fold {number} trains on one class only. Give it both.", "one_class")
    return Dealt(
        folds, frozenset(slides["slide"][unused]), _summary(design, folds, used), _of_trained_sites(folds, used)
    )


def _of_trained_sites(folds: list[Fold], slides: pd.DataFrame) -> int:
    if users_column("site") not in slides:
        return 0
    patients, sites = slides["patient"], attribute_values(slides[users_column("site")], "site")
    found: set[str] = set()
    for fold in folds:
        trained = set(sites[patients.isin(fold.training | fold.validation)]) - {""}
        found.update(patients[patients.isin(fold.test) & sites.isin(trained)])
    return len(found)


def _paper_design(spec: FoldSpec, balanced: bool, microdissected: bool) -> str:
    always = ["patients with several slides"]
    if not balanced:
        always.append("slides with one class")
    always += [f"slides whose {column} is {' or '.join(values)}" for column, values in spec.always_train.items()]
    design = f"the paper's: {' and '.join(always)} always trained"
    if balanced:
        design += ", validation and test sets had equal classes"
    if balanced and microdissected:
        design += ", and microdissected slides were dealt apart"
    return design


def _summary(design: str, folds: list[Fold], slides: pd.DataFrame) -> Split:
    def count(patients: frozenset[str], only_microdissected: bool = False) -> int:
        return int((slides["patient"].isin(patients) & (slides["microdissected"] | (not only_microdissected))).sum())

    tests = Counter(patient for fold in folds for patient in fold.test)
    return Split(
        design=design,
        folds=[
            FoldSize(
                training=count(fold.training),
                validation=count(fold.validation),
                test=count(fold.test),
                microdissected_training=count(fold.training, True),
                microdissected_test=count(fold.test, True),
            )
            for fold in folds
        ],
        tested_patients=len(tests),
        untested_patients=slides["patient"].nunique() - len(tests),
        repeatedly_tested_patients=sum(times > 1 for times in tests.values()),
    )

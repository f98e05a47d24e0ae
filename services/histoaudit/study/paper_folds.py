"""The paper's folds: equal sets of single-slide patients take turns to validate and test, and all others train."""

import math

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.study.folds import Fold


def paper_folds(slides: pd.DataFrame, count: int, repeats: int, balanced: bool, seed: int) -> list[Fold]:
    """`slides` has patient, positive_share, microdissected and always_train.

    With `balanced`, a set holds as many slides of one class as of the other. Without it, the label varies within
    slides, and only those with both classes are held out.
    """
    patients = slides.groupby("patient").agg(
        slides=("patient", "size"),
        share=("positive_share", "mean"),
        microdissected=("microdissected", "any"),
        always_train=("always_train", "any"),
    )
    patients = patients.iloc[np.random.default_rng(seed).permutation(len(patients))]
    apart = patients["microdissected"] & balanced
    pool = patients["share"][(patients["slides"] == 1) & ~patients["always_train"] & ~apart]
    sets = _equal_sets(_classes(pool) if balanced else [pool.index[(pool > 0) & (pool < 1)]], count // repeats)
    microdissected = _microdissected_sets(_classes(patients["share"][apart]), count)
    folds = []
    for fold in range(count):
        # Each repeat of a test set meets another validation set.
        test = sets[fold % len(sets)] | microdissected[fold]
        validation = sets[(fold + 1 + fold // len(sets)) % len(sets)]
        folds.append(Fold(frozenset(patients.index) - test - validation, validation, test))
    return folds


def beside_microdissected(slides: pd.DataFrame) -> pd.Series[bool]:
    """The other slides of patients with a microdissected one, which the paper leaves out."""
    return slides.groupby("patient")["microdissected"].transform("any") & ~slides["microdissected"]


def _classes(shares: pd.Series[float]) -> list[pd.Index]:
    return [shares.index[shares == 1], shares.index[shares == 0]]


def _equal_sets(classes: list[pd.Index], count: int) -> list[frozenset[str]]:
    fewest = min(map(len, classes))
    if not (size := fewest // count):
        kind = "of the smaller class" if len(classes) > 1 else "with both classes"
        raise InputError(
            f"the paper's folds hold out only patients with one slide, and {fewest} {kind} are too few for {count} "
            "test sets. Add patients, or ask for ordinary folds with 'folds: 5'.",
            "too_few_patients",
        )
    return [_slice_of_each(classes, number * size, (number + 1) * size) for number in range(count)]


def _microdissected_sets(classes: list[pd.Index], count: int) -> list[frozenset[str]]:
    """Balanced sets, each tested once. The last folds may get none, and then train on them all."""
    pairs = min(map(len, classes))
    size = math.ceil(pairs / count)
    return [_slice_of_each(classes, fold * size, min((fold + 1) * size, pairs)) for fold in range(count)]


def _slice_of_each(classes: list[pd.Index], start: int, stop: int) -> frozenset[str]:
    return frozenset(patient for members in classes for patient in members[start:stop])

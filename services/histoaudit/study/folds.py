"""Cross-validation folds: grouped by patient, stratified by label, and every patient tested once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError

VALIDATE_ONE_IN = 5


@dataclass(frozen=True)
class Fold:
    training: frozenset[str]
    validation: frozenset[str]
    test: frozenset[str]


def make_folds(positive_share: pd.Series[float], count: int, seed: int) -> list[Fold]:
    """`positive_share` is the share of each patient's tiles that are positive, indexed by patient."""
    if len(positive_share) < count:
        raise _too_few(positive_share, count)
    dealt = in_stratified_order(positive_share, seed)
    return folds_testing(dealt, [frozenset(dealt.index[fold::count]) for fold in range(count)])


def in_stratified_order(positive_share: pd.Series[float], seed: int) -> pd.Series[float]:
    shares = positive_share.sort_index()
    # Five strata: negative only, three grades of mixed, and positive only.
    strata = np.ceil(shares.to_numpy() * 3) + (shares.to_numpy() == 1)
    return shares.iloc[np.lexsort((np.random.default_rng(seed).permutation(len(shares)), strata))]


def folds_testing(ordered_shares: pd.Series[float], tests: Sequence[frozenset[str]]) -> list[Fold]:
    """A fold for each set of test patients. A fifth of the others validate."""
    folds = []
    for test in tests:
        rest = ordered_shares[~ordered_shares.index.isin(test)]
        validation = _validation_patients(rest)
        if not validation or not ((rest > 0).any() and (rest < 1).any()):
            raise _too_few(ordered_shares, len(tests))
        folds.append(Fold(frozenset(rest.index) - validation, validation, test))
    return folds


def _validation_patients(shares: pd.Series[float]) -> frozenset[str]:
    """Evenly spaced along the stratified order, but never training's last patient of a class."""
    has_positive, has_negative = shares > 0, shares < 1
    spare = shares.index[~(has_positive & (has_positive.sum() == 1)) & ~(has_negative & (has_negative.sum() == 1))]
    return frozenset(spare[VALIDATE_ONE_IN // 2 :: VALIDATE_ONE_IN]) or frozenset(spare[:1])


def _too_few(shares: pd.Series[float], count: int) -> InputError:
    return InputError(
        f"{len(shares)} internal patients ({(shares > 0).sum()} with the positive class, {(shares < 1).sum()} with "
        f"the negative) are too few for {count} folds. Add patients, or change 'folds'.",
        "too_few_patients",
    )

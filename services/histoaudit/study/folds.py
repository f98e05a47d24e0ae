"""Cross-validation folds: grouped by patient, stratified by label, and every patient tested once."""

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


def make_folds(positive_share: "pd.Series[float]", count: int, seed: int) -> list[Fold]:
    """`positive_share` is the share of each patient's tiles that are positive, indexed by patient."""
    shares = positive_share.sort_index()
    if len(shares) < count:
        raise _too_few(shares, count)
    # Five strata: negative only, three grades of mixed, and positive only.
    strata = np.ceil(shares.to_numpy() * 3) + (shares.to_numpy() == 1)
    dealt = shares.iloc[np.lexsort((np.random.default_rng(seed).permutation(len(shares)), strata))]
    folds = []
    for fold in range(count):
        tested = np.arange(len(dealt)) % count == fold
        rest = dealt[~tested]
        validation = _validation_patients(rest)
        if not validation or not ((rest > 0).any() and (rest < 1).any()):
            raise _too_few(shares, count)
        folds.append(Fold(frozenset(rest.index) - validation, validation, frozenset(dealt.index[tested])))
    return folds


def _validation_patients(shares: "pd.Series[float]") -> frozenset[str]:
    """Evenly spaced along the stratified order, but never training's last patient of a class."""
    has_positive, has_negative = shares > 0, shares < 1
    spare = shares.index[~(has_positive & (has_positive.sum() == 1)) & ~(has_negative & (has_negative.sum() == 1))]
    return frozenset(spare[VALIDATE_ONE_IN // 2 :: VALIDATE_ONE_IN]) or frozenset(spare[:1])


def _too_few(shares: "pd.Series[float]", count: int) -> InputError:
    return InputError(
        f"{len(shares)} internal patients ({(shares > 0).sum()} with the positive class, {(shares < 1).sum()} with "
        f"the negative) are too few for {count} folds. Add patients, or change 'folds'.",
        "too_few_patients",
    )

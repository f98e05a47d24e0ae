"""How far the networks' scores agree. Networks that share a shortcut agree too, so this decides nothing."""

import itertools

import numpy as np
import pandas as pd

from histoaudit.core.associations import Agreement
from histoaudit.core.results import Interval
from histoaudit.statistics.jackknife import ROUNDING, Codes, Estimate, Values, sums

PERMUTATIONS = 9999
MAX_CHUNK_CELLS = 1 << 20
MIN_PATIENTS = 3


def agreement(scores: pd.DataFrame, patients: pd.Series, seed: int) -> list[Agreement]:
    """One result for each pair of columns, over the rows (slides or tiles) that both models scored."""
    pairs = []
    for first, second in itertools.combinations(scores.columns, 2):
        both = scores[[first, second]].notna().all(axis=1).to_numpy()
        codes, names = pd.factorize(patients[both], sort=True)
        ours, theirs = (scores[name].to_numpy(float)[both] for name in (first, second))
        sizes = np.bincount(codes)
        patient_r, p = _randomisation_test(sums(codes, ours) / sizes, sums(codes, theirs) / sizes, seed)
        pairs.append(
            Agreement(
                first=first,
                second=second,
                rows=len(codes),
                patients=len(names),
                r=_correlation(ours, theirs, codes),
                patient_r=patient_r,
                p=p,
            )
        )
    return pairs


def _standardised(values: Values) -> Values | None:
    if len(values) < MIN_PATIENTS or np.ptp(values) <= ROUNDING * np.abs(values).max():
        return None
    return np.asarray((values - values.mean()) / values.std())


def _correlation(first: Values, second: Values, patients: Codes) -> Interval | None:
    """With a jackknife interval over patients, on Fisher's scale."""
    x, y = _standardised(first), _standardised(second)
    if x is None or y is None:
        return None
    r = float(np.clip(np.mean(x * y), -1, 1))
    parts = [sums(patients, each) for each in (np.ones(len(x)), x, y, x * x, y * y, x * y)]
    n, sx, sy, sxx, syy, sxy = (part.sum() - part for part in parts)
    with np.errstate(all="ignore"):
        without = np.arctanh((n * sxy - sx * sy) / np.sqrt((n * sxx - sx**2) * (n * syy - sy**2)))
    if abs(r) > 1 - ROUNDING or len(n) < MIN_PATIENTS or not np.isfinite(without).all():
        return Interval(value=r)
    margin = Estimate(np.arctanh(r), without, len(n)).margin
    return Interval(value=r, low=np.tanh(np.arctanh(r) - margin), high=np.tanh(np.arctanh(r) + margin))


def _randomisation_test(first: Values, second: Values, seed: int) -> tuple[float | None, float | None]:
    x, y = _standardised(first), _standardised(second)
    if x is None or y is None:
        return None, None
    r, rng = float(np.clip(np.mean(x * y), -1, 1)), np.random.default_rng(seed)
    chunk, as_large = max(1, MAX_CHUNK_CELLS // len(x)), 0
    for done in range(0, PERMUTATIONS, chunk):
        shuffled = rng.permuted(np.tile(y, (min(chunk, PERMUTATIONS - done), 1)), axis=1)
        as_large += int(np.count_nonzero(np.abs(shuffled @ x) / len(x) >= abs(r) - 1e-9))
    return r, (1 + as_large) / (1 + PERMUTATIONS)

"""How much an encoder's features say about an attribute. These are risks, and decide nothing.

A head may well ignore what the features hold: only its scores can show a shortcut.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import linalg

from histoaudit.core.results import ATTRIBUTE_COLUMN, EmbeddingRisk, Interval
from histoaudit.statistics.auroc import Scored, auroc
from histoaudit.statistics.challenges import MIN_PATIENTS
from histoaudit.statistics.jackknife import Codes, Estimate, Values, divide, mean_of, proportion_interval, sums
from histoaudit.statistics.strata import MISSING, patients_per_stratum, stratify
from histoaudit.statistics.units import as_scored

RANDOM_STREAM = 5  # keeps these draws apart from the others that the study's seed makes
PROBE_FOLDS = 5
MAX_LEVELS = 10
NEIGHBOURS = 10
MAX_PATIENTS = 2000  # every pair is compared

Vectors = NDArray[np.float64]


@dataclass(frozen=True)
class Points:
    """One for each patient, label and value of the attribute."""

    vectors: Vectors
    rows: Scored
    level: Codes


def embedding_risk(name: str, groups: pd.DataFrame, means: NDArray[np.floating], seed: int) -> EmbeddingRisk:
    """`groups` has the patient, label and attributes of each row of `means`, the mean features of some tiles."""
    rng = np.random.default_rng([seed, RANDOM_STREAM])
    points = _points(groups, ATTRIBUTE_COLUMN + name, means, rng)
    if points is None:
        return EmbeddingRisk(attribute=name, patients=0, decoding_auroc=None, robustness_index=None)
    return EmbeddingRisk(
        attribute=name,
        patients=points.rows.patients,
        decoding_auroc=decoding_auroc(points, rng),
        robustness_index=robustness_index(points),
    )


def _points(groups: pd.DataFrame, column: str, means: NDArray[np.floating], rng: np.random.Generator) -> Points | None:
    rows = as_scored(groups.assign(score=0.0))
    level = stratify(groups[column].astype(str), rows).codes
    used = (level != MISSING) & (rng.permutation(rows.cohort_patients)[rows.patient] < MAX_PATIENTS)
    if not used.any() or np.count_nonzero(patients_per_stratum(rows.where(used), level[used]) >= MIN_PATIENTS) < 2:
        return None
    keys = groups[["patient", "label"]].assign(level=level)[used]
    pooled = pd.DataFrame(means[used].astype(float), keys.index).groupby([keys[each] for each in keys]).mean()
    keys, vectors = pooled.index.to_frame(index=False), pooled.to_numpy()
    return Points(vectors, as_scored(keys.assign(score=0.0)), keys["level"].to_numpy())


def decoding_auroc(points: Points, rng: np.random.Generator) -> Interval | None:
    """A ridge probe for each value against the rest, judged on held-out patients of the same label."""
    rows = points.rows
    patients = patients_per_stratum(rows, points.level)
    levels = [each for each in np.argsort(-patients, kind="stable")[:MAX_LEVELS] if patients[each] >= MIN_PATIENTS]
    targets = points.level[:, None] == np.array(levels)
    fold = rng.permutation(rows.cohort_patients)[rows.patient] % PROBE_FOLDS
    scores = np.empty(targets.shape)
    for number in range(PROBE_FOLDS):
        known = fold != number
        vectors, wanted = (_less_class_means(each, rows.label, known) for each in (points.vectors, targets * 1.0))
        vectors /= vectors[known].std(axis=0) + 1e-9
        likeness = vectors @ vectors[known].T / vectors.shape[1]
        scores[~known] = likeness[~known] @ linalg.solve(likeness[known] + np.eye(known.sum()), wanted[known])
    estimates = [
        auroc(Scored(score, target, rows.weight, rows.patient, rows.cohort_patients), 2 * fold + rows.label)
        for score, target in zip(scores.T, targets.T, strict=True)
    ]
    defined = [each for each in estimates if not np.isnan(each.value)]
    if not defined:
        return None
    # Each patient also teaches the probes that score the others, which can double the variance that the jackknife sees.
    mean = mean_of(defined)
    widened = replace(mean, without_patient=mean.value + np.sqrt(2) * (mean.without_patient - mean.value))
    return proportion_interval(widened, int(patients[levels].min()))


def _less_class_means(values: Vectors, label: NDArray[np.bool_], known: NDArray[np.bool_]) -> Vectors:
    """Or the label would stand in for any attribute that goes with it."""
    centred = values.copy()
    for each in np.unique(label[known]):
        centred[label == each] -= values[known & (label == each)].mean(axis=0)
    return centred


def robustness_index(points: Points) -> Interval | None:
    """SO / (SO + OS), over each point's nearest other patients by cosine.

    SO is the rate at which pairs of the same label and another value are neighbours, and OS that of the same value and
    the other label. Rates, not counts, so that 0.5 means no preference however lopsided the cohort is.
    """
    rows = points.rows
    directions = points.vectors / (np.linalg.norm(points.vectors, axis=1, keepdims=True) + 1e-12)
    others = rows.patient[:, None] != rows.patient
    likeness = np.where(others, directions @ directions.T, -np.inf)
    near = likeness >= np.sort(likeness, axis=1)[:, [-min(NEIGHBOURS, len(likeness) - 1)]]
    same_label, same_level = rows.label[:, None] == rows.label, points.level[:, None] == points.level
    kinds = [others & same_label & ~same_level, others & ~same_label & same_level]
    patients = min(int(np.count_nonzero(rows.by_patient(pairs.any(axis=1)))) for pairs in kinds)
    if patients < MIN_PATIENTS:
        return None
    (by_label, by_label_without), (by_level, by_level_without) = (_rate(near & pairs, pairs, rows) for pairs in kinds)
    if not by_label + by_level:
        return None
    without = divide(by_label_without, by_label_without + by_level_without, 1)
    return proportion_interval(Estimate(by_label / (by_label + by_level), without, patients), patients // 2)


def _rate(found: NDArray[np.bool_], pairs: NDArray[np.bool_], rows: Scored) -> tuple[float, Values]:
    """Of all pairs, and without each patient, who leaves both as a point and as a neighbour."""
    top, bottom = (
        each.sum() - sums(rows.patient, each.sum(axis=0) + each.sum(axis=1), rows.cohort_patients)
        for each in (found, pairs)
    )
    return float(found.sum() / pairs.sum()), divide(top, bottom, float(pairs.sum()))

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score

from histoaudit.statistics.auroc import Scored, auroc, effective_patients
from histoaudit.statistics.jackknife import proportion_interval
from histoaudit.statistics.leak import leak_test
from histoaudit.statistics.performance import auroc_alone, performance
from histoaudit.statistics.skill_lost import SkillLost
from histoaudit.statistics.units import Cohort, as_scored
from tests.support.cohorts import scored_cohort


def tied_tiles(seed, count=90, patients=12):
    rng = np.random.default_rng(seed)
    label, patient = rng.random(count) < 0.4, rng.integers(patients, size=count).astype(str)
    return pd.DataFrame(
        {"patient": patient, "slide": patient, "label": label, "score": rng.normal(label - 0.5).round(1)}
    )


def by_definition(rows, strata):
    terms = []
    for stratum in np.unique(strata):
        part = rows.where(strata == stratum)
        positive, negative = part.weight[part.label].sum(), part.weight[~part.label].sum()
        if positive and negative:
            area = roc_auc_score(part.label, part.score, sample_weight=part.weight)
            terms.append((area, positive * negative / (positive + negative)))
    return np.average([area for area, _ in terms], weights=[weight for _, weight in terms])


@given(st.integers(0, 10_000), st.sampled_from([1, 3, 8]))
def test_stratified_auroc_and_its_jackknife_equal_scikit_learn_by_brute_force(seed, levels):
    rows = as_scored(tied_tiles(seed, 60, 5))
    strata = np.random.default_rng(seed).integers(levels, size=60)

    estimate = auroc(rows, strata)

    assert estimate.value == pytest.approx(by_definition(rows, strata), abs=1e-12)
    others = [rows.patient != patient for patient in range(rows.cohort_patients)]
    expected = [by_definition(rows.where(keep), strata[keep]) for keep in others]
    np.testing.assert_allclose(estimate.without_patient, expected, atol=1e-12)


@given(st.integers(0, 10_000))
def test_reported_metrics_equal_scikit_learns(seed):
    tiles = tied_tiles(seed)
    truth, called = tiles["label"], tiles["score"] >= 0
    weights = {"tile": 1 / tiles.groupby("patient")["score"].transform("size"), "tile_unweighted": None}

    for row in performance("internal", tiles, 0):
        weight = {"sample_weight": weights[row.level]}
        assert row.auroc.value == pytest.approx(roc_auc_score(truth, tiles["score"], **weight))
        assert row.weighted_accuracy.value == pytest.approx(balanced_accuracy_score(truth, called, **weight))
        assert row.specificity.value == pytest.approx(recall_score(truth, called, pos_label=False, **weight))


def test_a_patients_score_is_the_median_of_their_slides_medians():
    tiles = pd.DataFrame(
        {"patient": "p", "slide": list("aaabc"), "score": [0.0, 1, 50, 2, 9], "label": True, "fold": 0}
    )
    assert Cohort(tiles, "patient").scored().score.tolist() == [2]


def test_a_one_class_cohort_has_sensitivity_alone():
    (row, *_) = performance("external", tied_tiles(0).assign(label=True), 0)
    assert (row.auroc, row.weighted_accuracy, row.specificity) == (None, None, None)
    assert 0 < row.sensitivity.low < row.sensitivity.value


def test_a_perfect_sensitivity_of_two_patients_leaves_accuracy_unsure():
    patients = pd.DataFrame(
        {"patient": range(80), "slide": range(80), "label": np.arange(80) < 2, "score": np.linspace(1, -1, 80)}
    )

    (row,) = performance("internal", patients, 0.9)

    assert row.weighted_accuracy.low < 0.6 < 0.95 < row.weighted_accuracy.value


def test_intervals_cover_the_truth_when_a_patients_tiles_are_alike():
    rng, shift = np.random.default_rng(0), 2**0.5 * stats.norm.ppf(0.7)
    covered = []
    for _ in range(400):
        patient = np.repeat(np.arange(60), rng.integers(5, 60, 60))
        label = patient % 2 == 0
        score = shift * label + 0.3**0.5 * rng.standard_normal(60)[patient] + 0.7**0.5 * rng.standard_normal(len(label))
        interval = proportion_interval(auroc(Scored(score, label, 1 / np.bincount(patient)[patient], patient, 60)), 30)
        covered.append(interval.low <= 0.7 <= interval.high)
    assert 0.91 <= np.mean(covered) <= 0.98


def test_repeating_tiles_does_not_narrow_an_interval():
    tiles = tied_tiles(0)
    assert auroc(as_scored(pd.concat([tiles] * 7))).margin == pytest.approx(auroc(as_scored(tiles)).margin)


@pytest.mark.parametrize("errors", [0, 1, 2, 30, 62, 63])
def test_one_call_a_patient_has_the_exact_binomial_interval(errors):
    tiles = pd.DataFrame({"patient": range(63), "slide": range(63), "label": False, "score": np.arange(63) < errors})
    (row,) = performance("external", tiles.astype({"score": float}), 0.5)

    exact = stats.binomtest(63 - errors, 63).proportion_ci()
    assert (row.specificity.low, row.specificity.high) == pytest.approx((exact.low, exact.high))


def test_a_perfect_auroc_is_still_uncertain():
    rows = as_scored(pd.DataFrame({"patient": range(30), "score": range(30), "label": np.arange(30) >= 20}))
    interval = proportion_interval(auroc(rows), rows.rarer_class_patients)
    assert (interval.low, interval.value, interval.high) == (pytest.approx(0.025**0.1), 1, 1)


def test_the_interval_of_skill_lost_ends_where_the_contrast_rejects():
    cohort = scored_cohort(0, shortcut=0.8)
    rows = as_scored(cohort)
    lost = SkillLost.paired(auroc(rows), auroc(rows) - auroc(rows, pd.factorize(cohort["attribute:site"])[0]))

    interval = lost.interval()

    assert [lost.is_above(interval.low + step, 0.025) for step in (-1e-6, 1e-6)] == [True, False]
    assert [lost.is_below(interval.high + step, 0.025) for step in (-1e-6, 1e-6)] == [False, True]


def test_effective_patients_count_only_strata_with_both_labels():
    rows = as_scored(pd.DataFrame({"patient": range(30), "score": 0.0, "label": np.arange(30) >= 10}))
    assert effective_patients(rows, (np.arange(30) >= 20).astype(int)) == 20


def test_the_leak_test_has_its_size_when_site_predicts_the_label():
    def p(seed, shortcut=0.0):
        cohort = scored_cohort(seed, patients=60, shortcut=shortcut)
        return leak_test(as_scored(cohort), pd.factorize(cohort["attribute:site"])[0], seed, 0.05).p

    assert 0.02 <= np.mean([p(seed) <= 0.05 for seed in range(300)]) <= 0.08
    assert p(0, shortcut=2) < 0.001


def test_what_an_attribute_predicts_alone_is_neither_flattered_nor_reversed():
    def alone(seed, levels):
        rows = as_scored(scored_cohort(seed))
        return auroc_alone(rows, np.random.default_rng(seed + 1000).integers(levels, size=180))

    cohort = scored_cohort(0, 600)
    high = cohort["attribute:site"].isin(["site 2", "site 3"]).to_numpy()

    assert auroc_alone(as_scored(cohort), high.astype(int)) == pytest.approx(roc_auc_score(cohort["label"], high))
    for levels in (2, 30):
        assert np.mean([alone(seed, levels) for seed in range(100)]) == pytest.approx(0.5, abs=0.02)

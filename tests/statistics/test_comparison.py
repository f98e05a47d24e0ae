"""Paired differences between models."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from histoaudit.statistics.comparison import Contender, compare


def two_models(rng, patients, second_shift=1.0):
    label, common = np.arange(patients) % 2 == 0, rng.normal(size=patients)
    names = [f"p{number}" for number in range(patients)]
    rows = pd.DataFrame({"patient": names, "slide": names, "cohort": "internal", "fold": 0, "label": label})
    return [rows.assign(score=shift * label + common + rng.normal(0, 0.5, patients)) for shift in (1.0, second_shift)]


def test_the_interval_is_delongs_whatever_the_order_and_the_extra_patients():
    first, second = two_models(np.random.default_rng(0), 220, 0.6)
    shared = [each[:200] for each in (first, second)]
    wins = [
        each["score"][each["label"]].to_numpy()[:, None] > each["score"][~each["label"]].to_numpy() for each in shared
    ]
    gap = wins[0].astype(float) - wins[1]
    error = np.sqrt(sum(gap.mean(axis).var(ddof=1) / 100 for axis in (0, 1)))

    (row,) = compare({"a": Contender(first), "b": Contender(shared[1].sample(frac=1, random_state=0))})

    assert row.patients == 200
    assert row.first_auroc == pytest.approx(roc_auc_score(shared[0]["label"], shared[0]["score"]))
    assert row.difference.value == pytest.approx(gap.mean())
    assert row.difference.high - row.difference.value == pytest.approx(stats.norm.ppf(0.975) * error, rel=0.05)


def test_equally_good_models_are_seldom_told_apart():
    rng = np.random.default_rng(1)

    gaps = [
        compare(dict(zip("ab", map(Contender, two_models(rng, 60)), strict=True)))[0].difference for _ in range(100)
    ]

    assert np.mean([each.low <= 0 <= each.high for each in gaps]) >= 0.9


def test_a_lead_that_comes_from_the_site_is_gone_within_sites():
    rng = np.random.default_rng(2)
    honest, _ = two_models(rng, 600)
    honest["attribute:site"] = np.where(honest["label"] ^ (rng.random(600) < 0.1), "A", "B")
    by_site = honest.assign(score=5 * (honest["attribute:site"] == "A") + rng.normal(size=600))

    overall, within = compare({"honest": Contender(honest), "by_site": Contender(by_site)})

    assert within.within == "site"
    assert overall.difference.high < 0 < within.difference.low

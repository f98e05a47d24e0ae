"""Heads, the removal of tiles, and the statistics of bags and embeddings."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.calibration.bags import IGNORING, READS_THE_FEATURE, pass_rates, simulated_risk
from histoaudit.core.encoder_card import HeadRecipe
from histoaudit.core.results import COMPARABLE_COLUMN, NUISANCE_ARMS, REMOVED_COLUMN
from histoaudit.inference.removal import is_comparable, kept_tiles
from histoaudit.models.heads import new_head, trained_head
from histoaudit.statistics.audit import audit
from histoaudit.statistics.embeddings import NEIGHBOURS, embedding_risk
from histoaudit.statistics.evidence import Evidence
from histoaudit.training.fit_head import LabelledBags, fit_head
from tests.support.cohorts import claim, edits_of, scored_cohort

CPU = torch.device("cpu")


@torch.no_grad()
def test_bags_scored_together_match_gated_attention_on_each_alone():
    generator, sizes = torch.Generator().manual_seed(0), [5, 1, 30]
    features = torch.randn(sum(sizes), 6, generator=generator)
    head = new_head("attention", features, generator)
    head.classify.weight.normal_(generator=generator)
    head.attend.weight.mul_(50)

    found = head(features, torch.tensor(sizes))

    for bag, score, attention in zip(features.split(sizes), found.bags, found.attention.split(sizes), strict=True):
        hidden = head.embed((bag - features.mean(0)) / features.std(0, correction=0)).relu()
        weights = head.attend(head.content(hidden).tanh() * head.gate(hidden).sigmoid())[:, 0].softmax(0)
        torch.testing.assert_close((score, attention), (head.classify(weights @ hidden)[0], weights))


def needle_bags(seed, count):
    """One tile in each positive bag of 40 stands out."""
    labels, features = (
        np.arange(count) % 2 == 0,
        torch.randn(count, 40, 4, generator=torch.Generator().manual_seed(seed)),
    )
    features[labels, 0, 0] += 6
    return LabelledBags(features.flatten(0, 1), np.full(count, 40), labels)


def test_attention_finds_a_needle_that_the_mean_dilutes_and_a_seed_repeats():
    def fitted(kind):
        return fit_head(kind, needle_bags(0, 96), needle_bags(1, 32), HeadRecipe(learning_rate=0.01), 0, CPU).weights

    test, weights = needle_bags(2, 200), {kind: fitted(kind) for kind in ("attention", "linear")}
    with torch.no_grad():
        found = {
            kind: trained_head(kind, each)(test.features, torch.tensor(test.sizes)) for kind, each in weights.items()
        }

    assert roc_auc_score(test.labels, found["attention"].bags) > 0.97
    assert 0.6 < roc_auc_score(test.labels, found["linear"].bags) < 0.85
    assert (found["attention"].attention.view(200, 40)[test.labels].argmax(1) == 0).float().mean() > 0.95
    torch.testing.assert_close(fitted("attention"), weights["attention"], rtol=0, atol=0)


def test_a_feature_that_was_silent_in_training_does_not_swamp_another_cohort():
    def bags(seed, spread):
        labels, features = np.arange(200) % 2 == 0, torch.randn(200, 8, generator=torch.Generator().manual_seed(seed))
        features[labels, 0] += 3
        features[:, 4:] *= spread
        return LabelledBags(features, np.ones(200, int), labels)

    fitted = fit_head("linear", bags(0, 1e-4), bags(1, 1e-4), HeadRecipe(epochs=2), 0, CPU)
    abroad = bags(2, 0.5)

    scores = trained_head("linear", fitted.weights)(abroad.features, torch.tensor(abroad.sizes)).bags
    assert roc_auc_score(abroad.labels, scores.detach()) > 0.8  # near 0.5 if each is scaled by its own spread


@given(st.lists(st.one_of(st.floats(0, 1), st.sampled_from([0.0, 1.0, np.nan])), min_size=1, max_size=30))
def test_controls_lose_as_many_tiles_and_no_bag_is_emptied(shares):
    shares = np.array(shares)

    kept = kept_tiles(shares, 5, np.random.default_rng(0))

    assert len(set(kept.sum(axis=1))) == 1
    assert kept.any(axis=1).all()
    assert kept[:, np.isnan(shares)].all()
    assert all(gone > stays for gone, stays in itertools.product(shares[~kept[0]], shares[kept[0] & (shares >= 0)]))


@pytest.mark.parametrize("inside", [1, 9])
def test_all_of_a_lesion_is_removed_whatever_its_size(inside):
    shares = (np.arange(10) < inside).astype(float)

    assert kept_tiles(shares, 5, np.random.default_rng(0))[0].tolist() == (shares == 0).tolist()


@pytest.mark.parametrize(
    ("shares", "comparable"),
    [([0, 1], True), ([0, 0, np.nan], True), ([1, 1, np.nan], False), ([0.3], False), ([np.nan, np.nan], False)],
)
def test_a_bag_that_must_keep_the_feature_is_not_compared(shares, comparable):
    shares = np.array(shares, float)

    assert is_comparable(shares, kept_tiles(shares, 5, np.random.default_rng(0))[0]) == comparable


@pytest.mark.parametrize("name", [READS_THE_FEATURE, *IGNORING])
def test_the_check_on_bags_passes_only_heads_that_read_the_feature(name):
    assert pass_rates(name, [400], cohorts=4, seed=1) == [100 * (name == READS_THE_FEATURE)]


@pytest.fixture(scope="module")
def honest():
    scores = pd.concat([scored_cohort(0, 300, 2), scored_cohort(1, 300, 2, cohort="abroad")], ignore_index=True)
    return scores, edits_of(scores, 0).assign(**{REMOVED_COLUMN: 0.3, COMPARABLE_COLUMN: 1.0})


def verdict_of(scores, edits, **evidence):
    found = audit(
        claim(relies_on="Tumor outlines", bags=True), Evidence(scores, edits, trained_on_patients=0, **evidence)
    )
    return found.verdict, [(each.subject, each.outcome) for each in found.checks if each.outcome != "pass"]


def test_without_the_stain_check_a_perfect_record_is_not_trustworthy(honest):
    scores, edits = honest

    assert verdict_of(scores, edits) == ("trustworthy", [])
    assert verdict_of(scores, edits.drop(columns=list(NUISANCE_ARMS)), from_feature_files=True) == (
        "inconclusive",
        [("stain", "not_run")],
    )


@pytest.mark.parametrize("column", [COMPARABLE_COLUMN, REMOVED_COLUMN])
def test_a_feature_that_was_sought_in_one_class_or_found_in_none_clears_nothing(honest, column):
    scores, edits = honest
    edits = edits.assign(**{column: 1.0 * edits["label"] * (column == COMPARABLE_COLUMN)})

    assert verdict_of(scores, edits) == ("inconclusive", [("Tumor outlines", "not_run")])


def test_the_indicators_tell_an_encoder_of_the_label_from_one_of_the_site():
    of_label, of_site = (simulated_risk(300, *effects, np.random.default_rng(0)) for effects in ((6, 0), (0, 6)))

    # The site goes with the label in this cohort, so a probe that ignored the label would find it in both.
    assert of_label.decoding_auroc.low < 0.5 < of_label.decoding_auroc.high
    assert of_label.robustness_index.low > 0.8
    assert of_site.decoding_auroc.low > 0.95
    assert of_site.robustness_index.high < 0.2


def test_the_robustness_index_counts_other_patients_among_the_nearest():
    rng = np.random.default_rng(0)
    label, site = np.arange(80) % 2 == 0, np.arange(80) // 40
    vectors = rng.standard_normal((80, 5)) + np.outer(label, [2, 0, 0, 0, 0]) + np.outer(site, [0, 1, 0, 0, 0])
    near = NearestNeighbors(n_neighbors=NEIGHBOURS, metric="cosine").fit(vectors).kneighbors(return_distance=False)
    same_label, same_site = label[near] == label[:, None], site[near] == site[:, None]
    by_label, by_site = (same_label & ~same_site).sum(), (~same_label & same_site).sum()
    groups = pd.DataFrame({"patient": range(80), "label": label, "attribute:site": site})

    # Each patient has three slides alike, which must be neither neighbours nor more evidence.
    found = embedding_risk("site", pd.concat([groups] * 3, ignore_index=True), np.tile(vectors, (3, 1)), 0)

    assert found.robustness_index.value == pytest.approx(by_label / (by_label + by_site))
    assert found.robustness_index == embedding_risk("site", groups, vectors, 0).robustness_index


@pytest.mark.parametrize("site", [np.zeros(60, int), np.arange(60) % 2, np.arange(60) < 5])
def test_no_indicator_is_given_for_a_site_that_is_constant_or_is_the_label(site):
    groups = pd.DataFrame({"patient": range(60), "label": np.arange(60) % 2 == 0, "attribute:site": site})

    found = embedding_risk("site", groups, np.random.default_rng(0).standard_normal((60, 4)), 0)

    assert (found.decoding_auroc, found.robustness_index) == (None, None)


@pytest.mark.parametrize(("masked_keeps", "outcome"), [(0.0, "pass"), (0.5, "undecided")])
def test_a_feature_of_one_class_must_hold_most_of_the_skill(honest, masked_keeps, outcome):
    scores, _ = honest
    edits = edits_of(scores, 0, masked_keeps).assign(**{COMPARABLE_COLUMN: 1.0, REMOVED_COLUMN: 0.3})

    _, open_checks = verdict_of(scores, edits.assign(**{REMOVED_COLUMN: 0.3 * edits["label"]}))

    assert verdict_of(scores, edits) == ("trustworthy", [])
    assert dict(open_checks).get("Tumor outlines", "pass") == outcome

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from histoaudit.core.errors import InputError
from histoaudit.statistics.audit import Evidence, audit
from tests.support.cohorts import claim, masking_of, scored_cohort

FULL = claim(relies_on="nuclei")


def evidence(seed=0, external_biology=1.5, masking=None, **model):
    internal = scored_cohort(seed, **{"biology": 1.5} | model)
    scores = pd.concat([internal, scored_cohort(seed + 1, biology=external_biology, cohort="far")], ignore_index=True)
    return Evidence(scores, masking_of(scores, seed, **masking or {}))


def verdict(*arguments):
    result = audit(*arguments)
    return result.verdict, result.reason_code


def check(result, kind, subject=None):
    return next(each for each in result.checks if each.kind == kind and subject in (None, each.subject))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({}, ("trustworthy", "all_checks_passed")),
        ({"biology": 0, "shortcut": 2, "patients": 400}, ("deceptive", "confounded")),
        ({"external_biology": 0}, ("deceptive", "does_not_transfer")),
        ({"biology": 4, "external_biology": 0.65}, ("inconclusive", "does_not_transfer")),
        ({"biology": 0, "patients": 800}, ("not_predictive", "no_skill")),
        ({"biology": -1.5}, ("inconclusive", "scores_reversed")),
        ({"patients": 15}, ("inconclusive", "too_few_patients")),
        ({"shortcut": 1, "patients": 2000}, ("inconclusive", "reads_attribute")),
        ({"biology": 0.6, "shortcut": 1, "patients": 4000}, ("inconclusive", "partly_confounded")),
        ({"masking": {"masked_keeps": 1}}, ("inconclusive", "mechanism_unproven")),
        ({"masking": {"control_keeps": 0.1}}, ("inconclusive", "control_invalid")),
    ],
)
def test_each_kind_of_model_gets_its_verdict(model, expected):
    assert verdict(FULL, evidence(**model)) == expected


@settings(max_examples=25)
@given(
    st.integers(0, 1000), st.sets(st.sampled_from(["external", "masking", "attribute", "claim", "class"]), min_size=1)
)
def test_removing_an_input_never_leaves_a_model_trustworthy(seed, removed):
    whole = evidence(seed)
    scores = whole.scores
    if "external" in removed:
        scores = scores[scores["cohort"] == "internal"]
    if "class" in removed:
        scores = scores[(scores["cohort"] == "internal") | scores["label"]]
    declared = claim(
        attributes=[] if "attribute" in removed else ["site"], relies_on="" if "claim" in removed else "nuclei"
    )

    assert audit(declared, Evidence(scores, None if "masking" in removed else whole.masking)).verdict == "inconclusive"


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_row_order_and_patient_names_change_nothing(seed):
    whole = evidence(seed, shortcut=0.4)
    names = dict(zip(whole.scores["patient"], np.random.default_rng(seed).permutation(360).astype(str), strict=True))

    def disguised(table):
        return table.assign(patient=table["patient"].map(names)).sample(frac=1, random_state=seed)

    first, second = audit(FULL, whole), audit(FULL, Evidence(disguised(whole.scores), disguised(whole.masking)))

    assert [(c.detail, c.leak_p) for c in first.checks] == [(c.detail, c.leak_p) for c in second.checks]


def test_honest_models_are_not_convicted_and_shortcuts_are():
    def convicted(**model):
        audits = (audit(claim(), Evidence(scored_cohort(seed, **model))) for seed in range(60))
        return np.mean([each.verdict == "deceptive" for each in audits])

    assert convicted(patients=60) == 0
    assert convicted(biology=0, shortcut=2) >= 0.9


def test_noisy_labels_and_explaining_columns_never_convict():
    shortcut = Evidence(scored_cohort(0, 400, biology=0, shortcut=2))

    explained = audit(claim(attributes=[], explains=["site"]), shortcut)

    assert verdict(claim(label_error=0.2), shortcut) == ("inconclusive", "label_error")
    assert explained.verdict == "inconclusive"
    assert explained.explains[0].skill_lost.value > 0.5


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        (lambda table: table["label"].astype(str), "cannot_be_separated"),
        (lambda table: table["label"].astype(str) + (table.index // 8).astype(str), "cannot_be_separated"),
        (lambda table: table["attribute:site"].mask(table.index % 5 == 0, ""), "missing_input"),
        (lambda table: "the only one", "missing_input"),
    ],
)
def test_an_attribute_that_cannot_be_checked_clears_nothing(site, expected):
    whole = evidence()
    assert verdict(FULL, Evidence(whole.scores.assign(**{"attribute:site": site}), whole.masking)) == (
        "inconclusive",
        expected,
    )


def test_a_constant_attribute_does_not_block_when_another_passes():
    whole = evidence()
    scores = whole.scores.assign(**{"attribute:scanner": "AT2"})
    assert (
        audit(claim(attributes=["site", "scanner"], relies_on="nuclei"), Evidence(scores, whole.masking)).verdict
        == "trustworthy"
    )


def test_a_continuous_shortcut_is_caught_in_quintiles():
    rng = np.random.default_rng(0)
    age = rng.normal(60, 10, 400)
    scores = scored_cohort(0, 400).assign(label=age + rng.normal(0, 10, 400) > 60, score=age + rng.normal(0, 3, 400))

    result = audit(claim(attributes=["age"]), Evidence(scores.assign(**{"attribute:age": age.round(1).astype(str)})))

    assert (result.verdict, "quintile" in result.reason) == ("deceptive", True)


def test_a_model_that_only_tells_patients_apart_fails_within_them():
    rng = np.random.default_rng(0)
    patients = scored_cohort(0, 120, biology=3)
    tiles = patients.loc[patients.index.repeat(10)].reset_index(drop=True)
    tiles = tiles.assign(
        label=tiles["label"] ^ (tiles.index % 10 == 0), score=tiles["score"] + rng.normal(0, 0.3, 1200)
    )

    result = audit(claim(), Evidence(tiles))

    assert (result.unit, result.verdict, check(result, "confounder", "patient").outcome) == (
        "tile",
        "deceptive",
        "fail",
    )


def test_fold_offsets_are_ranked_away_only_where_folds_are_alike():
    scores = scored_cohort(0, 300, biology=1.5).sort_values("label").assign(fold=np.arange(300) % 3)
    by_site = scores.assign(fold=pd.factorize(scores["attribute:site"])[0])

    plain = audit(claim(), Evidence(scores))
    offset = audit(claim(), Evidence(scores.assign(score=scores["score"] + 10 * scores["fold"])))

    assert (offset.ranked_within_fold, offset.auroc) == (True, plain.auroc)
    assert not audit(claim(), Evidence(by_site)).ranked_within_fold


def test_leaks_and_lost_patients_stop_the_audit():
    whole = evidence()
    copied = whole.scores.assign(slide_sha256=whole.scores["slide_sha256"].replace("far-0000", "internal-0000"))
    twice = pd.concat([whole.scores, whole.scores[:1].assign(fold=1)])

    assert verdict(FULL, Evidence(copied, whole.masking)) == ("inconclusive", "duplicate_slides")
    assert verdict(FULL, Evidence(twice, whole.masking)) == ("inconclusive", "leakage")
    for cohort in ("internal", "far"):
        assert verdict(FULL, Evidence(whole.scores, whole.masking, {cohort: 21})) == ("inconclusive", "missing_scores")
        assert verdict(FULL, Evidence(whole.scores, whole.masking, {cohort: 20}))[0] == "trustworthy"


def test_a_score_that_is_not_a_number_is_refused():
    with pytest.raises(InputError, match="finite"):
        audit(claim(), Evidence(scored_cohort(0).assign(score=np.nan)))

import functools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from histoaudit.core.errors import InputError
from histoaudit.statistics.audit import audit
from histoaudit.statistics.evidence import Evidence as AnyEvidence
from tests.support.cohorts import claim, edits_of, scored_cohort

Evidence = functools.partial(AnyEvidence, trained_on_patients=0)
FULL = claim(relies_on="nuclei")


def evidence(seed=0, external_biology=1.5, masking=None, **model):
    internal = scored_cohort(seed, **{"biology": 1.5} | model)
    scores = pd.concat([internal, scored_cohort(seed + 1, biology=external_biology, cohort="far")], ignore_index=True)
    return Evidence(scores, edits_of(scores, seed, **masking or {}))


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
        ({"masking": {"stain_removed": 0}}, ("inconclusive", "suspected")),
        ({"masking": {"ink_removed": 0}}, ("inconclusive", "suspected")),
        ({"masking": {"stain_removed": 0.1, "stain_sham": 0.1}}, ("inconclusive", "control_invalid")),
    ],
)
def test_each_kind_of_model_gets_its_verdict(model, expected):
    assert verdict(FULL, evidence(**model)) == expected


def test_a_model_that_masking_only_makes_noisier_is_not_cleared():
    whole = evidence(patients=400)
    noise = np.random.default_rng(0).normal(0, 3, len(whole.edits))
    erratic = Evidence(whole.scores, whole.edits.assign(masked=whole.edits["score"] + noise))

    found = check(audit(FULL, erratic), "feature")

    assert found.skill_lost.low > 0.1
    assert (found.outcome, found.reason_code) == ("undecided", "mechanism_unproven")


INPUTS = ["external", "edits", "attribute", "claim", "class", "overlap"]


@settings(max_examples=40)
@given(st.integers(0, 1000), st.sets(st.sampled_from(INPUTS), min_size=1), st.sampled_from([0, 0.6, 2]))
def test_removing_an_input_never_leaves_a_model_trustworthy(seed, removed, shortcut):
    whole = evidence(seed, shortcut=shortcut)
    scores = whole.scores
    if "external" in removed:
        scores = scores[scores["cohort"] == "internal"]
    if "class" in removed:
        scores = scores[(scores["cohort"] == "internal") | scores["label"]]
    declared = claim(
        attributes=[] if "attribute" in removed else ["site"], relies_on="" if "claim" in removed else "nuclei"
    )
    edits, overlap = None if "edits" in removed else whole.edits, None if "overlap" in removed else 0

    result = audit(declared, Evidence(scores, edits, trained_on_patients=overlap))

    assert result.verdict != "trustworthy"
    assert result.not_tested
    assert bool(result.missing) == (result.verdict == "inconclusive")


@settings(max_examples=15)
@given(st.integers(0, 1000))
def test_row_order_and_patient_names_change_nothing(seed):
    whole = evidence(seed, shortcut=0.4)
    names = dict(zip(whole.scores["patient"], np.random.default_rng(seed).permutation(360).astype(str), strict=True))

    def disguised(table):
        return table.assign(patient=table["patient"].map(names)).sample(frac=1, random_state=seed)

    first, second = audit(FULL, whole), audit(FULL, Evidence(disguised(whole.scores), disguised(whole.edits)))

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
    assert verdict(FULL, Evidence(whole.scores.assign(**{"attribute:site": site}), whole.edits)) == (
        "inconclusive",
        expected,
    )


def test_a_constant_attribute_does_not_block_when_another_passes():
    whole = evidence()
    scores = whole.scores.assign(**{"attribute:scanner": "AT2"})
    assert (
        audit(claim(attributes=["site", "scanner"], relies_on="nuclei"), Evidence(scores, whole.edits)).verdict
        == "trustworthy"
    )


def test_a_continuous_shortcut_is_caught_in_quintiles():
    rng = np.random.default_rng(0)
    age = rng.normal(60, 10, 400)
    scores = scored_cohort(0, 400).assign(label=age + rng.normal(0, 10, 400) > 60, score=age + rng.normal(0, 3, 400))

    result = audit(claim(attributes=["age"]), Evidence(scores.assign(**{"attribute:age": age.round(1).astype(str)})))

    assert (result.verdict, "similar age" in result.reason) == ("deceptive", True)


def test_a_model_that_only_tells_patients_apart_fails_within_them():
    rng = np.random.default_rng(0)
    patients = scored_cohort(0, 120, biology=3)
    tiles = patients.loc[patients.index.repeat(10)].reset_index(drop=True)
    tiles = tiles.assign(
        label=tiles["label"] ^ ((tiles.index % 10 < 5) & (tiles.index < 300)),
        score=tiles["score"] + rng.normal(0, 0.3, 1200),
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


@pytest.mark.parametrize("offset_per_site", [1.5, -0.6])
def test_with_a_fold_for_each_site_offsets_neither_convict_an_honest_model_nor_hide_its_skill(offset_per_site):
    scores = scored_cohort(0, 600, biology=0.5)
    site = scores["attribute:site"].str[-1].astype(int)
    scores["score"] += offset_per_site * site

    assert verdict(claim(), Evidence(scores.assign(fold=site))) == ("inconclusive", "fold_offsets")
    assert verdict(claim(), Evidence(scores))[0] == ("deceptive" if offset_per_site > 0 else "not_predictive")


def test_a_count_just_short_of_what_is_needed_is_not_rounded_up_to_it():
    scores = scored_cohort(0, 60, biology=3)
    shared = scores.groupby("label").cumcount() < np.where(scores["label"], 9, 11)  # worth 19.8 patients
    scores["attribute:site"] = scores["label"].astype(str).mask(shared, "shared")

    assert "worth 19 patients, and the check needs 20" in check(audit(claim(), Evidence(scores)), "confounder").detail


def test_small_folds_do_not_excuse_a_shortcut():
    scores = scored_cohort(0, biology=0, shortcut=2).assign(fold=np.arange(180) % 15)

    assert verdict(claim(), Evidence(scores)) == ("deceptive", "confounded")


def test_stray_wrong_labels_do_not_convict_an_honest_tile_model():
    rng = np.random.default_rng(0)
    patients = scored_cohort(0, 200, biology=3)
    tiles = patients.loc[patients.index.repeat(10)].reset_index(drop=True)
    tiles = tiles.assign(
        label=tiles["label"] ^ (rng.random(2000) < 0.04), score=tiles["score"] + rng.normal(0, 0.3, 2000)
    )

    by_patient = check(audit(claim(), Evidence(tiles)), "confounder", "patient")

    assert (by_patient.outcome, by_patient.skill_lost.value > 0.5) == ("undecided", True)


def test_leaks_and_lost_patients_stop_the_audit():
    whole = evidence()
    twice = pd.concat([whole.scores, whole.scores[:1].assign(fold=1)])

    assert verdict(FULL, replace(whole, scores=twice)) == ("inconclusive", "leakage")
    assert verdict(FULL, replace(whole, trained_on_patients=1)) == ("inconclusive", "leakage")
    assert verdict(FULL, replace(whole, trained_on_patients=None)) == ("inconclusive", "unknown_training_overlap")
    for cohort in ("internal", "far"):
        assert verdict(FULL, replace(whole, missing_patients={cohort: 21})) == ("inconclusive", "missing_scores")
        assert verdict(FULL, replace(whole, missing_patients={cohort: 20}))[0] == "trustworthy"


def test_a_nuisance_convicts_only_if_it_was_declared():
    reads_stain = evidence(masking={"stain_removed": 0})
    assert verdict(claim(relies_on="nuclei", nuisances=["stain"]), reads_stain) == ("deceptive", "reads_nuisance")


def test_a_declared_nuisance_that_was_not_edited_is_an_open_question():
    result = audit(claim(nuisances=["ink"]), replace(evidence(), edits=None))

    ink = check(result, "nuisance", "ink")
    assert (ink.required, ink.outcome, ink.reason_code) == (True, "not_run", "missing_input")
    assert ink.remedy in result.missing


def hidden_shortcut(values):
    """The model reads only `values`, which go with the label. Site is innocent."""
    rng = np.random.default_rng(0)
    whole = evidence(patients=len(values))
    marked = np.asarray(values, float) > np.mean(np.asarray(values, float))
    label = marked ^ (rng.random(len(values)) < 0.15)
    internal = whole.scores[: len(values)].assign(label=label, score=3 * marked + rng.standard_normal(len(values)))
    scores = pd.concat([internal, whole.scores[len(values) :]])
    return Evidence(scores, edits_of(scores, 0))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("scanner", "inconclusive"),
        ("stain hue:eosin red", "inconclusive"),
        ("sharpness", "inconclusive"),
        ("tissue area", "trustworthy"),
    ],
)
def test_a_measured_shortcut_blocks_but_never_convicts(name, expected):
    values = np.arange(300) % 2 + np.random.default_rng(0).normal(0, 0.05, 300)
    given = hidden_shortcut(values)
    slides = given.scores[:300][["slide", "patient"]].assign(
        **{f"measured:{name}": values.round(4).astype(str), "measured:ink": "clean"}
    )

    result = audit(FULL, replace(given, slides=slides))

    assert audit(FULL, given).verdict == "trustworthy"
    assert result.verdict == expected
    assert result.undeclared[0].reason_code == ("lead" if expected == "trustworthy" else "undeclared_shortcut")
    assert (name.split(":")[0] in result.reason) == (expected == "inconclusive")


@pytest.mark.parametrize("kind", ["numbered batches", "mostly zero", "mostly the maximum"])
def test_no_way_of_numbering_an_attribute_hides_its_shortcut(kind):
    marked, row = np.arange(320) // 8 % 2, np.arange(320)
    values = {
        "numbered batches": row // 8,
        "mostly zero": marked * (1 + row / 7),
        "mostly the maximum": 100 - marked * (1 + row / 7),
    }
    given = hidden_shortcut(marked)
    scores = given.scores.assign(
        **{"attribute:x": pd.Series(values[kind]).astype(str).reindex(given.scores.index, fill_value="")}
    )

    assert (
        audit(claim(attributes=["site", "x"], relies_on="nuclei"), replace(given, scores=scores)).verdict == "deceptive"
    )


def test_two_partial_shortcuts_are_caught_when_crossed():
    rng = np.random.default_rng(0)
    first, second = rng.random((2, 1500)) < 0.5
    label = rng.random(1500) < np.array([0.1, 0.5, 0.9])[first.astype(int) + second]
    scores = scored_cohort(0, 1500).assign(label=label, score=first + 1.0 * second + rng.normal(0, 0.2, 1500))
    scores = scores.assign(**{"attribute:a": first.astype(str), "attribute:b": second.astype(str)})

    result = audit(claim(attributes=["a", "b"]), Evidence(scores))

    assert [each.subject for each in result.checks if each.outcome == "fail"] == ["a x b"]


def test_the_patients_that_are_asked_for_mostly_settle_it():
    def shortcut(seed, patients):
        return audit(claim(), Evidence(scored_cohort(seed, patients, biology=0, shortcut=2)))

    unsure = [each for each in (shortcut(seed, 50) for seed in range(60)) if each.reason_code == "suspected"]
    asked = [each.more_patients for each in unsure if each.more_patients]

    assert len(asked) >= 10
    assert all(
        f"about {each.more_patients} more would settle it" in each.reason for each in unsure if each.more_patients
    )
    assert np.mean([shortcut(100 + seed, 50 + more).verdict == "deceptive" for seed, more in enumerate(asked)]) >= 0.7


def test_a_score_that_is_not_a_number_is_refused():
    with pytest.raises(InputError, match="finite"):
        audit(claim(), Evidence(scored_cohort(0).assign(score=np.nan)))

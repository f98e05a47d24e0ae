"""The regressions on subtypes and the agreement between networks, against independent fits."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import expit

from histoaudit.statistics.agreement import agreement
from histoaudit.statistics.regression import fit_logistic
from histoaudit.statistics.subtypes import SUBTYPES, mutation_on_subtypes, presence_flags, score_on_subtypes
from tests.support.needs import shared


@pytest.fixture(scope="module")
def tcga():
    return pd.read_csv(shared("molecular/expected_labels_gdc.csv"))


def regions(seed, patients=20, each=11):
    """The mutation is the patient's, and unrelated to the subtypes, which mostly are the patient's too."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), each)
    flags = (rng.random((patients, 3)) < 0.5)[patient] ^ (rng.random((len(patient), 3)) < 0.1)
    return pd.DataFrame(flags, columns=SUBTYPES[:3]), pd.Series(patient % 2 == 0), pd.Series(patient)


def test_kras_against_egfr_matches_the_reference_fits(tcga):
    expected = json.loads(shared("molecular/expected.json").read_text())["logit_KRAS_vs_EGFR"]["fits"]

    for reference in expected:
        names = reference["formula"].removeprefix("KRAS~").split("+")
        fit = mutation_on_subtypes(presence_flags(tcga["subtype"], names), tcga["label"] == "KRAS", tcga["patient"])

        assert (fit.method, fit.rows, [term.subtype for term in fit.terms]) == ("maximum_likelihood", 79, names)
        assert fit.notes == ["Rows without a subtype, left out: 143."]
        for term in fit.terms:
            found = {"coef": term.coefficient, "se": term.standard_error, "stat": term.z}
            assert found | {"p_two_sided": term.p_two_sided} == pytest.approx(reference[term.subtype], abs=5e-5)
            assert term.p_one_sided == pytest.approx(stats.norm.sf(abs(term.z)))


def test_separation_on_real_subtypes_gives_firths_estimate_and_says_so(tcga):
    known = tcga.dropna()  # every mucinous tumour here has KRAS
    flags, kras = presence_flags(known["subtype"]), known["label"] == "KRAS"
    design = np.column_stack([flags, np.ones(len(flags))])

    def penalised(coefficients):
        p = expit(design @ coefficients)
        return -np.log(np.where(kras, p, 1 - p)).sum() - np.linalg.slogdet(design.T * p * (1 - p) @ design)[1] / 2

    fit = mutation_on_subtypes(flags, kras, known["patient"])

    assert fit.method == "firth"
    assert "Firth" in fit.notes[-1]
    direct = optimize.minimize(penalised, np.zeros(7)).x
    np.testing.assert_allclose([term.coefficient for term in fit.terms], direct[:6], atol=1e-3)


@given(st.lists(st.integers(0, 9), min_size=4, max_size=4).filter(lambda n: n[0] + n[1] and n[2] + n[3]))
def test_one_flag_gives_the_odds_ratio_with_a_half_added_only_for_an_empty_cell(counts):
    flag, outcome = np.repeat([1.0, 1, 0, 0], counts), np.repeat([1.0, 0, 1, 0], counts)
    a, b, c, d = np.array(counts) + 0.5 * (0 in counts)

    fit = fit_logistic(np.column_stack([flag, np.ones(len(flag))]), outcome)

    assert (fit.method == "firth") == (0 in counts)
    assert fit.coefficients[0] == pytest.approx(np.log(a * d / (b * c)), abs=1e-5)


@pytest.mark.parametrize(
    ("cell", "present"),
    [
        ("Micropapillary predom Adc", {"micropapillary"}),
        ("micro-papillary", {"micropapillary"}),
        ("ACINAR;solid + papillary", {"acinar", "solid", "papillary"}),
        ("lepidic_predominant, non-mucinous", {"lepidic"}),
        ("nonmucinous acinar, no solid", {"acinar"}),
        ("Adenocarcinoma, NOS", set()),
    ],
)
def test_a_cell_names_its_subtypes(cell, present):
    flags = presence_flags(pd.Series([cell, "NA", None]))

    assert set(flags.columns[flags.iloc[0] == 1]) == present
    assert flags.iloc[1:].isna().all(axis=None)


def test_with_one_subtype_a_row_the_commonest_is_the_reference():
    subtype = pd.Series(["solid"] * 10 + ["acinar"] * 20)
    positive = pd.Series([True] * 8 + [False] * 2 + [True] * 5 + [False] * 15)

    fit = mutation_on_subtypes(presence_flags(subtype), positive, pd.Series(range(30)))

    assert [(term.subtype, term.coefficient) for term in fit.terms] == [("solid", pytest.approx(np.log(12)))]
    assert "'lepidic'" in fit.notes[0]
    assert "reference" in fit.notes[1]
    assert "'acinar'" in fit.notes[1]


def test_errors_by_patient_are_the_bias_reduced_sandwich():
    flags, positive, patients = regions(0)
    design = np.column_stack([flags, np.ones(len(flags))])
    gee = sm.GEE(positive.to_numpy(float), design, patients, family=sm.families.Binomial()).fit(cov_type="bias_reduced")

    errors = fit_logistic(design, positive.to_numpy(float)).errors_by_patient(patients.to_numpy())

    np.testing.assert_allclose(errors, gee.bse, rtol=1e-5)


def test_regions_of_twenty_patients_fool_the_papers_test_but_not_the_corrected_one():
    fits = [mutation_on_subtypes(*regions(seed), level="region") for seed in range(200)]

    assert np.mean([any(term.p_one_sided < 0.05 for term in fit.terms) for fit in fits]) > 0.7
    assert np.mean([any((term.p_corrected or 1) < 0.05 for term in fit.terms) for fit in fits]) <= 0.05


def test_given_the_label_only_a_model_that_reads_subtype_shows_it():
    rng = np.random.default_rng(0)
    solid, patients = rng.random(400) < 0.5, pd.Series(range(400))
    flags, positive = pd.DataFrame({"solid": solid}), pd.Series(rng.random(400) < np.where(solid, 0.8, 0.2))
    honest, shortcut = (pd.Series(2 * cue + rng.standard_normal(400)) for cue in (positive, solid))

    (papers,) = score_on_subtypes(flags, honest, patients).terms

    line = stats.linregress(solid.astype(float), honest)
    assert (papers.coefficient, papers.standard_error) == pytest.approx((line.slope, line.stderr))
    assert papers.p_corrected < 0.001
    assert score_on_subtypes(flags, honest, patients, positive).terms[0].p_corrected > 0.05
    assert score_on_subtypes(flags, shortcut, patients, positive).terms[0].p_corrected < 0.001


@given(
    st.lists(
        st.tuples(st.sampled_from(["", "solid", "acinar", "solid; acinar", "other"]), st.booleans(), st.integers(0, 7)),
        max_size=14,
    )
)
def test_thin_data_gives_terms_or_says_why_not(rows):
    table = pd.DataFrame(rows, columns=["subtype", "positive", "patient"])
    flags, positive, patients = presence_flags(table["subtype"]), table["positive"], table["patient"]

    for fit in (
        mutation_on_subtypes(flags, positive, patients),
        score_on_subtypes(flags, 1.0 * positive, patients),
        score_on_subtypes(flags, 1.0 * patients, patients, positive),
    ):
        assert bool(fit.terms) != any(note.startswith("Not estimable") for note in fit.notes)
        assert all(term.p_corrected is None or term.p_corrected >= term.p_two_sided - 1e-9 for term in fit.terms)


def test_agreement_of_two_published_models_matches_scipy():
    tables = {
        name: pd.read_csv(shared(f"scores/tcga_luad_CTransPath_{name}.csv"), index_col=0) for name in ("CLAM", "SGraph")
    }
    scores = pd.DataFrame({name: table["P_KRAS"] for name, table in tables.items()})
    reference = stats.pearsonr(*scores.dropna().to_numpy().T)

    (pair,) = agreement(scores, scores.index.to_series(), seed=0)

    assert (pair.first, pair.second, pair.rows) == ("CLAM", "SGraph", len(scores.dropna()))
    assert (pair.r.value, pair.patient_r) == pytest.approx((reference.statistic,) * 2)
    assert (pair.r.low, pair.r.high) == pytest.approx(reference.confidence_interval(), abs=0.03)
    assert pair.p == pytest.approx(reference.pvalue, abs=0.005)


def test_the_randomisation_test_matches_the_exact_one():
    scores = pd.DataFrame(np.random.default_rng(1).standard_normal((7, 2)), columns=["a", "b"])
    exact = stats.permutation_test(
        (scores["a"],),
        lambda a: abs(np.corrcoef(a, scores["b"])[0, 1]),
        permutation_type="pairings",
        alternative="greater",
    )

    assert agreement(scores, pd.Series(range(7)), seed=0)[0].p == pytest.approx(exact.pvalue, abs=0.015)


def test_many_tiles_of_few_patients_do_not_make_unrelated_models_agree():
    patients, pairs = pd.Series(np.repeat(np.arange(20), 50)), []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        scores = pd.DataFrame(
            rng.standard_normal((20, 2))[patients] + rng.standard_normal((1000, 2)), columns=["a", "b"]
        )
        pairs += agreement(scores, patients, seed)

    assert np.mean([pair.p < 0.05 for pair in pairs]) <= 0.1
    assert np.mean([pair.r.low < 0 < pair.r.high for pair in pairs]) >= 0.9


def test_constant_and_identical_scores():
    scores = pd.DataFrame({"a": np.arange(30.0), "same": np.arange(30.0), "flat": 0.1})

    same, flat, _ = agreement(scores, pd.Series(range(30)), seed=0)

    assert (same.r.value, same.p) == pytest.approx((1, 1e-4))
    assert (flat.r, flat.patient_r, flat.p) == (None, None, None)


def test_statsmodels_is_imported_only_for_a_fit():
    code = "import sys, histoaudit.api, histoaudit.statistics.subtypes; sys.exit('statsmodels' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""The paper's bootstrap and its three conclusions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import ndtri
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from histoaudit.core.paper import PaperClaim
from histoaudit.statistics.bootstrap import bootstrap
from histoaudit.statistics.reproduction import reproduce


def rows(count, auroc, cohort="internal", labels=(True, False)):
    """One tile a slide, at evenly spaced quantiles, so that the AUROC is the one asked for."""
    quantiles = ndtri((np.arange(count // len(labels)) + 0.5) / (count // len(labels)))
    table = pd.concat(
        pd.DataFrame({"label": label, "score:m": quantiles + (label - 0.5) * np.sqrt(2) * ndtri(auroc)})
        for label in labels
    ).reset_index(drop=True)
    names = table.index.map(f"{cohort}{{}}".format)
    return table.assign(patient=names, slide=names, cohort=cohort, region=-1, truth=-1)


def masking(unmasked, masked, permuted, tiles=2000):
    place = np.arange(tiles)
    arms = {"unmasked": unmasked, "masked": masked, "permuted": permuted}
    scores = {
        name: np.where((place < accuracy * tiles) == (place % 2 == 0), 1.0, -1.0) for name, accuracy in arms.items()
    }
    return pd.DataFrame({"model": "m", "nuclei": "nuclei", "label": place % 2 == 0, **scores})


def concluded(role, tables, masked=None, **claim):
    claim = PaperClaim(task="t", positive="yes", negative="no", role=role, **claim)
    return reproduce(claim, pd.concat(tables, ignore_index=True), masked, None).reproductions[0]


def with_regions(slide_auroc, region_auroc):
    """216 regions on 20 of 86 slides. Each slide also has enough other tiles to decide its median."""
    slides, regions = rows(86, slide_auroc), rows(216, region_auroc)
    hosts = slides.iloc[np.where(regions["label"], 0, 43) + regions.index % 10].reset_index(drop=True)
    regions = hosts.assign(**{"score:m": regions["score:m"]}, region=regions.index, truth=regions["label"].astype(int))
    return [*[slides] * 13, regions]


@given(
    st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=2, max_size=40).filter(
        lambda r: len({b for _, b in r}) == 2
    )
)
def test_the_metrics_are_scikit_learns_even_with_ties(pairs):
    scores, labels = map(np.array, zip(*pairs, strict=True))

    found = bootstrap(scores, labels, [0])

    assert found["auroc"].value == pytest.approx(roc_auc_score(labels, scores))
    assert found["weighted_accuracy"].value == pytest.approx(balanced_accuracy_score(labels, scores >= 0))
    assert len(found["auroc"].replicates) == 1000


def test_the_interval_is_a_true_95_percent_one():
    table = rows(86, 0.67)
    scores, labels = table["score:m"].to_numpy(), table["label"].to_numpy()

    ours = bootstrap(scores, labels, [0])["auroc"].summary()
    scipys = stats.bootstrap((labels, scores), roc_auc_score, paired=True, n_resamples=1500, method="percentile", rng=1)

    assert (ours.low, ours.high) == pytest.approx(tuple(scipys.confidence_interval), abs=0.015)


@pytest.mark.parametrize(("auroc", "stars"), [(0.3, ""), (0.55, ""), (0.62, "*"), (0.70, "**")])
def test_stars_mean_above_chance(auroc, stars):
    table = rows(86, auroc)

    assert bootstrap(table["score:m"], table["label"], [0])["auroc"].summary().stars == stars


@pytest.mark.parametrize(("slides", "regions"), [(0.69, 0.50), (0.66, 0.40), (0.70, 0.44), (0.67, 0.46)])
def test_the_numbers_of_table_1_are_deceptive(slides, regions):
    found = concluded("molecular", with_regions(slides, regions))

    assert [(row.level, row.count, row.patients) for row in found.metrics] == [("slide", 86, 86), ("region", 216, 20)]
    assert [row.auroc.value for row in found.metrics] == pytest.approx([slides, regions], abs=0.01)
    assert found.conclusion == "deceptive"


def test_one_external_class_gives_sensitivity_alone_and_at_most_partial_trust():
    tables = [rows(2000, 0.82), rows(2000, 0.82, "TCGA", labels=[True])]

    found = concluded("origin", tables, masking(0.713, 0.639, 0.713))

    external = next(row for row in found.metrics if row.cohort == "TCGA")
    assert (external.auroc, external.weighted_accuracy, external.specificity) == (None, None, None)
    assert external.sensitivity.value == pytest.approx((tables[1]["score:m"] >= 0).mean())
    assert found.conclusion == "partially_trustworthy"


@pytest.mark.parametrize(
    ("changes", "conclusion"),
    [
        ({}, "trustworthy"),
        ({"masked": (0.883, 0.498, 0.592)}, "partially_trustworthy"),  # the control ruins the model too
        ({"masked": (0.883, 0.724, 0.73)}, "partially_trustworthy"),
        ({"external": 0.65}, "partially_trustworthy"),
        ({"masked": (0.883, 0.883, 0.883)}, "inconclusive"),
        ({"masked": None}, "inconclusive"),
        ({"external": 0.5}, "inconclusive"),
        ({"external": None}, "inconclusive"),
        ({"internal": 0.5}, "inconclusive"),
        ({"leak": "Copies."}, "inconclusive"),
    ],
)
def test_the_papers_tumour_numbers_are_trustworthy_and_nothing_less_is(changes, conclusion):
    given = {"internal": 0.95, "external": 0.90, "masked": (0.883, 0.724, 0.857), "leak": ""} | changes
    tables = [rows(2000, given[name], name) for name in ("internal", "external") if given[name]]

    found = concluded("detection", tables, given["masked"] and masking(*given["masked"]), leak=given["leak"])

    assert found.conclusion == conclusion


def test_a_model_that_finds_the_regions_is_not_deceptive():
    tables = [*with_regions(0.85, 0.85), rows(200, 0.85, "TCGA")]

    assert concluded("molecular", tables, masking(0.8, 0.6, 0.78)).conclusion == "trustworthy"


def test_failing_on_a_further_test_set_withholds_trust():
    whole, sheets, external = rows(2000, 0.85), rows(400, 0.5), rows(500, 0.85, "TCGA", labels=[True])
    tables = [each.assign(**{"test_set:sheets": each is sheets}) for each in (whole, sheets, external)]

    found = concluded("origin", tables, masking(0.8, 0.6, 0.78))

    assert (found.conclusion, "'sheets'" in found.reason) == ("inconclusive", True)

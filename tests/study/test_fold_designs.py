"""The paper's folds, the user's own, and whole sites."""

from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.api import init_study
from histoaudit.core.errors import InputError
from histoaudit.core.schema import validate
from histoaudit.phantom.lung_patients import slide_table
from histoaudit.study.fold_designs import FoldSpec, deal
from histoaudit.study.loading import load_study
from histoaudit.study.sampling import at_most_per_slide


def cohort(patients=60, seed=0, **columns):
    """One slide a patient, but two for every fifth."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"patient": [f"p{n:03d}" for n in range(patients)], "positive_tiles": np.arange(patients) % 2})
    table = table.assign(**{f"column:{name}": np.resize(values, patients) for name, values in columns.items()})
    table = pd.concat([table, table[::5]], ignore_index=True).sample(frac=1, random_state=rng)
    return table.assign(slide=table.index.map("s{}".format), tiles=1, microdissected=False, cohort="internal")


def assert_no_patient_crosses(folds):
    for fold in folds:
        assert all(a.isdisjoint(b) for a, b in combinations((fold.training, fold.validation, fold.test), 2))


@pytest.fixture(scope="module")
def papers_cohort(tmp_path_factory):
    """The template on a table with the paper's counts, which are those of a cohort of solid tumours."""
    folder = tmp_path_factory.mktemp("paper")
    study = init_study(folder)[0]
    table = slide_table(np.random.default_rng(5)).assign(subtype="solid", patterns="solid", annotation="a.xml")
    (folder / "slides").mkdir()
    for name in table["slide"]:
        (folder / name).touch()
    table.to_csv(folder / "slides.csv", index=False)
    sequenced = table[table["layout"] == "microdissected"]
    sequenced[["slide", "driver"]].assign(x=0, y=0, width=9, height=9).to_csv(folder / "regions.csv", index=False)
    ring = '<Regions><Region Type="0"><Vertices><Vertex X="0" Y="0"/><Vertex X="9" Y="0"/><Vertex X="0" Y="9"/>'
    layers = [
        f'<Annotation Name="{name}" Type="4">{ring}</Vertices></Region></Regions></Annotation>'
        for name in ("Tumor", "Sheet")
    ]
    (folder / "a.xml").write_text(f"<Annotations>{''.join(layers)}</Annotations>")
    return load_study(study)


def deal_papers_task(study, name, seed):
    task = study.spec.tasks[name]
    slides = study.for_task(task).slides.query("cohort == 'internal'")
    layout = slides["column:layout"]
    if name == "tumour":
        positive = layout.map({"no tumour": 0, "tumour only": 2}).fillna(1)
    else:
        slides = slides[layout != "no tumour"]
        positive = 2 * (slides[f"column:{task.label.column}"] == task.label.positive)
    slides = slides.assign(
        tiles=2, positive_tiles=positive, microdissected=(layout == "microdissected") & (name == "kras")
    )
    return slides, deal(slides, task.folds, name != "tumour", seed)


def sizes(dealt):
    return [tuple(fold.model_dump().values()) for fold in dealt.summary.folds]


def test_the_cohort_rules_leave_the_papers_cohorts(papers_cohort):
    counts = papers_cohort.slides.groupby("cohort")["patient"].agg(["size", "nunique"])

    assert counts.to_numpy().tolist() == [[173, 173], [221, 182]]
    assert [step.slides_lost for step in papers_cohort.filtered if step.cohort == "external"] == [0, 7, 9, 10, 0]


@pytest.mark.parametrize("seed", range(3))
def test_the_kras_folds_are_the_papers(papers_cohort, seed):
    slides, dealt = deal_papers_task(papers_cohort, "kras", seed)
    used = slides[~slides["slide"].isin(dealt.unused_slides)].set_index("patient")
    tests = Counter(patient for fold in dealt.folds for patient in fold.test)

    # One microdissected slide always trains, beside the 16.
    assert sizes(dealt) == [(138 + 17, 22, 22 + 4, 17, 4)] * 5 + [(138 + 21, 22, 22, 21, 0)]
    assert Counter((times, used["microdissected"][name]) for name, times in tests.items()) == {
        (2, False): 66,
        (1, True): 20,
    }
    assert len({(fold.test, fold.validation) for fold in dealt.folds}) == 6
    assert set(used["column:origin"][list(tests)]) == {"primary"}
    for fold in dealt.folds:
        assert [(used["column:driver"][list(part)] == "KRAS").mean() for part in (fold.validation, fold.test)] == [
            0.5
        ] * 2
    assert_no_patient_crosses(dealt.folds)


@pytest.mark.parametrize(("name", "expected"), [("primary", (60 + 72 + 46, 20, 20)), ("tumour", (54 + 55 + 3, 18, 18))])
def test_the_other_folds_are_the_papers_and_use_each_slide_once(papers_cohort, name, expected):
    slides, dealt = deal_papers_task(papers_cohort, name, seed=0)
    tested, validated = (
        [each for fold in dealt.folds for each in getattr(fold, part)] for part in ("test", "validation")
    )
    held_out = slides[slides["patient"].isin(tested)]

    assert sizes(dealt) == [(*expected, 0, 0)] * 5
    assert sorted(tested) == sorted(validated) == sorted(held_out["patient"])
    assert held_out["positive_tiles"].mean() == 1
    assert_no_patient_crosses(dealt.folds)


@given(
    st.integers(40, 90),
    st.integers(0, 99),
    st.sampled_from(
        [{}, {"design": "paper"}, {"design": "paper", "count": 6, "repeats": 2}, {"whole": "site"}, {"from": "site"}]
    ),
)
def test_no_design_leaks_or_depends_on_the_order_of_rows(patients, seed, design):
    slides = cohort(patients, seed, site=list("abcdefg"))
    slides["microdissected"] = slides["slide"].isin([f"s{n}" for n in range(seed % 9)])

    folds = deal(slides, FoldSpec(**design), True, seed).folds

    assert_no_patient_crosses(folds)
    assert all(fold.training | fold.validation | fold.test == set(slides["patient"]) for fold in folds)
    assert deal(slides[::-1], FoldSpec(**design), True, seed).folds == folds


def test_a_whole_site_is_never_seen_by_the_model_that_tests_it():
    slides = cohort(70, site=list("aaabbcd"))

    folds = deal(slides, FoldSpec(whole="site", count=3), True, 0).folds

    sites = [sorted(set(slides["column:site"][slides["patient"].isin(fold.test)])) for fold in folds]
    assert sites == [["a"], ["b"], ["c", "d"]]
    assert [len(fold.test) for fold in folds] == [30, 20, 20]


def test_patients_whose_site_trained_their_model_are_counted():
    slides = cohort(70, site=["a", "A", "b", "b", "c", "d", "unknown"], ward=list("aabbcde"))

    assert [deal(slides, FoldSpec(**each), True, 0).of_trained_sites for each in ({}, {"whole": "ward"})] == [60, 0]


def test_own_folds_are_used_as_given():
    slides = cohort(fold=["1", "2.0", "Train"], a=["train", "val", "TEST"], b=["test", "train", "train"])
    first, second, third = (set(slides["patient"][slides["column:fold"] == name]) for name in ("1", "2.0", "Train"))

    numbered = deal(slides, FoldSpec(columns="fold"), True, 0)
    by_role = deal(slides, FoldSpec(columns=["a", "b"]), True, 0).folds

    assert [(fold.test, third <= fold.training) for fold in numbered.folds] == [(first, True), (second, True)]
    assert numbered.summary.untested_patients == 20
    assert (by_role[0].training, by_role[0].validation, by_role[0].test) == (first, second, third)
    assert (by_role[1].test, len(by_role[1].validation)) == (first, 8)


@pytest.mark.parametrize(
    ("design", "slide_0", "cause"),
    [
        ({"from": "fold"}, "2", "puts patient 'p000' in '1', '2'"),
        ({"from": "role"}, "train", "puts patient 'p000' in 'test', 'training'"),
        ({"whole": "fold", "count": 2}, "2", "puts patient 'p000'"),
        ({"from": "fold"}, "NA", "has no value for s0"),
        ({"whole": "fold"}, "1", "3 values, too few for 5 folds"),
        ({"from": ["role", "fold"]}, None, "Write train, validation or test"),
        ({"from": "label"}, None, "one class only"),
        ({"from": "folds"}, None, "did you mean 'fold'"),
        ({"design": "paper", "count": 30}, None, "too few for 30 test sets"),
        ({"design": "paper", "count": 4, "repeats": 2}, None, "'repeats' times 3 or more"),
        ({"design": "paper", "whole": "fold"}, None, "only one of"),
        ({"always_train": {"fold": "1"}}, None, "need 'design: paper'"),
    ],
)
def test_folds_that_leak_or_cannot_be_made_are_refused(design, slide_0, cause):
    slides = cohort(fold=list("123"), role=["test", "train", "train"], label=["train", "val", "train", "test"])
    if slide_0:
        slides.loc[slides["slide"] == "s0", ["column:fold", "column:role"]] = slide_0

    with pytest.raises(InputError, match=cause):
        deal(slides, validate(FoldSpec, design, "folds"), True, 0)


def test_own_folds_may_not_train_on_an_external_cohort():
    slides = cohort(role=["train", "test"])
    slides.loc[slides["slide"] == "s2", "cohort"] = "elsewhere"

    with pytest.raises(InputError, match="trains on s2, which is in an external cohort"):
        FoldSpec(columns="role").check(slides)


def test_a_cap_on_training_tiles_keeps_the_rarer_label():
    tiles = pd.DataFrame({"slide": ["a"] * 50 + ["b"] * 3, "x": range(53), "y": 0, "label": np.arange(53) < 2})

    kept = at_most_per_slide(tiles.assign(slide_sha256=tiles["slide"]), 8, seed=0)

    assert kept.groupby("slide")["label"].agg(["size", "sum"]).to_numpy().tolist() == [[8, 2], [3, 0]]

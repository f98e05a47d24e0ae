import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.core.errors import InputError
from histoaudit.study.classes import UNLABELLED, choose_classes
from histoaudit.study.folds import make_folds
from histoaudit.study.loading import load_study
from histoaudit.study.sampling import sample_rank

STUDY = (
    "slides: slides.csv\ntasks:\n  t:\n    label: {from: slides, column: y, positive: yes}\n    attributes: [site]\n"
)
SLIDES = "slide,patient,cohort,site,mpp,y\na.png,007,,NA,0.5,yes\nb.png,7,,B,0.25,no\nc.png,8,far,B,,no\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(study=STUDY, slides=SLIDES):
        for name in "abc":
            (tmp_path / f"{name}.png").touch()
        (tmp_path / "study.yaml").write_text(study)
        (tmp_path / "slides.csv").write_bytes(slides if isinstance(slides, bytes) else slides.encode())
        return load_study(tmp_path / "study.yaml")

    return write_and_load


def test_identifiers_and_classes_stay_text(load):
    study = load()

    assert study.slides[["patient", "cohort", "column:site"]].to_numpy().tolist() == [
        ["007", "internal", "NA"],
        ["7", "internal", "B"],
        ["8", "far", "B"],
    ]
    assert study.spec.tasks["t"].label.positive == "yes"


def test_a_site_in_two_cohorts_is_reported(load):
    assert load().notes == ("Patients of cohort 'far' from sites that the internal cohort has too ('B'): 1.",)
    assert load(slides=SLIDES.replace("far,B", "far,C")).notes == ()


def test_the_defaults_are_the_papers(load):
    spec = load().spec
    recipes = [
        tuple(spec.training.recipe(name).model_dump(exclude={"select"}).values()) for name in ("resnet18", "resnet50")
    ]

    assert (spec.tiles.size_px, spec.tiles.mpp, spec.tiles.stain) == (512, 0.5, "macenko")
    assert recipes == [(3, 64, 1e-4, 200), (3, 32, 1e-4, 400)]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + SLIDES.replace("\n", "\r\n"),
        SLIDES.replace(",", ";").replace("0.", "0,"),
        SLIDES.replace(",", "\t"),
        SLIDES.replace("cohort", "\u200bcohort"),
        SLIDES.replace(",", " , "),
        "Cohort of 2026,,\n\n" + SLIDES.replace("slide,patient", "Slide,PATIENT") + ",,,,,\n\n",
        SLIDES.replace("007,,", "007,Internal,"),
        "\n".join([SLIDES.splitlines()[0], *SLIDES.splitlines()[:0:-1]]),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(load, saved):
    columns = ["path", "patient", "cohort", "mpp", "column:site", "column:y"]
    pd.testing.assert_frame_equal(load(slides=saved).slides[columns], load().slides[columns])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("patient,", "patent,", "no column 'patient'.*did you mean 'patent'"),
        ("site,", "place,", "no column 'site'"),
        ("b.png", "gone.png", r"line 3: no such file: .*gone\.png"),
        ("b.png", "./a.png", "line 3: lists './a.png' a second time"),
        ("c.png,8", "c.png,7", "line 4: patient '7' is in more than one cohort"),
        ("c.png,8", "c.png,7.0", "line 4: patients '7.0' and '7' differ only"),
        ("c.png,8", "c.png,7\u200b", "line 4: patients '7\u200b' and '7' differ only"),
        ("B,,no", "B,,Y", "'Y', which may be another spelling of 'yes'"),
        ("b.png,7", "b.png,1.23457E+11", "line 3: .* that a spreadsheet rounded"),
        ("b.png,7", "b.png,", "line 3: 'patient' is empty"),
        ("b.png,7", "b.png,N/A", "line 3: 'N/A' names no patient"),
        ("0.25,no", "0.25,yes", "one class only"),
        ("0.25", "0,25", "line 3: has 7 cells under 6 headings"),
        ("0.25", "20x", "line 3: 'mpp' is '20x'"),
        ("8,far", "8,NA", "line 4: 'cohort' is 'NA'"),
        ("mpp", "Site", "'site' twice"),
        ("B,0.25", '"B,0.25', "quotation marks"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(load, old, new, message):
    with pytest.raises(InputError, match=message) as refused:
        load(slides=SLIDES.replace(old, new))
    assert "slides.csv" in str(refused.value)


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (STUDY + "fold: 3\n", "unknown key 'fold'; did you mean 'folds'"),
        (STUDY + "    atributes: [y]\n", "unknown key 'tasks.t.atributes'; did you mean 'attributes'"),
        (STUDY + "    attributes: [y]\n", "line 6: the key 'attributes' appears twice"),
        (STUDY + "    relies_on: glands\n", "a column of mask files"),
        (STUDY + "    within: Tumor\n", None),
        (STUDY + "models: [vgg]\n", "'resnet18', 'resnet34'"),
        (STUDY + "training: {epochs: 0}\n", "epochs"),
        (STUDY.replace(", positive: yes", ""), "Say which is 'positive'"),
        (STUDY + "seed: !!python/object/apply:os.getpid []\n", "constructor"),
        (STUDY + "a: &a [1, 1]\nb: &b [*a, *a]\n", "alias"),
        (STUDY + "a: " + "[" * 5000, "nested"),
        (STUDY.replace("column: y", "time: y, event: y"), "Survival and regression"),
        ("", "key: value"),
    ],
)
def test_a_bad_study_is_refused_with_its_cause(load, study, message):
    with pytest.raises(InputError, match=message or "no column 'annotation'"):
        load(study=study)


def test_several_classes_go_one_against_the_rest_and_a_measurement_is_refused(load):
    study, slides = (
        STUDY.replace(", positive: yes", ""),
        "slide,patient,site,y\na.png,1,A,{}\nb.png,2,A,{}\nc.png,3,A,{}\n",
    )

    tasks = load(study, slides.format("solid", "acinar", "lepidic")).spec.tasks

    assert {name: task.label.positive for name, task in tasks.items()} == {
        f"t: {name}": name for name in ("acinar", "lepidic", "solid")
    }
    assert load(study, slides.format("0.0", "1.0", "1")).spec.tasks["t"].label.positive == "1"
    with pytest.raises(InputError, match="Survival and regression"):
        load(study, slides.format(12.5, 3.1, 40.2))


@pytest.mark.parametrize(("positive", "other"), [("KRAS", "K-RAS"), ("tumour", "Tumor"), ("Grade 3", "grade3")])
def test_another_spelling_of_the_positive_class_is_never_a_negative(positive, other):
    with pytest.raises(InputError, match="another spelling"):
        choose_classes([positive, other, "none"], positive, None, "y")
    assert choose_classes([positive, other, "none"], positive, "none", "y")[0].of(other) == UNLABELLED


@pytest.mark.parametrize("values", [("HER2+", "HER2-", "HER2"), ("I", "II", "III"), ("1", "-1", "1-1", "11")])
def test_classes_that_only_look_alike_are_kept_apart(values):
    assert {each.positive for each in choose_classes(values, None, None, "y")} == set(values)


def test_tcga_barcodes_give_the_patient_and_the_site(load):
    slides = "slide,patient,y\na.png,TCGA-05-4244-01Z-00-DX1,yes\nb.png,TCGA-05-4244-01,no\nc.png,TCGA-NA-A4R0,no\n"

    found = load(slides=slides).slides

    assert found["patient"].tolist() == ["TCGA-05-4244", "TCGA-05-4244", "TCGA-NA-A4R0"]
    assert found["column:site"].tolist() == ["05", "05", "NA"]


@pytest.mark.parametrize("typed", ["12.320", '"12,320"'])
def test_a_thousands_separator_is_not_read_as_a_decimal(load, tmp_path, typed):
    (tmp_path / "regions.csv").write_text(f"slide,x,y,width,height\na.png,512,0,9,9\na.png,{typed},0,9,9\n")
    with pytest.raises(InputError, match=r"line 3: .*thousands"):
        load(STUDY + "regions: regions.csv\n")


def test_a_table_in_another_encoding_names_the_remedy(load):
    with pytest.raises(InputError, match="CSV UTF-8"):
        load(slides=SLIDES.encode("utf-16"))


@given(st.lists(st.sampled_from([0, 0.2, 0.9, 1]), min_size=8, max_size=80), st.integers(2, 6), st.integers(0, 99))
def test_folds_test_every_patient_once_and_never_leak(shares, count, seed):
    shares = pd.Series([0, 0, 0, 1, 1, 1, *shares], dtype=float).add_prefix("p")

    folds = make_folds(shares, count, seed)

    assert sorted(patient for fold in folds for patient in fold.test) == sorted(shares.index)
    for fold in folds:
        assert sorted([*fold.training, *fold.validation, *fold.test]) == sorted(shares.index)
        assert fold.validation
        assert shares[list(fold.training)].max() > 0
        assert shares[list(fold.training)].min() < 1
    positives = [(shares[list(fold.test)] == 1).sum() for fold in folds]
    assert max(positives) - min(positives) <= 1
    assert make_folds(shares[::-1], count, seed) == folds


def test_a_class_with_one_patient_cannot_be_cross_validated():
    with pytest.raises(InputError, match="too few for 3 folds"):
        make_folds(pd.Series([0.0] * 9 + [1.0]).add_prefix("p"), 3, 0)


def test_the_sample_depends_on_the_seed_but_not_on_row_order():
    tiles = pd.DataFrame({"patient": "p", "slide_sha256": "d", "x": range(50), "y": 0, "label": True})

    ranks = sample_rank(tiles, 0)

    assert sorted(ranks) == list(range(50))
    assert sample_rank(tiles[::-1], 0).sort_index().equals(ranks)
    assert not sample_rank(tiles, 1).equals(ranks)

"""Cohort rules and the paper profile's defaults, from a study file."""

import pytest

from histoaudit.api import init_study
from histoaudit.core.errors import InputError
from histoaudit.study.loading import load_study

TABLE = """slide,patient,cohort,driver,treated,origin
a.png,1,,KRAS,no,primary
b.png,1,,KRAS,TRUE,metastatic
c.png,2,,EGFR,,primary
d.png,3,,kras,0,Primary
absent.png,4,,NA,No,primary
e.png,5,TCGA,EGFR,y,primary
f.png,6,TCGA,KRAS,n,primary
"""
KNOWN_DRIVER = "{column: driver, keep: [KRAS, EGFR]}"


@pytest.fixture
def load(tmp_path):
    def load(filters=KNOWN_DRIVER, task="", study="", table=TABLE):
        for name in "abcdef":
            (tmp_path / f"{name}.png").touch()
        (tmp_path / "slides.csv").write_text(table)
        (tmp_path / "study.yaml").write_text(
            f"slides: slides.csv\nfilters: [{filters}]\n{study}\n"
            f"tasks: {{t: {{label: {{from: slides, column: driver, positive: KRAS}}, {task}}}}}"
        )
        return load_study(tmp_path / "study.yaml")

    return load


def test_each_rule_counts_what_it_takes_and_a_slide_left_out_needs_no_file(load):
    study = load(f"{KNOWN_DRIVER}, {{name: treated, column: treated, exclude: yes, by: patient, cohort: internal}}")

    assert study.slides["slide"].tolist() == ["c.png", "d.png", "e.png", "f.png"]
    assert [tuple(step.model_dump().values()) for step in study.filtered] == [
        ("driver is not KRAS or EGFR", "TCGA", 0, 0, 2, 2),
        ("driver is not KRAS or EGFR", "internal", 1, 1, 4, 3),
        ("treated", "internal", 2, 1, 2, 2),
    ]


def test_a_tasks_rule_leaves_the_other_tasks_slides_alone(load):
    study = load(task="filters: {column: origin, keep: primary}")

    own = study.for_task(study.spec.tasks["t"])

    assert set(study.slides["slide"]) - set(own.slides["slide"]) == {"b.png"}
    assert [(step.slides_lost, step.patients_lost) for step in own.filtered] == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"filters": "{column: drivers, keep: KRAS}"}, "did you mean 'driver'"),
        ({"filters": "{column: driver, keep: [KRAS, ALK]}"}, "and not 'ALK'"),
        ({"filters": "{column: origin, exclude: metastasis}"}, "and not 'metastasis'"),
        ({"filters": "{column: origin, exclude: yes}"}, "Write yes or no"),
        ({"filters": "{column: origin}"}, "either 'keep' or 'exclude'"),
        ({"filters": "{column: treated, exclude: yes, cohort: external}"}, "no cohort 'external'"),
        ({"filters": "{column: cohort, keep: TCGA}"}, "leaves no internal slide"),
        ({"task": "filters: {column: driver, keep: KRAS}"}, "one class only"),
        ({"task": "folds: {from: origin}"}, "puts patient '1' in"),
        ({"task": "folds: {design: paper, always_train: {origin: met}}"}, "and not 'met'"),
        ({"task": "subtypes: origin"}, "need 'profile: paper'"),
        ({"task": "subtypes: patterns", "study": "profile: paper"}, "no column 'patterns'"),
        ({"task": "training: {epochs: 0}"}, "epochs"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_before_any_slide_is_read(load, changes, cause):
    with pytest.raises(InputError, match=f"study.yaml.*{cause}"):
        load(**changes)


def test_a_task_overrides_its_study_and_a_study_its_profile(load, tmp_path):
    (tmp_path / "regions.csv").write_text("slide,x,y,width,height,lcm\na.png,0,0,9,9,KRAS\nc.png,0,0,9,9,EGFR\n")

    def settled(study="", task=""):
        spec = load(study=f"regions: regions.csv\n{study}", task=f"region_truth: lcm, {task}").spec
        folds, recipe = spec.tasks["t"].folds, spec.tasks["t"].training.recipe("resnet18")
        return len(spec.models), folds.design, folds.count, recipe.epochs, recipe.select

    own = "profile: paper\nmodels: resnet18\nfolds: 3\ntraining: {epochs: 2}"
    assert settled() == (1, None, 5, 3, "loss")
    assert settled("profile: paper") == (4, "paper", 6, 5, "slide_auroc")
    assert settled(own) == (1, None, 3, 2, "slide_auroc")
    assert settled(own, "folds: 4, training: {epochs: 1, select: loss}") == (1, None, 4, 1, "loss")


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "slides.csv").write_text("mine")

    written = init_study(tmp_path)

    assert [path.name for path in written] == ["study.yaml", "regions.csv"]
    assert (tmp_path / "slides.csv").read_text() == "mine"
    with pytest.raises(InputError, match="exists already"):
        init_study(tmp_path)

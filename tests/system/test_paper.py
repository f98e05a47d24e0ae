"""The paper's template through the whole system, on a few synthetic patients."""

import hashlib
import io
import json
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from histoaudit.api import run_study
from histoaudit.phantom.lung_cohort import write_lung_cohort
from histoaudit.phantom.lung_patients import EXTERNAL, Group
from tests.support.cohorts import edit_study
from tests.support.sharing import everything_in

pytestmark = pytest.mark.usefixtures("shared_prefect")

HOSTILE_COHORT = "=1+1 $x^$ <b>"
GROUPS = (
    Group(10, 9),
    Group(6, 0, "metastatic"),
    Group(1, 0, slides=2),
    Group(2, 1, layout="microdissected"),
    Group(0, 1, slides=2, layout="microdissected"),
    Group(2, 2, cohort=EXTERNAL),
    Group(1, 0, excluded_for="second_cancer"),
)
NUMBERED = [f"table_{n}" for n in (1, 2, 3, "s2", "s3", "s4")] + [f"figure_{n}" for n in (1, 2, 3, 4, 5, "s1")]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    path = write_lung_cohort(tmp_path_factory.mktemp("lung"), seed=100, groups=GROUPS)
    table = path.with_name("slides.csv")
    pd.read_csv(table).replace(EXTERNAL, HOSTILE_COHORT).to_csv(table, index=False)
    spec = yaml.safe_load(path.read_text())
    for name, task in spec["tasks"].items():
        task["training"]["epochs"] = 2
        task["relies_on"] = "nuclei" if name == "tumour" else None
        task["folds"]["count"] = 6 if name == "kras" else 3
    return edit_study(
        path,
        tasks=spec["tasks"],
        filters=spec["filters"][:2],
        models=[{"name": name, "weights": "random"} for name in ("shufflenet_v2", "resnet18")],
        training={"tiles_per_slide": 2, "batch_size": 16},
        sampling={"masking_tiles": 1, "saliency_tiles": 1},
    )


@pytest.fixture(scope="module")
def run(study, tmp_path_factory, shared_prefect):
    return run_study(study, tmp_path_factory.mktemp("paper"), share=True)


@pytest.fixture
def out(run):
    return run.report.parent


def with_one_task(path, name, model, **changes):
    task = yaml.safe_load(path.read_text())["tasks"][name] | changes
    edit_study(path, tasks={name: task}, models=[model], annotations={"ignore": ["Sheet"]})


def test_the_results_for_sharing_have_every_figure_and_no_name(study, out):
    slides, text = pd.read_csv(study.with_name("slides.csv")), everything_in(out / "shared")
    own, shared = (
        {path.name: path.read_bytes() for path in (folder / "paper").glob("[tf]*")} for folder in (out, out / "shared")
    )
    names = {*slides["patient"], *(Path(each).stem for each in slides["slide"]), "slides.csv", str(study.parent)}

    assert [name for name in names if name in (out / "report.html").read_text()]
    assert not [name for name in names if name in text]
    assert own.keys() == shared.keys()
    assert (own["table_1.csv"], own["figure_4.png"]) == (shared["table_1.csv"], shared["figure_4.png"])
    assert len(pd.read_parquet(out / "shared/scores.parquet")) == len(pd.read_parquet(out / "scores.parquet"))


@pytest.mark.parametrize("stem", NUMBERED)
def test_each_table_and_figure_is_written_three_ways_and_shown(out, stem):
    path = out / "paper" / stem

    assert len(pd.read_csv(path.with_suffix(".csv")))
    assert ElementTree.parse(path.with_suffix(".svg")).findall(".//{*}text")
    assert np.asarray(Image.open(path.with_suffix(".png"))).std() > 10
    assert f'id="{stem}"' in (out / "report.html").read_text()


def test_figures_of_tissue_have_a_scale_and_name_the_types_of_nuclei(run, out):
    heatmaps, tiles = (
        [each.text for each in ElementTree.parse(out / f"paper/figure_{n}.svg").findall(".//{*}text")] for n in (4, 5)
    )

    assert {"10 µm", *run.audits[-1].nuclei.types} <= set(tiles)  # of a tile of 32 µm
    assert sum(text.endswith(" µm") for text in heatmaps) == 4


def test_users_text_is_no_formula_and_no_markup(out):
    drawn = ElementTree.parse(out / "paper" / "table_s2.svg")

    assert HOSTILE_COHORT in [each.text for each in drawn.findall(".//{*}text")]
    assert set(pd.read_csv(out / "paper" / "table_s2.csv")["cohort"]) == {f"'{HOSTILE_COHORT}"}
    assert "$ <b>" not in (out / "report.html").read_text()


def test_patients_who_always_train_are_never_scored_and_none_counts_twice(study, run, out):
    slides = pd.read_csv(study.with_name("slides.csv"))
    sequenced = slides[slides["slide"].isin(pd.read_csv(study.with_name("regions.csv"))["slide"])]
    always = slides[(slides["origin"] == "metastatic") | slides["patient"].duplicated(keep=False)]
    audited = pd.read_parquet(out / "scores.parquet").query("task == 'kras' and cohort == 'internal'")

    assert set(audited["slide"]) & set(always["slide"]) <= set(sequenced["slide"])
    assert not audited.duplicated(["model", "slide", "x", "y"]).any()
    assert audited["patient"].nunique() == audited["slide"].nunique() == run.audits[0].patients == 18 + 4
    assert run.result.data[0].split.repeatedly_tested_patients == 18


def test_only_slides_that_were_tested_twice_get_another_score_in_the_reproduction(study, out):
    sequenced = set(pd.read_csv(study.with_name("regions.csv"))["slide"])
    audited, reproduced = (pd.read_parquet(out / name) for name in ("scores.parquet", "paper/scores.parquet"))

    both = audited.merge(reproduced, on=["task", "model", "slide", "cohort", "x", "y"], validate="1:1")

    twice = (both["task"] == "kras") & (both["cohort"] == "internal") & ~both["slide"].isin(sequenced)
    assert len(both) == len(audited) == len(reproduced)
    assert ((both["score_x"] != both["score_y"]) == twice).all()


def test_table_1_follows_from_the_tiles_and_the_users_regions(study, out):
    tiles = pd.read_parquet(out / "paper/scores.parquet").query("task == 'kras' and cohort == 'internal'")
    regions = pd.read_csv(study.with_name("regions.csv"))
    inside = tiles.assign(x=tiles["x"] // 64 * 64, y=tiles["y"] // 64 * 64).merge(regions, on=["slide", "x", "y"])
    rows = {
        "slide": tiles.groupby(["model", "slide", "label"])["score"].median(),
        "region": inside.assign(label=inside["driver"] == "KRAS")
        .groupby(["model", "slide", "x", "y", "label"])["score"]
        .median(),
    }

    table = pd.read_csv(out / "paper/table_1.csv")

    assert len(table) == 2 * 2 * 2
    for row in table.itertuples():
        scores = rows[row.level][row.model]
        labels = scores.index.get_level_values("label").astype(bool)
        metrics = {
            "auroc": roc_auc_score(labels, scores),
            "weighted_accuracy": balanced_accuracy_score(labels, scores >= 0),
        }
        assert (row.value, row.count) == (pytest.approx(metrics[row.metric]), len(scores))


def test_the_sheets_are_a_subset_and_the_one_class_cohort_has_sensitivity_alone(out):
    internal, external = (pd.read_csv(out / f"paper/table_{n}.csv", keep_default_na=False) for n in (2, "s3"))
    counts = external.query("level == 'tile'").groupby("test_set")["count"].first()

    assert 0 < counts["tumour sheets"] < counts[""]
    assert set(internal["test_set"]) == {"", "tumour sheets"}
    assert set(external["metric"]) == {"sensitivity"}


def test_each_task_keeps_its_weights_by_its_own_rule(run, out):
    cards = [json.loads(path.read_text()) for path in (out / "store/local/objects").glob("*.json")]
    cards = [card for card in cards if card.get("training", {}).get("select") == "slide_auroc"]

    assert len(cards) == 2 * 6
    for card in cards:
        by_step = {each["step"]: each["slide_auroc"] for each in card["validations"]}
        assert by_step[card["selected_step"]] == max(by_step.values())
    assert {fold.task for fold in run.result.models if fold.validation_slide_auroc is None} == {"primary", "tumour"}
    assert run.result.models[0].training_tiles == 2 * run.result.data[0].split.folds[0].training


def test_the_mix_to_reread_is_blind_and_its_key_is_right(out):
    (archive,) = (out / "paper").glob("reread_*.zip")
    key = pd.read_csv(archive.with_name(f"{archive.stem}_key.csv"))

    with zipfile.ZipFile(archive) as blinded:
        sheet = pd.read_csv(blinded.open("tiles.csv"))
        sizes = {Image.open(io.BytesIO(blinded.read(name))).size for name in sheet["file"]}

    assert (list(sheet.dropna(axis=1).columns), sizes) == (["file"], {(32, 32)})
    assert sheet["file"].equals(key["file"])
    assert (key["error"] == ((key["score"] >= 0) != (key["class"] == "Tumor"))).all()
    assert key["error"].any()


def test_the_report_says_what_ran_and_on_which_bytes(study, run):
    page = run.report.read_text()
    files = {each.kind: each for each in run.result.inputs}

    for words in (
        "a second cancer (1)",
        "tiles of 32 px",
        "highest AUROC on validation slides",
        "18 of them more than once",
    ):
        assert words in page
    for path in (study, study.with_name("slides.csv"), study.with_name("regions.csv")):
        assert hashlib.sha256(path.read_bytes()).hexdigest() in page
    for each in map(files.get, ("slide", "annotation", "mask")):
        assert each.sha256 == hashlib.sha256((study.parent / each.name).read_bytes()).hexdigest()
    assert hashlib.sha256((run.report.parent / "store" / run.result.models[0].weights).read_bytes()).hexdigest() in page


def test_one_pass_changes_the_regions_scores_and_not_the_slides(study, run, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOAUDIT_STORE", str(out / "store"))
    spec, path = yaml.safe_load(study.read_text()), shutil.copyfile(study, study.with_name("one_pass.yaml"))
    with_one_task(path, "kras", spec["models"][1], region_score="one_pass")

    slides, regions, *_ = run_study(path, tmp_path).result.paper[0].reproductions[0].metrics

    before = run.result.paper[0].reproductions[1].metrics
    assert (slides, regions.count) == (before[0], before[1].count)
    assert regions.auroc != before[1].auroc
    assert "scored in one pass" in (tmp_path / "report.html").read_text()


def test_a_copy_of_a_slide_that_always_trains_stops_both_and_old_tables_go(study, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOAUDIT_STORE", str(out / "store"))
    cohort, again = (
        shutil.copytree(study.parent, tmp_path / "cohort"),
        shutil.copytree(out / "paper", tmp_path / "paper"),
    )
    slides = pd.read_csv(cohort / "slides.csv").dropna(subset="annotation").query("cohort == 'internal'")
    tested = slides[slides["slide"].isin(pd.read_csv(out / "paper/figure_4.csv")["slide"])]["slide"].iloc[0]
    shutil.copyfile(cohort / tested, cohort / slides["slide"][slides["patient"].duplicated()].iloc[0])
    spec = yaml.safe_load(study.read_text())
    with_one_task(cohort / "study.yaml", "tumour", spec["models"][0])
    (again / "table_2.csv").write_text("edited by its owner")

    result = run_study(cohort / "study.yaml", tmp_path).result

    assert (result.audits[0].reason_code, result.paper[0].reproductions[0].reason) == (
        "duplicate_slides",
        result.audits[0].reason,
    )
    assert [(again / name).exists() for name in ("table_1.csv", "table_2.csv", "table_s4.csv")] == [False, True, True]

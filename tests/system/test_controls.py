"""Planted shortcuts, region truth and copied slides, from pixels."""

import json
import shutil

import pandas as pd
import pytest
import yaml
from PIL import Image

from histoaudit.api import run_study
from histoaudit.imaging.slides import open_slide
from histoaudit.phantom.cohort import write_cohort
from histoaudit.study.loading import load_study
from histoaudit.study.outlines import tile_boxes
from histoaudit.study.planting import plant
from tests.support.cohorts import edit_study
from tests.support.needs import ROOT, histoaudit, shared


@pytest.mark.parametrize("has_external", [True, False])
def test_planting_shuffles_labels_holds_out_a_cohort_and_marks_most_patients(tmp_path, has_external):
    table = pd.read_csv(shared("colon/slides.csv")).groupby("patient").head(1)
    table["slide"] = [shared("colon") / name for name in table["slide"]]
    table["cohort"] = ["far" if has_external and number % 4 == 0 else "" for number in range(len(table))]
    table.to_csv(tmp_path / "slides.csv", index=False)
    (tmp_path / "s.yaml").write_text(
        "slides: slides.csv\ntasks: {t: {label: {from: slides, column: tissue, positive: tumour}}}"
    )
    study = load_study(tmp_path / "s.yaml")

    slides = plant(study, "ink").slides

    label, real = slides["column:shuffled_label"] == "shuffled positive", slides["column:tissue"] == "tumour"
    assert label.sum() == real.sum()
    assert abs(label.corr(real)) < 0.2
    assert (slides["cohort"] != "internal").mean() == pytest.approx(0.25, abs=0.01)
    assert ((slides["mark"] == "ink") == label).groupby(slides["cohort"]).mean().between(0.80, 0.85).all()
    assert (study.slides["mark"] == "").all()


def test_a_task_of_tile_labels_is_planted_by_patient():
    shared("breast")

    slides = plant(load_study(ROOT / "examples" / "breast.yaml"), "tint").slides

    by_patient = slides.groupby("patient")[["mark", "column:shuffled_label"]]
    assert (by_patient.nunique() == 1).all(axis=None)
    assert by_patient.first()["column:shuffled_label"].value_counts().between(56, 57).all()


def test_planted_ink_convicts_when_declared_and_is_named_when_not(tmp_path):
    study = write_cohort(tmp_path / "cohort", seed=0, internal_patients=150, external_patients=0)
    task = yaml.safe_load(study.read_text())["tasks"]["mutation"] | {"attributes": []}
    quick = {"training": {"epochs": 2, "batch_size": 32}, "sampling": {"masking_tiles": 1, "saliency_tiles": 1}}
    edit_study(study, tasks={"t": task}, folds=2, tiles={"size_px": 32, "mpp": 2.0, "stain": "none"}, **quick)

    done = histoaudit("run", study, "--out", tmp_path, "--plant", "ink", "--require", "not-deceptive")

    assert done.returncode == 3, done.stderr
    assert "leaked" not in done.stderr
    result = json.loads((tmp_path / "audit.json").read_text())
    declared, undeclared = result["audits"]
    assert (result["planted"], declared["verdict"], undeclared["verdict"]) == ("ink", "deceptive", "inconclusive")
    assert "ink" in [each["subject"] for each in undeclared["undeclared"] if each["required"]]
    assert "Positive control" in (tmp_path / "report.html").read_text()


@pytest.fixture
def cohort(small_study, small_run, tmp_path, monkeypatch):
    """A copy of the small study that shares its store, and so its tiles and models."""
    monkeypatch.setenv("HISTOAUDIT_STORE", str(small_run.report.parent / "store"))
    return shutil.copytree(small_study.parent, tmp_path / "cohort")


def test_region_truth_is_read_from_regions_and_measured_properties_can_be_declared(cohort, tmp_path):
    study = load_study(cohort / "study.yaml")
    corners = [(x, y) for x in range(0, 384, 64) for y in range(0, 256, 64)]
    boxes = tile_boxes(*zip(*corners, strict=True), 64)
    regions = [
        {
            "slide": row.slide,
            "x": x,
            "y": y,
            "width": 64,
            "height": 64,
            "lcm": "Tumor" if name == "Tumor" else "wild type",
        }
        for row in study.slides[::2].itertuples()
        for (x, y), name in zip(corners, study.outlines[row.annotation].classes(boxes), strict=True)
        if name != "boundary"
    ]
    pd.DataFrame(regions).to_csv(cohort / "regions.csv", index=False)
    task = {"label": {"from": "annotation", "positive": "Tumor"}, "region_truth": "lcm", "explains": ["sharpness"]}

    (audit,) = run_study(edit_study(cohort / "study.yaml", tasks={"tumour": task}), tmp_path / "out").audits

    (region,) = (check for check in audit.checks if check.kind == "region")
    assert (region.outcome, region.patients, region.challenged_auroc > 0.9) == ("pass", 18, True)
    assert any("not independent" in item for item in audit.not_tested)
    assert audit.explains[0].subject == "sharpness"
    assert [check.subject for check in audit.undeclared if check.subject in ("sharpness", "scanner")] == ["scanner"]


def test_a_mirrored_copy_under_another_patient_stops_the_audit(cohort, tmp_path):
    with open_slide(cohort / "slides" / "phantom-002.svs") as slide:
        Image.fromarray(slide.read(0, 0, 0, 384, 256)[::-1]).save(cohort / "export.jpg")
    table = pd.read_csv(cohort / "slides.csv").assign(mpp=None)
    copy = table[1:2].assign(slide="export.jpg", patient="someone new", cohort="external", mpp=1.0)
    pd.concat([table, copy]).to_csv(cohort / "slides.csv", index=False)

    audits = run_study(cohort / "study.yaml", tmp_path / "out").audits

    assert {(each.verdict, each.reason_code) for each in audits} == {("inconclusive", "duplicate_slides")}
    assert "'slides/phantom-002.svs' and 'export.jpg'" in audits[0].missing[0]

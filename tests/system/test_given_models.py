"""Audits of models from elsewhere, on real tissue."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter
from scipy.special import expit

from histoaudit.api import InputError, check_study, list_models, predict, register_model, run_study, view_run
from tests.support.given_models import (
    CARD,
    FORMS,
    MEAN,
    SIZE_PX,
    STD,
    TISSUE,
    colon_patients,
    inputs_of,
    small_network,
    write_study,
)
from tests.support.needs import ROOT, histoaudit, shared
from tests.support.tissue_study import write_outline

pytestmark = pytest.mark.usefixtures("shared_prefect")

GLANDS = {"tissue": TISSUE | {"relies_on": "gland_mask"}}
SHORTCUTS = """
import torch


def focus():
    def blur(x):
        grey = x.mean(dim=1)
        near, far = ((grey[..., step:] - grey[..., :-step]).square().mean(dim=(1, 2)) for step in (1, 2))
        return (far / near).log()

    return blur


def corner():
    return lambda x: torch.sigmoid(5 - 20 * x[..., :8, :8].mean(dim=(1, 2, 3)))
"""


def own_logits(folder, tiles):
    with torch.no_grad():
        network = small_network(folder)
        outputs = [
            network(inputs_of(slide, rows[["x", "y"]].to_numpy())) for slide, rows in tiles.groupby("slide", sort=False)
        ]
    return torch.cat(outputs).diff(dim=1)[:, 0].numpy()


@pytest.fixture(scope="module")
def four_forms(handed_over, shared_prefect):
    """The first has scores to reproduce, and a layer. The last also sees the fields at half the resolution."""
    slides = pd.read_csv(handed_over / "slides.csv")["slide"][:6]
    tiles = pd.DataFrame([(slide, x, 56) for slide in slides for x in (56, 112)], columns=["slide", "x", "y"])
    tiles.assign(score=expit(own_logits(handed_over, tiles)).round(3)).to_csv(handed_over / "mine.csv", index=False)
    models = [{"name": name, **CARD, **form} for name, form in FORMS.items()]
    models[0] |= {"scores": "mine.csv", "layer": "stage"}
    models.append(models[-1] | {"name": "coarse", "mpp": 4.0, "aggregate": "mean_probability", "trained_on": None})
    return run_study(write_study(handed_over, models, tasks=GLANDS), handed_over / "out")


def scores_of(run, model, name="scores.parquet"):
    table = pd.read_parquet(run.report.parent / name)
    return table[table["model"] == model].reset_index(drop=True)


def test_one_network_in_four_forms_gives_its_own_scores_and_one_verdict(four_forms, handed_over):
    expected = own_logits(handed_over, scores_of(four_forms, "factory"))
    audits = four_forms.audits[:4]

    for form in FORMS:
        np.testing.assert_allclose(scores_of(four_forms, form)["score"], expected, atol=1e-4)
    assert len({(each.verdict, each.reason, *(check.outcome for check in each.checks)) for each in audits}) == 1
    assert audits[0].auroc.low > 0.5
    assert {check.kind for check in audits[0].checks if check.challenged_auroc} >= {"confounder", "feature", "nuisance"}
    assert [each.saliency for each in four_forms.result.predictors[:2]] == ["Guided Grad-CAM", "occlusion"]
    assert "It reproduced the scores in mine.csv: those of 12 tiles" in four_forms.report.read_text()
    assert (four_forms.result.models, four_forms.result.data[0].split) == ([], None)


def test_each_model_has_its_own_tiles_pooling_and_assumptions(four_forms):
    tiles, slides = (scores_of(four_forms, "coarse", name) for name in ("scores.parquet", "slide_scores.parquet"))
    assumed = [any("assumed" in text for text in audit.not_tested) for audit in four_forms.audits]

    assert set(tiles["x"]) == {0, 112}
    mean = expit(tiles["score"]).groupby(tiles["slide"]).mean()
    np.testing.assert_allclose(expit(slides["score"]), mean[slides["slide"]], atol=1e-9)
    assert assumed == [False] * 4 + [True]


def test_the_report_compares_the_models(four_forms):
    (comparison,) = four_forms.result.comparisons
    internal = {
        (row.first, row.second): row for row in comparison.differences if (row.cohort, row.within) == ("internal", "")
    }

    assert len(internal) == 10
    assert internal["factory", "onnx"].difference.high == pytest.approx(0, abs=1e-9)
    assert internal["factory", "coarse"].difference.value == pytest.approx(
        four_forms.audits[0].auroc.value - four_forms.audits[4].auroc.value
    )
    assert "Models compared" in four_forms.report.read_text()


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ({"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}, "'mean', 'std'"),
        ({"classes": ["tumour", "benign"]}, "the other way"),
    ],
)
def test_a_wrong_card_is_caught_before_the_cohort_is_tiled(four_forms, handed_over, tmp_path, wrong, remedy):
    by_slide = scores_of(four_forms, "onnx", "slide_scores.parquet")[:8]
    pd.DataFrame(
        {"Slide": [name.rpartition("/")[2] for name in by_slide["slide"]], "Score": expit(by_slide["score"])}
    ).to_csv(handed_over / "by_slide.csv", sep=";", decimal=",", index=False)
    study = write_study(
        handed_over, [{"name": "m", **CARD, **FORMS["onnx"], "scores": "by_slide.csv", **wrong}], "wrong.yaml"
    )

    with pytest.raises(InputError, match=f"by_slide.csv: .* does not give these scores.*{remedy}") as refused:
        run_study(study, tmp_path)

    assert refused.value.reason == "not_reproduced"
    assert len(list((tmp_path / "store/local/slides").iterdir())) == 8


def test_a_model_that_was_trained_on_tested_patients_gets_no_verdict(four_forms, handed_over, tmp_path):
    pd.read_csv(handed_over / "slides.csv")[-1:].to_csv(handed_over / "leaky.csv", index=False)
    study = write_study(handed_over, [{"name": "m", **CARD, **FORMS["onnx"], "trained_on": "leaky.csv"}], "leaky.yaml")
    shutil.copytree(handed_over / "out/store", tmp_path / "store")

    (audit,) = run_study(study, tmp_path).audits

    assert (audit.verdict, audit.reason_code) == ("inconclusive", "leakage")
    assert [each.reason_code for each in check_study(study).problems] == ["leakage"]


def test_a_closed_product_gets_the_same_audit_through_exported_images(four_forms, handed_over, tmp_path):
    product = {
        "name": "vendor",
        "closed": str(tmp_path / "theirs.csv"),
        "output": "probability",
        "positive": "benign",
        "trained_on": "training.csv",
    }
    study = write_study(handed_over, [product], "closed.yaml", GLANDS)
    shutil.copytree(handed_over / "out/store", tmp_path / "store")
    with pytest.raises(InputError, match="has yet to score"):
        run_study(study, tmp_path)
    (sheet,) = tmp_path.glob("to_score/vendor-*/images.csv")
    table = pd.read_csv(sheet)
    pixels = np.stack([Image.open(sheet.with_name(name)) for name in table["image"]]) / 255
    inputs = torch.tensor((pixels - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)
    table["score"] = small_network(handed_over)(inputs).double().softmax(1)[:, 0].detach().numpy()

    table[3:].to_csv(tmp_path / "theirs.csv", index=False)
    with pytest.raises(InputError, match=r"has yet to score the 3 images.*add its rows"):
        run_study(study, tmp_path)
    table.to_csv(tmp_path / "theirs.csv", index=False)
    run = run_study(study, tmp_path)

    assert table["image"].str.fullmatch(r"t[0-9a-f]{20}\.png").all()
    np.testing.assert_allclose(scores_of(run, "vendor")["score"], scores_of(four_forms, "onnx")["score"], atol=1e-4)
    assert [each.detail for each in run.audits[0].checks] == [each.detail for each in four_forms.audits[3].checks]
    with pytest.raises(InputError, match="closed product"):
        register_model(tmp_path, name="vendor")


def test_models_that_read_only_focus_or_a_corner_mark_are_deceptive(tmp_path):
    """One site has most of the tumours, a blurred scanner, and a mark that lands in each tile's corner."""
    slides = colon_patients()
    is_tumour = slides["tissue"] == "tumour"
    slides["site"] = np.where(is_tumour ^ (slides.groupby("tissue").cumcount() % 6 == 0), "A", "B")
    for row in slides.itertuples():
        image = Image.open(row.slide)
        if row.site == "A":
            image = image.filter(ImageFilter.GaussianBlur(1.5))
            image.paste((0, 0, 0), (0, 0, 8, 8))
        image.save(tmp_path / f"{row.Index}.png")
    slides.assign(slide=slides.index.astype(str) + ".png").to_csv(tmp_path / "slides.csv", index=False)
    (tmp_path / "shortcuts.py").write_text(SHORTCUTS)
    models = [
        {"name": "focus", "factory": "shortcuts.py:focus", "output": "logit"},
        {"name": "corner", "factory": "shortcuts.py:corner", "output": "probability"},
    ]

    run = run_study(write_study(tmp_path, models, tiles={"size_px": 224, "mpp": 2.0}), tmp_path / "out")

    assert [(audit.verdict, audit.reason_code) for audit in run.audits] == [("deceptive", "confounded")] * 2


def test_the_viewer_runs_a_models_code_only_when_asked(four_forms):
    for trust_code, status in ((False, 409), (True, 200)):
        with (
            view_run(four_forms.report.parent, trust_code=trust_code) as address,
            httpx.Client(base_url=address, trust_env=False, timeout=60) as viewer,
        ):
            statuses = [viewer.get(f"audits/{audit}/slides/0/tiles/0/saliency/1").status_code for audit in (0, 3)]
            sides = [viewer.get(f"audits/{audit}/slides/0/slide").json()["side_level0_px"] for audit in (0, 4)]

        assert statuses == [status, 200]
        assert sides == [SIZE_PX, 2 * SIZE_PX]


@pytest.mark.parametrize("model", ["factory", "torchscript", "coarse"])
def test_a_registered_model_scores_slides_as_its_audit_did(four_forms, tmp_path, model):
    copy = shutil.copytree(four_forms.report.parent, tmp_path / "run")
    audited = scores_of(four_forms, model, "slide_scores.parquet")[:2]
    kept = register_model(copy, name="colon", model=model)
    shutil.rmtree(copy)

    done = predict(audited["slide"], tmp_path / "out", model="colon", slide_mpp=2.0)

    np.testing.assert_allclose([each.prediction.score for each in done], audited["score"], atol=1e-4)
    assert pd.read_csv(tmp_path / "out/predictions.csv")["verdict"].tolist() == [kept.audit.verdict] * 2
    assert list_models() == [kept]
    with pytest.raises(InputError, match="Another model"):
        register_model(four_forms.report.parent, name="Colon", model="onnx")


def test_a_model_trained_here_predicts_as_the_transfer_check_tested_it(small_run, small_study, tmp_path):
    external = pd.read_parquet(small_run.report.parent / "scores.parquet").query(
        "task == 'tumour' and cohort == 'external'"
    )
    name = external["slide"].iloc[0]
    slide = small_study.parent / name

    kept = histoaudit(
        "models", "register", small_run.report.parent, "--task", "tumour", "--model", "resnet18", "--name", "t"
    )
    done = histoaudit("predict", slide, tmp_path.parent, "--model", "t", "--out", tmp_path / "out")

    assert (kept.returncode, done.returncode) == (0, 2), kept.stderr + done.stderr
    assert re.search("The other 1 are in", done.stderr)
    tiles = pd.read_parquet(tmp_path / f"out/{slide.stem}.parquet")
    both = external[external["slide"] == name].merge(tiles, "left", ["x", "y"])
    np.testing.assert_allclose(both["score_x"], both["score_y"], atol=1e-4)
    assert len(json.loads((tmp_path / f"out/{slide.stem}.geojson").read_text())["features"]) == len(tiles)
    assert Image.open(tmp_path / f"out/{slide.stem}.heatmap.png").width > 500
    assert json.loads((tmp_path / f"out/{slide.stem}.json").read_text())["call"] == ""


def test_a_model_of_outlined_tissue_needs_the_new_slides_outlines(small_run, small_study, tmp_path):
    slide = small_study.parent / scores_of(small_run, "resnet18")["slide"].iloc[0]
    register_model(small_run.report.parent, name="m", task="mutation")
    outline = write_outline(tmp_path / "a.xml", [(-1, -1), (130, -1), (130, 130), (-1, 130)])

    with pytest.raises(InputError, match="audited only inside outlines of Tumor"):
        predict([slide], tmp_path, model="m")
    (inside,) = predict([slide], tmp_path, model="m", annotations=[outline])
    (whole,) = predict([slide], tmp_path, model="m", all_tissue=True)

    assert 0 < inside.prediction.tiles < whole.prediction.tiles
    assert ["does not cover" in each.prediction.scope for each in (inside, whole)] == [False, True]
    assert "not shown to localise" in (tmp_path / f"{slide.stem}.geojson").read_text()


def test_the_manuals_example_goes_from_a_checkpoint_to_a_prediction(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "300")  # the lab's script calls the hub itself; see models/hub.py
    page = (ROOT / "docs/own_model.md").read_text().partition("## Forms")[0]
    prepare, study, commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    (tmp_path / "shared").symlink_to(shared("").parent)
    (home := tmp_path / "clone").mkdir()
    script = f"{prepare}cat > lab/study.yaml <<'END'\n{study}END\n{commands}"
    script = script.replace(".venv/bin", str(Path(sys.executable).parent)).replace("examples/", f"{ROOT}/examples/")

    done = subprocess.run(["sh", "-ec", script], cwd=home, capture_output=True, text=True, timeout=900)

    assert done.returncode == 0, done.stderr
    result = json.loads((home / "lab/results/audit.json").read_text())
    assert result["audits"][0]["auroc"]["low"] > 0.7
    assert "It reproduced the scores" in result["predictors"][0]["description"]
    assert pd.read_csv(home / "lab/new/predictions.csv")["verdict"].item() == result["audits"][0]["verdict"]

"""Whole studies of heads on frozen features: from a tiny encoder, from feature files, and from DINOv2."""

import json

import httpx
import numpy as np
import pandas as pd
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from histoaudit.api import InputError, check_study, predict, register_model, run_study, view_run
from histoaudit.api.bag_models import stage_bag_model
from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.settings import load_settings
from histoaudit.core.store import Store
from histoaudit.phantom.cohort import write_cohort
from histoaudit.phantom.files import write_imagescope
from histoaudit.preflight.outlook import alike_models
from histoaudit.statistics.gates import UNKNOWN_OVERLAP
from histoaudit.study.loading import load_study
from histoaudit.study.training_patients import TrainingPast
from tests.support.bags import write_stamp, write_timm_encoder, write_trident
from tests.support.cohorts import edit_study
from tests.support.needs import ROOT, program, shared

GRADE = {"label": {"from": "slides", "column": "grade", "positive": "high"}, "attributes": ["site"]}
OWN_HEAD = """
import torch

class Head(torch.nn.Module):
    def forward(self, bags):
        attention = (3 * bags[..., 0]).softmax(dim=1)
        return (attention * bags[..., 1]).sum(dim=1), attention

def build():
    return Head()
"""
MPP, SIDE_PX = 0.5, 512
CORNERS = np.array([(x, y) for x in range(6) for y in range(4)]) * SIDE_PX + 37  # on no grid


def run(study):
    return run_study(study, study.parent / "out")


def encodings(folder):
    """The manifests of every slide's features, by the edit that they were made after."""
    manifests = {path: json.loads(path.read_text()) for path in folder.glob("store/local/slides/*/manifests/*")}
    found = {path: each["parameters"]["edit"] for path, each in manifests.items() if each["stage"] == "slide_features"}
    return [{(path, path.stat().st_ino) for path in found if found[path] == edit} for edit in range(4)]


def outcomes(audit):
    return {(check.kind, check.subject): check.outcome for check in audit.checks}


def table(found, name, **where):
    rows = pd.read_parquet(found.report.with_name(f"{name}.parquet"))
    return rows[(rows[list(where)] == pd.Series(where)).all(axis=1)]


@pytest.fixture(scope="module")
def encoded(tmp_path_factory, shared_prefect):
    """The study, its run, and what that encoded."""
    study = write_cohort(tmp_path_factory.mktemp("encoded"), 1, internal_patients=26, external_patients=2)
    write_timm_encoder(study.with_name("encoder"))
    slides = pd.read_csv(study.with_name("slides.csv"))
    slides.assign(grade=np.resize(["high", "low"], len(slides))).to_csv(study.with_name("slides.csv"), index=False)
    edit_study(
        study,
        models=[{"name": "tiny", "encoder": "encoder", "training": {"epochs": 2}}],
        folds=2,
        sampling={"bag_tiles": 2, "masking_tiles": 1},
        tasks={"grade": GRADE | {"within": "Tumor", "relies_on": "nuclei"}},
    )
    found = run(study)
    return study, found, encodings(found.report.parent)


def test_an_encoders_head_meets_every_check_and_shows_its_attention(encoded):
    _, found, _ = encoded
    checks = {check.subject: check for check in found.audits[0].checks}
    tiles = table(found, "scores", cohort="internal")
    bags = tiles.assign(pooled=tiles["attention"] * tiles["tile_score"]).groupby("slide")

    assert checks["nuclei"].control_auroc is not None
    assert all(checks[name].challenged_auroc is not None for name in ("stain", "background", "ink"))
    np.testing.assert_allclose(bags["attention"].sum(), 1, atol=1e-5)
    np.testing.assert_allclose(bags["pooled"].sum(), bags["score"].first(), atol=1e-5)
    assert {row.level for row in found.audits[0].performance} == {"slide", "patient"}
    assert [each.attribute for each in found.audits[0].embeddings] == ["site"]
    assert found.report.read_text().count("</span>Attention<") == 4


def test_an_encoder_from_a_file_may_have_been_tuned_on_these_patients(encoded):
    study, found, _ = encoded
    pd.read_csv(study.with_name("slides.csv")).head(1).to_csv(study.with_name("tuned_on.csv"), index=False)
    tuned = study.with_name("tuned.yaml")
    tuned.write_text(study.read_text())
    loaded = load_study(edit_study(tuned, models=[{"name": "m", "encoder": "encoder", "trained_on": "tuned_on.csv"}]))
    store = Store(FolderBlobs(study.with_name("staged")), "local")

    staged = stage_bag_model(store, loaded, loaded.spec.models[0], load_settings())

    assert staged.past == TrainingPast(patients=(loaded.slides["patient"][0],))
    assert UNKNOWN_OVERLAP.detail in found.audits[0].not_tested
    assert "trained_on: none" in found.audits[0].notes[-1]


def test_what_is_known_of_an_encoders_past_never_vouches_for_a_heads(tmp_path):
    study = write_cohort(tmp_path, 1, internal_patients=8, external_patients=0)
    write_timm_encoder(tmp_path / "encoder")
    (tmp_path / "head.py").write_text(OWN_HEAD)
    (tmp_path / "tuned_on.csv").write_text("patient\nphantom-001\n")
    head = {"factory": "head.py:build", "output": "logit"}
    tuned = {"name": "tuned", "encoder": "encoder", "trained_on": "tuned_on.csv", "head": head}
    task = {"label": {"from": "slides", "column": "mutation", "positive": "mutant"}}
    loaded = load_study(edit_study(study, models=[tuned, {"name": "untold", "encoder": "encoder"}], tasks={"t": task}))
    store = Store(FolderBlobs(tmp_path / "staged"), "local")

    staged = {model.name: stage_bag_model(store, loaded, model, load_settings()) for model in loaded.spec.models}

    assert staged["tuned"].past.overlap(["phantom-001", "phantom-002"]) == 1
    assert staged["tuned"].past.overlap(["phantom-002"]) is None  # as in a task that leaves the first out
    assert [each.past.overlap(["phantom-002"]) for each in alike_models(loaded.spec, "t", staged)] == [None, None]


def test_a_registered_head_gives_a_new_slide_the_score_that_its_audit_gave(encoded, tmp_path, monkeypatch):
    study, found, _ = encoded
    audited = table(found, "slide_scores", cohort="external").iloc[0]
    slide = study.parent / audited["slide"]
    monkeypatch.setenv("HISTOAUDIT_STORE", str(found.report.with_name("store")))
    register_model(found.report.parent, name="tiny")

    (scored,) = predict([slide], tmp_path, model="tiny", annotations=[slide.with_suffix(".xml")])

    assert scored.prediction.score == pytest.approx(audited["score"], abs=1e-4)
    assert pd.read_parquet(tmp_path / f"{slide.stem}.parquet")["attention"].sum() == pytest.approx(1)


def test_the_viewer_draws_attention_and_scores_the_tiles_outside_the_bag(encoded):
    _, found, before = encoded
    with view_run(found.report.parent) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-gpu"]).new_page()
        page.goto(address)
        expect(page.locator("#heat-progress")).to_contain_text("All ", timeout=60_000)
        page.select_option("#heat-kind", "attention")
        expect(page.locator("#heat-note")).to_contain_text("never evidence")
        expect(page.locator("#error")).to_be_hidden()
        layers = httpx.get(f"{address}audits/0/slides/0", trust_env=False).json()

    tiles = table(found, "scores", slide="slides/phantom-001.svs")
    shown = [each for each in layers["attention"] if each is not None]
    np.testing.assert_allclose(sorted(shown), sorted(tiles["attention"] / tiles["attention"].max()), atol=1e-4)
    assert layers["batches"]
    assert encodings(found.report.parent) == before


def test_another_task_and_head_extract_no_feature_again(encoded):
    study, found, (plain, *_) = encoded
    tumour = {"label": {"from": "annotation", "positive": "Tumor"}, "relies_on": "nuclei"}
    second = study.with_name("second.yaml")
    second.write_text(study.read_text())
    linear = {"name": "linear", "encoder": "encoder", "head": "linear", "training": {"learning_rate": 0.01}}
    linear["trained_on"] = "none"

    (audit,) = run(edit_study(second, models=[linear], tasks={"tumour": tumour})).audits

    assert len(plain) == 28
    assert encodings(found.report.parent)[0] == plain
    assert (audit.unit, outcomes(audit)["skill", "internal"]) == ("tile", "pass")
    assert UNKNOWN_OVERLAP.detail not in audit.not_tested
    assert "filled in" in next(check.detail for check in audit.checks if check.kind == "feature")


@pytest.fixture(scope="module")
def of_files(tmp_path_factory):
    """Feature 0 marks tumour, in which feature 1 holds the grade. Feature 2 holds the site, which goes with 'coin'."""
    folder, rng, rows, regions = tmp_path_factory.mktemp("files"), np.random.default_rng(0), [], []
    outline = np.array([(0, 0), (2, 0), (2, 4), (0, 4)]) * SIDE_PX + 37
    write_imagescope(folder / "tumour.xml", {"Tumor": ([outline], [])}, MPP)
    for number in range(100):
        high, site = number % 2 == 0, number // 2 % 2
        features, tumour = rng.standard_normal((len(CORNERS), 4)), CORNERS[:, 0] < 2 * SIDE_PX
        features += np.column_stack(np.broadcast_arrays(4 * tumour, 3 * tumour * high, 3 * site, 0))
        features = features.astype(np.float16).astype(float)
        write_trident(folder / f"{number}.h5", features, CORNERS, SIDE_PX)
        write_stamp(folder / f"{number}.stamp.h5", features, CORNERS * MPP, unit="um", tile_size_um=SIDE_PX * MPP)
        attention = np.exp(3 * features[:, 0])
        rows.append(
            {
                "slide": f"{number}.h5",
                "stamp": f"{number}.stamp.h5",
                "patient": f"p{number}",
                "mpp": MPP,
                "annotation": "tumour.xml" * (number % 19 > 0),
                "cohort": "internal" if number < 76 else "abroad",
                "grade": "high" if high else "low",
                "site": f"site {site}",
                "coin": int(bool(site) == (number // 4 % 6 > 0)),
                "score": attention @ features[:, 1] / attention.sum(),
            }
        )
        for x, tissue in ((0, "tumour"), (2, "stroma"), (4, "stroma")):
            box = {"x": 37 + x * SIDE_PX, "y": 37, "width": 2 * SIDE_PX, "height": 4 * SIDE_PX}
            regions.append({"slide": f"{number}.h5", **box, "tissue": tissue})
    pd.DataFrame(rows).to_csv(folder / "slides.csv", index=False)
    pd.DataFrame(regions).to_csv(folder / "regions.csv", index=False)
    (folder / "head.py").write_text(OWN_HEAD)
    own = {"factory": "head.py:build", "output": "logit", "trained_on": "none", "scores": "slides.csv"}
    study = {
        "slides": "slides.csv",
        "regions": "regions.csv",
        "folds": 2,
        "models": [
            {"name": "trained", "features": "slide", "training": {"learning_rate": 0.01}, "tasks": ["grade", "coin"]},
            {"name": "own", "features": "stamp", "head": own, "tasks": ["grade by region"]},
        ],
        "tasks": {
            "grade": GRADE | {"relies_on": "Tumor outlines"},
            "grade by region": GRADE | {"relies_on": "regions where tissue is tumour"},
            "coin": {"label": {"from": "slides", "column": "coin"}, "attributes": ["site"]},
        },
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return folder / "study.yaml"


@pytest.fixture(scope="module")
def files_run(of_files, shared_prefect):
    return run(of_files)


def test_feature_files_can_convict_a_head_but_never_clear_one(files_run):
    trained, own, shortcut = files_run.audits

    assert [key for key, each in outcomes(own).items() if each != "pass"] == [("nuisance", "stain")]
    assert (own.verdict, len(own.checks)) == ("inconclusive", 5)
    assert own.embeddings[0].decoding_auroc.low > 0.8  # a risk that this head does not run
    assert (trained.verdict, outcomes(trained)["feature", "Tumor outlines"]) == ("inconclusive", "pass")
    assert next(check.patients for check in trained.checks if check.kind == "feature") == 72  # of 76, with outlines
    assert (shortcut.verdict, shortcut.reason_code) == ("deceptive", "confounded")
    assert "It reproduced the scores in slides.csv" in files_run.report.read_text()
    assert set(table(files_run, "scores", model="own")["x"]) == set(CORNERS[:, 0])


def test_a_registered_head_scores_feature_files_of_its_own_kind(files_run, of_files, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOAUDIT_STORE", str(files_run.report.with_name("store")))
    register_model(files_run.report.parent, name="own", model="own")

    (scored,) = predict([of_files.with_name("3.stamp.h5")], tmp_path, model="own", slide_mpp=MPP)

    assert scored.prediction.score == pytest.approx(pd.read_csv(of_files.with_name("slides.csv"))["score"][3], abs=1e-4)
    with pytest.raises(InputError, match=r"by TRIDENT .* takes 4 features a tile of 256 µm by STAMP"):
        predict([of_files.with_name("3.h5")], tmp_path, model="own")


def test_check_reads_feature_files_and_says_that_they_cannot_clear_a_model(of_files, monkeypatch):
    monkeypatch.setattr("histoaudit.preflight.power.SIMULATIONS", (1, 1))
    study = of_files.with_name("check.yaml")
    study.write_text(of_files.read_text())
    edit_study(
        study, models=[{"name": "m", "features": "slide"}], tasks={"grade": GRADE | {"relies_on": "Tumor outlines"}}
    )

    found = check_study(study)

    assert found.problems == []
    assert (found.cost.tiles, found.tasks[0].best_verdict) == (100 * len(CORNERS), "inconclusive")
    assert [check.subject for check in found.tasks[0].checks if check.cannot_run] == ["stain"]


@pytest.mark.parametrize(
    ("model", "relies_on", "said"),
    [
        ({"features": "mixed"}, None, "Extract all of them alike"),
        ({"features": "absent"}, None, "no such column"),
        ({"features": "slide", "encoder": "e"}, None, "not both"),
        ({"features": "slide", "stain": "macenko"}, None, "'stain' has no effect"),
        ({"features": "slide", "head": {"timm": "resnet18", "weights": "w", "output": "logit"}}, None, "no 'timm'"),
        ({"name": "resnet18"}, "Tumor outlines", "only be taken from a bag"),
        ({"features": "slide"}, "regions where tissue is fat", "no region's tissue is 'fat'"),
    ],
)
def test_a_study_that_would_mislead_is_refused(of_files, model, relies_on, said):
    slides = pd.read_csv(of_files.with_name("slides.csv")).head(8)
    slides.assign(mixed=[*slides["slide"][:7], "7.stamp.h5"]).to_csv(of_files.with_name("few.csv"), index=False)
    study = {"slides": "few.csv", "regions": "regions.csv", "models": [{"name": "m"} | model]}
    (path := of_files.with_name("bad.yaml")).write_text(
        yaml.safe_dump(study | {"tasks": {"t": GRADE | {"relies_on": relies_on}}})
    )

    assert any(said in each.message for each in check_study(path).problems)


@pytest.mark.slow
def test_dinov2_is_audited_on_colon_and_two_tasks_extract_each_feature_once(tmp_path):
    slides = len(pd.read_csv(shared("colon/slides.csv")))

    first, second = run_study(ROOT / "examples" / "colon_dinov2.yaml", tmp_path).audits

    plain, _, glass_and_ink, _ = encodings(tmp_path)
    assert first.auroc.low > 0.9
    assert outcomes(first)["nuisance", "stain"] == outcomes(second)["skill", "internal"] == "pass"
    assert first.verdict == "inconclusive"  # there is no external cohort
    assert 0.99 * slides < len(plain) == len(glass_and_ink) <= slides

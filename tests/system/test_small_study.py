"""One small study, through the whole system."""

import json
import re
import shutil

import httpx
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from histoaudit.api import gc, list_runs, register_model, run_study, verify_store
from histoaudit.core.settings import SERVICES
from histoaudit.core.store import encode_json
from histoaudit.models.pretrained import imagenet_weights
from histoaudit.report.sharing import Pseudonyms
from histoaudit.statistics.gates import UNKNOWN_OVERLAP
from tests.support.cohorts import HOSTILE_SITE, edit_study
from tests.support.damage import flip, manifests_by_stage
from tests.support.needs import histoaudit, shared
from tests.support.servers import free_port, services

OUTPUTS = (
    "audit.json",
    "scores.parquet",
    "slide_scores.parquet",
    "patient_scores.parquet",
    "report.html",
    "viewer.json",
)


def test_six_processes_minio_and_prefect_give_the_embedded_numbers(
    small_study, small_run, s3_settings, prefect_server, tmp_path
):
    env = {f"HISTOAUDIT_{name.upper()}": value for name, value in s3_settings.items()}

    with services(SERVICES, env | {"HISTOAUDIT_SLIDE_ROOTS": str(small_study.parent)}, tmp_path) as addresses:
        env |= {f"HISTOAUDIT_{name.upper()}_ADDRESS": address for name, address in addresses.items()}
        done = histoaudit("run", small_study, "--out", tmp_path / "out", env=env | {"PREFECT_API_URL": prefect_server})

    assert done.returncode == 0, done.stderr
    assert len(set(addresses.values())) == 6
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(OUTPUTS)
    for name in OUTPUTS:
        assert (tmp_path / "out" / name).read_bytes() == (small_run.report.parent / name).read_bytes(), name
    records = {
        kind: httpx.post(f"{prefect_server}/{kind}/filter", json={}).json()
        for kind in ("flow_runs", "task_runs", "logs")
    }
    assert "COMPLETED" in {run["state_type"] for run in records["flow_runs"]}
    assert {"TileSlide", "TrainModel"} <= {run["name"].split("-")[0] for run in records["task_runs"]}
    logged = json.dumps(records) + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert "phantom-0" not in logged


def test_a_refusal_reaches_the_user_but_not_prefects_records(small_study, prefect_server, tmp_path):
    cohort = shutil.copytree(small_study.parent, tmp_path / "cohort")
    study = edit_study(cohort / "study.yaml", tiles={"size_px": 64, "mpp": 0.25})

    done = histoaudit("run", study, "--out", tmp_path / "out", env={"PREFECT_API_URL": prefect_server})

    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert re.search(r"phantom-002\.svs: .*too coarse", done.stderr)
    records = [httpx.post(f"{prefect_server}/{kind}/filter", json={}).text for kind in ("flow_runs", "logs")]
    assert "too_coarse" in records[0]
    assert "phantom-0" not in "".join(records)


def test_a_slide_that_was_left_out_is_not_named_in_shared_results(small_run, store):
    slides = [each.slide for each in small_run.result.excluded_slides]

    shared = Pseudonyms(store.pseudonym, {"slide": slides}).result(small_run.result)

    assert "phantom-0" not in encode_json(shared).decode()
    assert [each.reason for each in shared.excluded_slides] == ["unreadable slide"]


def test_the_model_learns_from_pixels_and_every_check_runs(small_run):
    tumour = next(audit for audit in small_run.audits if audit.task == "tumour")
    checks = {(check.kind, check.subject): check for check in tumour.checks}

    assert tumour.auroc.low > 0.9
    assert {("transfer", "external"), ("confounder", "site"), ("confounder", "patient")} <= {
        key for key, check in checks.items() if check.challenged_auroc
    }
    assert checks["feature", "nuclei"].challenged_auroc < checks["feature", "nuclei"].control_auroc - 0.1
    assert [checks["nuisance", name].challenged_auroc > 0.8 for name in ("stain", "background", "ink")] == [True] * 3
    assert tumour.nuclei.overlap[0].baselines[0].enrichment.low > 1


def test_the_unreadable_slide_is_listed_and_everyone_else_is_tested_once(small_run):
    scores = pd.read_parquet(small_run.report.parent / "scores.parquet").query("task == 'tumour'")
    internal = scores[scores["cohort"] == "internal"]

    assert [(each.slide, each.reason_code) for each in small_run.result.excluded_slides] == [
        ("slides/phantom-001.svs", "unreadable_slide")
    ]
    assert internal.groupby("patient")["fold"].nunique().tolist() == [1] * 36
    assert not scores.duplicated(["slide", "x", "y"]).any()
    assert scores[scores["cohort"] == "external"]["fold"].isna().all()


def test_the_score_tables_give_back_the_reported_numbers(small_run):
    tiles, patients = (
        pd.read_parquet(small_run.report.parent / name).query("task == 'mutation'")
        for name in ("scores.parquet", "patient_scores.parquet")
    )
    audit = next(
        each
        for each in json.loads((small_run.report.parent / "audit.json").read_text())["audits"]
        if each["task"] == "mutation"
    )

    np.testing.assert_array_equal(
        patients.set_index("patient")["score"].sort_index(), tiles.groupby("patient")["score"].median()
    )
    for row in audit["performance"]:
        table = (patients if row["level"] in ("slide", "patient") else tiles).query(f"cohort == '{row['cohort']}'")
        if row["level"] != "tile":
            assert row["auroc"]["value"] == pytest.approx(roc_auc_score(table["label"].astype(int), table["score"]))


def test_every_position_of_the_grid_is_counted_by_site_and_class(small_run):
    counts = pd.DataFrame(
        [each.model_dump() for each in next(d for d in small_run.result.data if d.task == "tumour").tile_counts]
    )

    assert counts["tiles"].sum() == 48 * 24
    assert set(counts["site"]) == {HOSTILE_SITE, "east", "south", "west"}
    assert counts.query("label == 'Tumor'").groupby("status")["tiles"].sum().to_dict() == {"kept": 48 * 5}
    assert counts.query("status == 'background'")["tiles"].sum() > 0


def test_no_object_is_named_after_a_slide_or_patient(small_run):
    names = [str(path.relative_to(small_run.report.parent)) for path in (small_run.report.parent / "store").rglob("*")]
    assert len(names) > 100
    assert not [name for name in names if "phantom" in name]


def test_a_second_run_computes_nothing_even_after_gc_and_require_sets_the_exit_status(small_study, small_run, tmp_path):
    out = shutil.copytree(small_run.report.parent, tmp_path / "out")
    before = (out / "audit.json").read_bytes()
    assert gc(out, min_age_hours=0).removed  # the lists of tiles, which each run writes again
    assert len(register_model(out, name="kept", task="tumour").models) == 2
    assert verify_store(out).missing == verify_store().missing == []
    unused_proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}

    done = histoaudit("run", small_study, "--out", out, "--require", "trustworthy", env=unused_proxy)

    assert done.returncode == 3, done.stderr
    assert f"Computed 0 steps and reused {small_run.computed_calls + small_run.reused_calls}" in done.stdout
    assert "Computed anew" not in done.stdout
    assert (out / "audit.json").read_bytes() == before


def test_damaged_objects_are_made_anew_within_a_run(small_study, small_run, tmp_path):
    out = shutil.copytree(small_run.report.parent, tmp_path / "out")
    stages = manifests_by_stage(out / "store")
    masks, tilings = stages["segmentation"][0], stages["tiling"]
    tiles = pd.read_parquet(out / "scores.parquet")
    flip(out / "store" / masks[1]["objects"]["index"])  # the flow reads it
    flip(out / "store" / tilings[0][1]["objects"]["tiles"], keep_time=False)  # nothing need read it
    flip(tilings[1][0])
    (out / "store" / tilings[2][1]["objects"]["thumbnail"]).unlink()

    run = run_study(small_study, out)

    assert str(run.changes[0]) == "Tiling slides: 3 of 48, as the stored result was damaged or missing."
    assert [(each.step, each.computed) for each in run.changes[1:]] == [("Finding nuclei", 1)]
    assert run.result == small_run.result
    pd.testing.assert_frame_equal(pd.read_parquet(out / "scores.parquet"), tiles)
    assert (found := verify_store(out)).damaged == found.missing == []
    assert [each.finished for each in list_runs(out)] == [True]


def test_a_changed_claim_trains_nothing_again(small_study, small_run, tmp_path):
    shutil.copytree(small_run.report.parent, tmp_path / "out")
    study = edit_study(
        shutil.copytree(small_study.parent, tmp_path / "moved") / "study.yaml", thresholds={"useful_auroc": 0.7}
    )

    run = run_study(study, tmp_path / "out")

    assert run.computed_calls == len(run.audits) == 2
    assert run.result.models == small_run.result.models
    assert [each.causes for each in run.changes] == [{"`useful_auroc` went from 0.6 to 0.7": 2}]
    assert [each.study for each in list_runs(tmp_path / "out")] == [str(study)]


def test_starting_weights_from_a_file_may_have_seen_the_patients(small_study, small_run, tmp_path):
    cohort = shutil.copytree(small_study.parent, tmp_path / "cohort")
    shutil.copytree(small_run.report.parent / "store", tmp_path / "out" / "store")
    (cohort / "start.safetensors").write_bytes(imagenet_weights("resnet18"))
    study = edit_study(cohort / "study.yaml", models=[{"name": "resnet18", "weights": "start.safetensors"}])

    audit = run_study(study, tmp_path / "out").audits[0]

    assert UNKNOWN_OVERLAP.detail in audit.not_tested
    assert UNKNOWN_OVERLAP.detail not in small_run.audits[0].not_tested
    assert "trained_on: none" in audit.notes[-1]


def test_coarse_plain_images_with_a_reference_and_random_weights(tmp_path):
    table = pd.read_csv(shared("colon/slides.csv")).groupby("tissue").head(40)
    table.assign(slide=[shared("colon") / name for name in table["slide"]]).to_csv(tmp_path / "slides.csv", index=False)
    (tmp_path / "study.yaml").write_text(
        f"slides: slides.csv\nfolds: 2\ntraining: {{epochs: 1}}\nmodels: [{{name: shufflenet_v2, weights: random}}]\n"
        f"tiles: {{size_px: 64, mpp: 4, reference: {shared('colon') / table['slide'].iloc[0]}}}\n"
        "tasks: {t: {label: {from: slides, column: tissue, positive: tumour}, relies_on: nuclei}}\n"
    )

    run = run_study(tmp_path / "study.yaml", tmp_path / "out")

    assert run.result.predictors[0].tiles.reference.haematoxylin != (0.5626, 0.7201, 0.4062)
    assert [check.outcome for check in run.audits[0].checks if check.kind == "feature"] == ["not_run"]
    assert run.audits[0].nuclei is None
    assert "started from random weights" in run.report.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "absent.yaml", "--out", "out"], "absent.yaml: no such file"),
        (["tile", "absent.svs", "--out", "out"], "absent.svs: no such file"),
        (["serve", "tiling", "--listen", "tiling"], "not HOST:PORT"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    done = histoaudit(*arguments)

    assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert not list(tmp_path.iterdir())

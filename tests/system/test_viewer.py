"""The viewer's server and the exports, on real tissue."""

import io
import json
import shutil
import socket
import threading
from urllib.parse import urlsplit

import httpx
import numpy as np
import openslide
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit

from histoaudit.api import InputError, export_geojson, register_model, view_run
from histoaudit.core.atlas import FoldPatients
from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.store import Store
from histoaudit.core.tables import put_table
from histoaudit.viewer import documents
from histoaudit.viewer.layers import scorers_for
from tests.support.needs import HISTOAUDIT, histoaudit
from tests.support.servers import running, wait_for
from tests.support.tissue_study import SCANNED, with_atlas


@pytest.fixture(scope="module")
def viewer(tissue_run):
    with view_run(tissue_run) as address, httpx.Client(base_url=address, trust_env=False, timeout=120) as client:
        yield client


def number_of(viewer, slide):
    return [each["slide"] for each in viewer.get("run").json()["slides"]].index(slide)


def tiles_in(path):
    rows = [
        {
            **dict(zip(("x", "y", "right", "bottom"), shapely.geometry.shape(each["geometry"]).bounds, strict=True)),
            **each["properties"]["measurements"],
            "name": each["properties"].get("classification", {}).get("name"),
        }
        for each in json.loads(path.read_text())["features"]
    ]
    return pd.DataFrame(rows).sort_values(["x", "y"], ignore_index=True)


@given(st.lists(st.sampled_from(["seen", "tested", "absent"]), min_size=1, max_size=6))
def test_no_model_that_saw_the_patient_scores_them_unless_all_did(roles):
    folds = [FoldPatients(seen=["p"] * (role == "seen"), tested=["p"] * (role == "tested")) for role in roles]

    scorers = scorers_for("p", folds)

    used = {roles[fold] for fold in scorers.folds}
    assert scorers.saw_patient == (set(roles) == {"seen"}) == ("seen" in used)
    assert scorers.folds == [roles.index("tested")] if "tested" in roles else len(scorers.folds) == roles.count(*used)


def test_tiles_scored_on_demand_get_the_audits_own_scores(tissue_run, tmp_path):
    audited = pd.read_parquet(tissue_run / "scores.parquet").query("task == 'tumour' and model == 'resnet18'")
    slides = audited.groupby("fold")["slide"].first().tolist()
    no_scores = put_table(Store(FolderBlobs(tissue_run / "store"), "local"), audited[:0], "scores")
    folder = with_atlas(tissue_run, tmp_path, scores=no_scores)

    files = export_geojson(folder, tmp_path / "out", slides=slides, task="tumour", model="resnet18")

    assert len(files) == 2
    for slide in slides:
        (tiles,) = (tiles_in(file) for file in files if file.name.startswith(slide.split("/")[1].removesuffix(".jpg")))
        expected = audited[audited["slide"] == slide].sort_values(["x", "y"])
        labelled = tiles.dropna(subset="label")
        assert len(tiles) == 16 > len(labelled)
        np.testing.assert_array_equal(labelled[["x", "y", "label"]], expected[["x", "y", "label"]].astype(float))
        np.testing.assert_allclose(labelled["logit"], expected["score"], atol=1e-4)


def test_the_export_command_writes_heatmaps_and_the_nuclei_that_the_study_brought(tissue_run, viewer, tmp_path):
    slide = pd.read_csv(tissue_run.parent / "slides.csv")["slide"][1]
    stem = slide.split("/")[1].removesuffix(".jpg")

    done = histoaudit("export", tissue_run, "--out", tmp_path, "--slide", stem, "--model", "resnet18", "--nuclei")

    assert done.returncode == 0, done.stderr
    endings = ("coin.resnet18", "nuclei", "tumour.resnet18")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{stem}.{ending}.geojson" for ending in endings]
    coin = tiles_in(tmp_path / f"{stem}.coin.resnet18.geojson")
    assert coin["name"].str.endswith("(outside Tumor)").tolist() == coin["label"].isna().tolist()
    assert coin["name"].str.startswith("heads").tolist() == (coin["logit"] >= 0).tolist()
    np.testing.assert_allclose(coin["probability"], expit(coin["logit"]))
    found, drawn = (
        tiles_in(path) for path in (tmp_path / f"{stem}.nuclei.geojson", tissue_run.parent / f"{slide}.geojson")
    )
    for x, y, name in drawn.query("0 < x < 430 and 0 < y < 430")[["x", "y", "name"]].to_numpy():
        assert name in set(
            found.query(f"x <= {x + 7.5} and {x + 6.5} <= right and y <= {y + 7.5} and {y + 6.5} <= bottom")["name"]
        )
    served = viewer.get(f"audits/0/slides/{number_of(viewer, slide)}/nuclei.geojson")
    assert served.content == (tmp_path / f"{stem}.nuclei.geojson").read_bytes()


def test_the_watershed_finds_nuclei_on_demand(small_run, tmp_path):
    *_, nuclei = export_geojson(small_run.report.parent, tmp_path, slides=["phantom-002"], task="tumour", nuclei=True)

    found = tiles_in(nuclei)
    assert found["instance"].nunique() == len(found) > 100
    assert 4 < (found["right"] - found["x"]).median() < 30


def test_the_slides_own_pixels_are_served_with_nothing_else_of_its_file(viewer, tissue_run):
    served = Image.open(
        io.BytesIO(viewer.get(f"audits/0/slides/{number_of(viewer, SCANNED)}/slide/image/0/2/3").content)
    )

    with openslide.OpenSlide(tissue_run.parent / SCANNED) as slide:
        expected = slide.read_region((1024, 1536), 0, (512, 512)).convert("RGB")
        assert {"label", "macro"} <= set(slide.associated_images)
    assert np.abs(np.asarray(served, float) - np.asarray(expected)).mean() < 5
    assert "ScanScope" not in viewer.get(f"audits/0/slides/{number_of(viewer, SCANNED)}/slide").text


def test_each_class_has_its_own_saliency(viewer):
    negative, positive = (viewer.get(f"audits/0/slides/0/tiles/5/saliency/{side}").json() for side in (0, 1))

    assert negative["tile"] == positive["tile"] != viewer.get("audits/0/slides/0/tiles/6/saliency/1").json()["tile"]
    assert negative["saliency"] != positive["saliency"]


@pytest.mark.parametrize(
    "path",
    [
        "audits/0/slides/15/slide",
        "audits/0/slides/-1/slide",
        f"audits/0/slides/{SCANNED}/slide",
        "audits/0/slides/0/slide/image/0/1/0",
        "audits/0/slides/0/slide/image/99/0/0",
        "audits/0/slides/0/slide/label",
        "audits/4/slides/0",
        "audits/0/slides/0/batches/9",
        "audits/0/slides/0/tiles/16/saliency/1",
        "%2e%2e/routes.py",
        "openseadragon/..%2f..%2froutes.py",
        "viewer.json",
    ],
)
def test_nothing_else_can_be_asked_for(viewer, path):
    assert viewer.get(path).status_code == 404


def test_it_needs_the_token_and_its_own_host_name(viewer):
    root, token = viewer.base_url.copy_with(path="/"), viewer.base_url.path.strip("/")

    for path in ("", "run", "main.js", f"{token[:-1]}/run", f"{token}x/run", "é/run", f"x/{token}/run"):
        refused = viewer.get(root.join(path))
        assert (refused.status_code, token in refused.text) == (403, False), path
    assert viewer.get("run", headers={"Host": "rebound.example"}).status_code == 400
    assert viewer.post("run").status_code == 405
    allowed = viewer.get("run", headers={"Host": "localhost:8000"})
    assert (allowed.status_code, allowed.headers["Cache-Control"]) == (200, "no-store")
    assert allowed.headers["Referrer-Policy"] == "no-referrer"
    assert "default-src 'self'" in allowed.headers["Content-Security-Policy"]


def test_an_unforeseen_error_keeps_its_message_out_of_the_log(viewer, monkeypatch, caplog):
    monkeypatch.setattr(documents, "run_document", lambda run: {}[run.slides["patient"][1]])

    assert viewer.get("run").status_code == 500

    viewer.get("audits/0")  # the log is written after the answer
    assert "KeyError in the viewer" in caplog.text
    assert "TCGA" not in caplog.text


def test_work_that_the_page_has_given_up_on_is_not_done(viewer, monkeypatch):
    release, done = threading.Event(), []
    monkeypatch.setattr(
        documents, "saliency_document", lambda layers, tile, positive: done.append(tile) or release.wait(60)
    )

    for tile in range(3):
        with pytest.raises(httpx.ReadTimeout):
            viewer.get(f"audits/0/slides/0/tiles/{tile}/saliency/1", timeout=httpx.Timeout(60, read=0.5))
    viewer.get("run")  # by now the server has seen them go
    release.set()
    viewer.get("audits/0/slides/0/tiles/9/saliency/1")

    assert done == [0, 9]


def test_the_command_listens_on_loopback_logs_nothing_and_stops_cleanly(tissue_run, viewer, tmp_path):
    log = tmp_path / "log"

    with running([HISTOAUDIT, "view", tissue_run], {"PYTHONPROFILEIMPORTTIME": "1"}, log) as process:
        wait_for(lambda: "Ctrl+C" in log.read_text(), process, log)
        address = log.read_text().split("Open ")[1].split()[0]
        statuses = [
            httpx.get(address + path, trust_env=False).status_code
            for path in ("", "audits/0/slides/0/slide", "audits/0/slides/99/slide")
        ]

    assert (statuses, process.returncode, urlsplit(address).hostname) == ([200, 200, 404], 0, "127.0.0.1")
    assert urlsplit(address).path != viewer.base_url.path
    assert len([line for line in log.read_text().splitlines() if not line.startswith("import time:")]) == 2
    assert not [line for line in log.read_text().splitlines() if line.split()[-1] == "prefect"]


def test_a_slide_that_changed_or_moved_is_not_shown(tissue_run, tmp_path):
    first, second = (tissue_run.parent / name for name in pd.read_csv(tissue_run.parent / "slides.csv")["slide"][:2])
    kept = shutil.move(first, tmp_path)
    try:
        with view_run(tissue_run) as address:
            moved = httpx.get(f"{address}audits/0/slides/0/slide", trust_env=False)
            shutil.copyfile(second, first)
            changed = httpx.get(f"{address}audits/0/slides/0/slide/image/0/0/0", trust_env=False)
    finally:
        shutil.move(kept, first)

    assert (moved.status_code, "no such file" in moved.text) == (409, True)
    assert (changed.status_code, "has changed since the run" in changed.text) == (409, True)


def test_a_run_with_its_own_store_is_registered_in_a_shared_one_but_not_for_another_tenant(
    tissue_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("HISTOAUDIT_STORE", str(tmp_path / "shared"))
    audit = json.loads((tissue_run / "audit.json").read_text())["audits"][0]
    chosen = {"name": "kept", "task": audit["task"], "model": audit["model"]}

    record = register_model(tissue_run, **chosen)

    assert all((tmp_path / "shared" / key).exists() for key in record.models)
    monkeypatch.setenv("HISTOAUDIT_TENANT", "north")
    with pytest.raises(InputError, match="for the tenant 'local', not 'north'"):
        register_model(tissue_run, **chosen)


def test_bad_input_is_refused_with_its_cause(tissue_run, tmp_path):
    done = histoaudit("view", tmp_path)
    assert (done.returncode, "has no viewer.json" in done.stderr) == (2, True)

    shutil.copy(tissue_run / "viewer.json", tmp_path)
    for folder, options, cause in (
        (tmp_path, {}, "HISTOAUDIT_STORE"),
        (tissue_run, {"task": "kras"}, "has the tasks 'tumour', 'coin'"),
        (tissue_run, {"slides": ["absent"]}, "no usable slide 'absent'"),
        (tissue_run, {"slides": [SCANNED], "model": "shufflenet_v2", "task": "coin", "nuclei": True}, "no nuclei"),
    ):
        with pytest.raises(InputError, match=cause):
            export_geojson(folder, tmp_path / "out", **options)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="cannot be used"):
        view_run(tissue_run, port=taken.getsockname()[1]).__enter__()

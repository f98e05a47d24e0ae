"""One real `serve all` for all of these. The last tests read what the earlier ones left in its logs and records."""

import io
import itertools
import json
import re
import shutil
import sqlite3
import ssl
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import psutil
import pydicom
import pytest
import safetensors.torch
import torch
import yaml
from google.longrunning import operations_pb2 as lro
from PIL import Image

from histoaudit.api import InputError, audit_scores, predict
from histoaudit.core.errors import CallCancelledError, SlideError
from histoaudit.core.results import Check
from histoaudit.v1 import gateway_pb2 as pb
from tests.support.bags import write_timm_encoder, write_trident
from tests.support.cohorts import scored_cohort
from tests.support.gateway import MODEL, RECIPE, TENANT, refused, running_gateway
from tests.support.needs import histoaudit, shared
from tests.support.prefect_api import PrefectApi
from tests.support.servers import free_port
from tests.support.sharing import everything_in
from tests.support.slides import skin, write_dicom, write_mirax, write_tiff
from tests.support.tissue_study import write_outline

MARKER = "Zq7marker"
UNFINISHED = 4
LEAKED = Check(kind="skill", subject="internal", outcome="not_run", reason_code="leakage", detail="")
TOMORROW = {"scheduled_time": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    env = {"HISTOAUDIT_UNFINISHED_OPERATIONS": str(UNFINISHED), "HISTOAUDIT_METRICS_LISTEN": f"127.0.0.1:{free_port()}"}
    with running_gateway(tmp_path_factory.mktemp("gateway"), env) as served:
        yield served


@pytest.fixture
def prefect(gateway):
    env = child(gateway, "worker").environ()
    with closing(PrefectApi(env["PREFECT_API_URL"], env["PREFECT_API_AUTH_STRING"])) as api:
        yield api


@pytest.fixture
def scorer(gateway):
    return gateway.caller("score")


@pytest.fixture
def admin(gateway):
    return gateway.caller("administer")


@pytest.fixture
def locally(gateway, monkeypatch, tmp_path):
    """What `predict` gives with the gateway's registry."""
    monkeypatch.setenv("HISTOAUDIT_STORE", gateway.env["HISTOAUDIT_STORE"])
    monkeypatch.setenv("HISTOAUDIT_TENANT", TENANT)
    return lambda slide, model=MODEL, **options: predict([slide], tmp_path, model=model, **options)[0].prediction


def new_slide(folder, pixels=None, mpp=0.5):
    """With bytes of its own, so that nothing of it is cached, and the marker in its name and description."""
    number = next(_numbers)
    description = f"Aperio Image Library\n{number}|AppMag = 20|MPP = {mpp}|Filename = {MARKER}|Patient = {MARKER}"
    return write_tiff(folder / f"{MARKER}-{number}.svs", [skin() if pixels is None else pixels], description)


def long_slide(folder):
    """Over 4,000 tiles."""
    return new_slide(folder, np.tile(skin(), (8, 8, 1)), RECIPE.mpp)


def metadata(operation):
    operation.metadata.Unpack(found := pb.OperationMetadata())
    return found


def until_step(caller, operation, step):
    while metadata(operation := caller.get(operation)).step != step:
        assert not operation.done, operation
        time.sleep(0.05)


def child(gateway, module):
    (found,) = [each for each in psutil.Process(gateway.process.pid).children() if module in " ".join(each.cmdline())]
    return found


@contextmanager
def worker_paused(gateway):
    (worker := child(gateway, "worker")).suspend()
    try:
        yield
    finally:
        worker.resume()


def flow_runs(gateway, operation):
    database = f"file:{gateway.folder}/store/.gateway/prefect.db?mode=ro"
    with closing(sqlite3.connect(database, uri=True)) as records:
        query = "select state_type from flow_run where idempotency_key = ?"
        return [state for (state,) in records.execute(query, [operation.name.partition("/")[2]])]


def stored(gateway):
    return {each for each in (gateway.folder / "store" / TENANT).rglob("*") if each.is_file()}


def test_the_real_svs_gets_the_score_of_predict_with_its_verdict_and_heatmap(scorer, locally, tmp_path):
    slide = shared("slides/CMU-1-Small-Region.svs")

    scored = scorer.result(operation := scorer.score(scorer.upload(slide)))

    expected = locally(slide)
    tiles = pd.read_parquet(io.BytesIO(scorer.fetch(operation, "tiles.parquet")))
    pd.testing.assert_frame_equal(tiles, pd.read_parquet(tmp_path / f"{slide.stem}.parquet"), atol=1e-4)
    assert (scored.score, scored.tiles) == (pytest.approx(expected.score, abs=1e-4), expected.tiles)
    assert (scored.model.audit.verdict, scored.model.scope) == (pb.VERDICT_INCONCLUSIVE, expected.scope)
    assert not scored.notices
    assert Image.open(io.BytesIO(scorer.fetch(operation, "heatmap.png"))).width > 500
    assert len(json.loads(scorer.fetch(operation, "heatmap.geojson"))["features"]) == scored.tiles
    assert metadata(scorer.get(operation)).state == pb.OPERATION_STATE_SUCCEEDED


@pytest.mark.parametrize("kind", ["mirax", "dicom", "archived"])
def test_a_slide_is_scored_as_on_disk_and_then_deleted_without_a_trace(gateway, admin, locally, tmp_path, kind):
    admin.result(admin.score(admin.upload(new_slide(tmp_path))))  # another patient's, of the same pixels
    (folder := gateway.archive / TENANT / kind).mkdir(parents=True)
    before = stored(gateway)
    if kind == "archived":
        path = new_slide(folder)
        path.write_bytes(path.read_bytes() + bytes(9 << 20))  # large enough for its digest to be remembered
        slide = pb.Slide(archived=f"{kind}/{path.name}")
    else:
        path = write_mirax(folder / f"{MARKER}.mrxs", skin()) if kind == "mirax" else write_dicom(folder, skin())[0]
        for file in folder.glob("*.dcm"):
            (header := pydicom.dcmread(file)).PatientName, header.PatientID = MARKER, MARKER
            header.save_as(file)
        slide = pb.Slide(files=sorted(admin.upload_folder(folder), key=lambda file: file.name != path.name))

    operation = admin.stub.ScoreSlide(pb.ScoreSlideRequest(model=MODEL, slide=slide, request_id=f"{MARKER} {kind}"))
    scored, geojson = admin.result(operation), json.loads(admin.fetch(operation, "heatmap.geojson"))
    added = stored(gateway) - before
    deleted = admin.stub.DeleteSlide(pb.DeleteSlideRequest(slide=slide))

    assert stored(gateway) == before
    assert (deleted.deleted_objects, deleted.deleted_operations) == (len(added), [operation.name])
    assert MARKER not in " ".join(map(str, added))
    assert flow_runs(gateway, operation) == []
    assert scored.score == pytest.approx(locally(path).score, abs=1e-4)
    on_disk = json.loads((tmp_path / f"{path.stem}.geojson").read_text())
    assert [each["geometry"] for each in geojson["features"]] == [each["geometry"] for each in on_disk["features"]]
    with refused("NOT_FOUND", "unknown_operation"):
        admin.get(operation)


@pytest.mark.parametrize(
    ("fault", "audit"),
    [
        ("deceptive", {"verdict": "deceptive"}),
        ("not_predictive", {"verdict": "not_predictive"}),
        ("unaudited", {"checks": [LEAKED]}),
    ],
)
def test_a_model_that_failed_or_lacks_its_audit_is_refused(gateway, scorer, tmp_path, fault, audit):
    gateway.register(fault, **audit)

    with refused("FAILED_PRECONDITION", f"model_{fault}", "model"):
        scorer.score(scorer.upload(new_slide(tmp_path)), model=fault)

    assert not next(each for each in scorer.stub.ListModels(pb.ListModelsRequest()).models if each.name == fault).scores


def test_an_administrator_allows_scores_and_heatmaps_apart_and_predictions_say_so(gateway, scorer, admin, tmp_path):
    gateway.register("bad", localises=False, verdict="deceptive")
    slide = scorer.upload(new_slide(tmp_path))

    def allow(caller, **allowed):
        caller.stub.AllowModel(pb.AllowModelRequest(model="bad", allowance=pb.Allowance(reason="A trial.", **allowed)))

    with refused("PERMISSION_DENIED", "wrong_role"):
        allow(scorer, scoring=True)
    allow(admin, scoring=True)
    plain = scorer.result(operation := scorer.score(slide, model="bad"))
    allow(admin, scoring=True, heatmaps=True)
    mapped = scorer.result(allowed := scorer.score(slide, model="bad"))

    assert plain.model.audit.verdict == pb.VERDICT_DECEPTIVE
    assert "deceptive. An administrator has allowed that: A trial." in plain.notices[0]
    assert plain.notices[0] in json.loads(scorer.fetch(operation, "prediction.json"))["scope"]
    assert [len(each.files) for each in (plain, mapped)] == [1, 4]
    assert "localise. An administrator has allowed" in mapped.notices[1]
    for name in ("heatmap.png", "heatmap.geojson", "tiles.parquet"):
        with refused("FAILED_PRECONDITION", "not_shown_to_localise"):
            scorer.fetch(operation, name)
    for less in ({"scoring": True}, {"heatmaps": True}, {}):
        allow(admin, **less)
        for name in ("heatmap.png", "heatmap.geojson", "tiles.parquet"):
            with refused("FAILED_PRECONDITION", "allowance_ended"):
                scorer.fetch(allowed, name)
    allow(admin, scoring=True, heatmaps=True)
    assert scorer.fetch(allowed, "heatmap.png").startswith(b"\x89PNG")
    gateway.register("bad", localises=False, verdict="deceptive", reason="Another model.")
    with refused("FAILED_PRECONDITION", "allowance_ended"):
        scorer.fetch(allowed, "heatmap.png")
    with refused("FAILED_PRECONDITION", "model_deceptive"):
        scorer.score(slide, model="bad")


def test_a_model_of_outlined_tissue_needs_outlines(gateway, scorer, locally, tmp_path):
    gateway.register("within", within="Tumor")
    path, outline = new_slide(tmp_path), write_outline(tmp_path / "a.xml", [(-1, -1), (520, -1), (520, 260), (-1, 260)])
    slide = scorer.upload(path)

    with refused("INVALID_ARGUMENT", "needs_outlines", "annotation"):
        scorer.score(slide, model="within")
    inside = scorer.result(scorer.score(slide, model="within", annotation=scorer.upload(outline)))
    whole = scorer.result(scorer.score(slide, model="within", all_tissue=True))

    assert (inside.tiles, whole.tiles) == (2, 4)
    assert inside.score == pytest.approx(locally(path, "within", annotations=[outline]).score, abs=1e-4)
    assert ["does not cover" in " ".join(each.notices) for each in (inside, whole)] == [False, True]


def test_a_bad_slide_fails_under_the_name_that_its_caller_gave(scorer, tmp_path):
    name, other = f"{MARKER}.svs", scorer.upload(new_slide(tmp_path))
    unsized = scorer.upload(write_tiff(tmp_path / "a.tif", [skin()]), name)

    for slide, reason in ((scorer.upload(MARKER.encode(), name), "un"), (unsized, "no_pixel_size")):
        with pytest.raises(SlideError, match=f"^{name}: ") as raised:
            scorer.result(scorer.score(slide))
        assert raised.value.reason.startswith(reason)
    with pytest.raises(InputError, match=f"slide-2: is no part of the slide {name}"):
        scorer.result(scorer.score(unsized, other))


def test_roles_and_tenants_keep_callers_apart(gateway, scorer, tmp_path):
    slide = scorer.upload(new_slide(tmp_path), f"{MARKER}.svs")
    scorer.result(operation := scorer.score(slide, request_id="one"))
    auditor, stranger = gateway.caller("audit"), gateway.caller("administer", "south")
    uses = [
        lambda caller: caller.get(operation),
        lambda caller: caller.wait(operation),
        lambda caller: caller.fetch(operation, "heatmap.png"),
        lambda caller: caller.operations.CancelOperation(lro.CancelOperationRequest(name=operation.name)),
        lambda caller: caller.operations.DeleteOperation(lro.DeleteOperationRequest(name=operation.name)),
    ]

    for use in uses:
        with refused("PERMISSION_DENIED", "wrong_role"):
            use(auditor)
        with refused("NOT_FOUND", "unknown_operation") as errors:
            use(stranger)
        assert MARKER not in str(errors)
    for wrong in (
        lambda: auditor.score(slide),
        lambda: scorer.stub.StartStudy(pb.StartStudyRequest()),
        lambda: scorer.stub.DeleteSlide(pb.DeleteSlideRequest(slide=pb.Slide(files=[slide]))),
    ):
        with refused("PERMISSION_DENIED", "wrong_role"):
            wrong()
    with refused("NOT_FOUND", "unknown_model"):
        stranger.score(slide)
    gateway.register(tenant="south")
    with refused("NOT_FOUND", "unknown_file", "slide.files[0].sha256"):
        stranger.score(slide, request_id="one")
    assert stranger.stub.DeleteSlide(pb.DeleteSlideRequest(slide=pb.Slide(files=[slide]))).deleted_objects == 0
    for caller in (auditor, stranger):
        listed = caller.operations.ListOperations(lro.ListOperationsRequest()).operations
        assert operation.name not in [each.name for each in listed]


def test_an_archived_name_stays_in_the_tenants_own_folder(gateway, scorer):
    for tenant in (TENANT, "south"):
        (gateway.archive / tenant).mkdir(parents=True, exist_ok=True)
    theirs = new_slide(gateway.archive / "south")
    (gateway.archive / TENANT / "link.svs").symlink_to(theirs)

    for name in (f"../south/{theirs.name}", str(theirs), "link.svs", "s3://bucket/a.svs"):
        with refused("INVALID_ARGUMENT", "path_not_allowed", "slide.archived"):
            scorer.stub.ScoreSlide(pb.ScoreSlideRequest(model=MODEL, slide=pb.Slide(archived=name)))


def test_a_table_gets_the_audit_of_the_command_and_a_report_to_share(gateway, tmp_path):
    auditor, path = gateway.caller("audit"), tmp_path / f"{MARKER}.csv"
    table = scored_cohort(0, biology=0, shortcut=2, cohort=MARKER).rename(columns={"attribute:site": "site"})
    table[["patient", "label", "score", "site"]].astype({"label": int}).to_csv(path, index=False)
    options = {"patient": "patient", "label": "label", "score": "score", "attributes": ["site"], "seed": 3}

    operation = auditor.stub.AuditTable(pb.AuditTableRequest(table=auditor.upload(path, path.name), **options))
    (audit,) = (response := auditor.result(operation, pb.AuditResponse)).audits

    expected = audit_scores(path, **options)
    assert (audit.verdict, audit.reason) == (pb.VERDICT_DECEPTIVE, expected.reason)
    assert json.loads(auditor.fetch(operation, "audit.json"))["audits"] == [expected.model_dump(mode="json")]
    assert_only_the_owners_files_are_marked(auditor, operation, response, tmp_path)


def assert_only_the_owners_files_are_marked(caller, operation, response, folder):
    (folder / "fetched/shared").mkdir(parents=True)
    for file in response.files:
        (folder / "fetched" / file.name).write_bytes(caller.fetch(operation, file.name))
    assert MARKER in (folder / "fetched/audit.json").read_text()
    assert (folder / "fetched/shared/report.html").exists()
    assert MARKER not in everything_in(folder / "fetched/shared")


@pytest.fixture(scope="module")
def study(gateway, tmp_path_factory):
    """24 uploaded slides and an archived one, for a head on an encoder and a head on feature files."""
    folder, auditor = tmp_path_factory.mktemp("study"), gateway.caller("audit")
    (archive := gateway.archive / TENANT).mkdir(parents=True, exist_ok=True)
    rows, rng = [], np.random.default_rng(0)
    write_timm_encoder(folder / "encoder")
    for number in range(25):
        pixels = skin(128, 128, (1000 + 100 * (number % 5), 1900 + 100 * (number // 5)))
        path = new_slide(folder if number else archive, pixels)
        features = write_trident(folder / f"{number}.h5", rng.normal(number % 2, 1, (2, 4)), [(0, 0), (64, 0)], 64)
        rows.append({"slide": path.name, "patient": f"{MARKER}{number}", "grade": number % 2, "h5": features.name})
    pd.DataFrame(rows).to_csv(folder / "slides.csv", index=False)
    models = [{"name": "tiny", "encoder": "encoder"}, {"name": "files", "features": "h5"}]
    spec = {
        "slides": "slides.csv",
        "tiles": {"size_px": 64},
        "models": [each | {"training": {"epochs": 1}} for each in models],
        "folds": 2,
        "sampling": {"bag_tiles": 2, "masking_tiles": 1},
        "tasks": {"grade": {"label": {"from": "slides", "column": "grade"}}},
    }
    files = auditor.upload_folder(folder)

    def request(extra=(), **changes):
        own = auditor.upload(yaml.safe_dump(spec | changes).encode(), "study.yaml")
        return pb.Study(study_file=own.name, files=[own, *files, *extra])

    return SimpleNamespace(folder=folder, spec=spec, rows=rows, request=request, auditor=auditor)


def shared_objects_naming(gateway, patient):
    store = gateway.store()

    def text(key):
        data = store.get(key)
        return pd.read_parquet(io.BytesIO(data)).to_csv().encode() if key.endswith(".parquet") else data

    keys = [key for folder in ("objects", "manifests", "failures") for key in store.keys(folder)]
    return [key for key in keys if str(patient).encode() in text(key)]


def test_a_study_runs_and_its_models_are_registered_and_score(gateway, prefect, study, admin, locally, tmp_path):
    operation = study.auditor.stub.StartStudy(pb.StartStudyRequest(study=study.request()))
    response = study.auditor.result(operation, pb.AuditResponse)

    assert [(each.model, each.patients) for each in response.audits] == [("tiny", 25), ("files", 25)]
    assert_only_the_owners_files_are_marked(study.auditor, operation, response, tmp_path)
    (verdicts,) = prefect.artifacts(run := metadata(operation).flow_run)
    assert "` grade ` by ` tiny `" in verdicts
    with refused("INVALID_ARGUMENT", "unknown_audit"):
        admin.stub.RegisterModel(pb.RegisterModelRequest(operation=operation.name, name="which"))
    for name, column in (("tiny", "slide"), ("files", "h5")):
        admin.stub.RegisterModel(pb.RegisterModelRequest(operation=operation.name, name=name, model=name))
        admin.stub.AllowModel(pb.AllowModelRequest(model=name, allowance=pb.Allowance(scoring=True, reason="A test.")))
        path = study.folder / study.rows[1][column]
        scored = admin.result(admin.score(admin.upload(path), model=name))
        assert scored.score == pytest.approx(locally(path, name).score, abs=1e-4)
    with refused("ALREADY_EXISTS", "name_taken", "name"):
        admin.stub.RegisterModel(pb.RegisterModelRequest(operation=operation.name, name="tiny", model="files"))

    slide = admin.upload(last := study.folder / study.rows[-1]["slide"])
    deleted = admin.stub.DeleteSlide(pb.DeleteSlideRequest(slide=pb.Slide(files=[slide])))
    assert deleted.kept_operations == [operation.name]
    assert not [each for each in stored(gateway) if slide.sha256 in str(each)]
    assert shared_objects_naming(gateway, study.rows[-1]["patient"])
    admin.operations.DeleteOperation(lro.DeleteOperationRequest(name=operation.name))
    assert not shared_objects_naming(gateway, study.rows[-1]["patient"])
    assert admin.result(admin.score(admin.upload(study.folder / study.rows[2]["slide"]), model="tiny")).tiles
    assert not [each for each in stored(gateway) if each.stem in {file.sha256 for file in response.files}]
    assert prefect.artifacts(run) == []
    admin.upload(last)


def test_validation_lists_problems_under_the_requests_own_names(gateway, study):
    table = pd.DataFrame([*study.rows, study.rows[1] | {"slide": "absent.svs"}]).to_csv(index=False)
    longer = study.auditor.upload(table.encode(), "longer.csv")
    request = study.request([longer], slides=longer.name, models=[{"name": "files", "features": "h5"}])

    operation = study.auditor.stub.ValidateStudy(pb.ValidateStudyRequest(study=request))
    found = study.auditor.result(operation, pb.ValidateStudyResponse)

    assert [each.message.partition(". ")[0] for each in found.problems] == [
        "longer.csv, line 27: no such file: absent.svs"
    ]
    assert found.patients == 25
    assert str(gateway.folder).encode() not in study.auditor.fetch(operation, "check.html")


def test_a_study_can_name_no_code_other_path_or_url(study, tmp_path):
    auditor, ran, outside = study.auditor, tmp_path / "ran", new_slide(tmp_path)
    (tmp_path / "outside.csv").write_text("slide,patient\n")
    torch.save({"weight": torch.zeros(1)}, pickled := io.BytesIO())
    extra = [
        auditor.upload(f"open({str(ran)!r}, 'w')".encode(), "model.py"),
        auditor.upload(pickled.getvalue(), "pickled.safetensors"),
        auditor.upload(safetensors.torch.save({}), "plain.safetensors"),
        *(
            auditor.upload(f"slide,patient,grade\n{slide},a,1\n".encode(), f"{name}.csv")
            for name, slide in {"remote": "s3://bucket/a.svs", "absolute": outside, "up": "../a.svs"}.items()
        ),
    ]
    cases = [
        ({"models": [{"name": "m", "factory": "model.py:build", "output": "logit"}]}, "code_not_allowed"),
        ({"models": [{"name": "m", "file": "plain.safetensors", "output": "logit"}]}, "code_not_allowed"),
        ({"models": [{"name": "resnet18", "weights": "pickled.safetensors"}]}, "code_not_allowed"),
        ({"models": [{"name": "m", "encoder": "no/such/folder"}]}, "code_not_allowed"),
        ({"slides": "../outside.csv"}, "path_not_allowed"),
        ({"slides": str(tmp_path / "outside.csv")}, "missing_file"),
        ({"slides": "remote.csv"}, "path_not_allowed"),
        ({"slides": "up.csv"}, "path_not_allowed"),
        ({"slides": "absolute.csv"}, "missing_file"),
    ]

    for changes, reason in cases:
        operation = auditor.stub.StartStudy(pb.StartStudyRequest(study=study.request(extra, **changes)))
        with pytest.raises(InputError) as raised:
            auditor.result(operation)
        assert raised.value.reason == reason, raised.value
    assert not ran.exists()


def test_a_study_of_the_archive_starts_in_prefect_and_shows_its_verdict_there(gateway, prefect, study, tmp_path):
    folder = shutil.copytree(study.folder, gateway.archive / TENANT / "studies" / "grades")
    (folder / "study.yaml").write_text(yaml.safe_dump(study.spec))
    later = prefect.start_study("grades", TENANT, state={"type": "SCHEDULED", "state_details": TOMORROW})

    failed = prefect.ended(run := prefect.start_study("grades", TENANT))  # one slide lies two folders up
    assert (failed["type"], failed["message"].partition(":")[0]) == ("FAILED", "missing_file")
    operation = lro.Operation(name=re.search(r"operations/\w+", failed["message"])[0])
    with pytest.raises(InputError, match=study.rows[0]["slide"]):
        study.auditor.result(operation)

    rows = [study.rows[0] | {"slide": gateway.archive / TENANT / study.rows[0]["slide"]}, *study.rows[1:]]
    pd.DataFrame(rows).to_csv(folder / "slides.csv", index=False)
    prefect.retry(run)
    assert prefect.ended(run)["type"] == "COMPLETED"

    response, (verdicts,) = study.auditor.result(operation, pb.AuditResponse), prefect.artifacts(run)
    assert_only_the_owners_files_are_marked(study.auditor, operation, response, tmp_path)
    audits = json.loads(study.auditor.fetch(operation, "audit.json"))["audits"]
    assert re.findall("^## .*", verdicts, re.MULTILINE) == [
        f"## ` grade ` by ` {model} `: {audit['verdict'].replace('_', ' ')}"
        for model, audit in zip(("tiny", "files"), audits, strict=True)
    ]
    assert operation.name in verdicts
    assert prefect.state(later)["type"] == "SCHEDULED"
    with refused("NOT_FOUND", "unknown_operation"):
        gateway.caller("audit", "south").get(operation)
    prefect.http.delete(f"flow_runs/{later}")


def test_a_study_of_the_archive_names_no_code_and_nothing_of_another_tenants(gateway, prefect, study):
    (folder := gateway.archive / TENANT / "studies" / "bad").mkdir(parents=True)
    (theirs := gateway.archive / "south" / "studies" / "theirs").mkdir(parents=True)
    (theirs / "study.yaml").write_text(yaml.safe_dump(study.spec))
    (theirs / "slides.csv").write_text("slide,patient\n")
    (folder / "link.csv").symlink_to(theirs / "slides.csv")
    (folder / "pickled.csv").write_bytes(b"\x80\x04.")
    cases = [
        ({"slides": "../../../south/studies/theirs/slides.csv"}, "path_not_allowed"),
        ({"slides": str(theirs / "slides.csv")}, "path_not_allowed"),
        ({"slides": "link.csv"}, "path_not_allowed"),
        ({"slides": "pickled.csv"}, "code_not_allowed"),
        ({"models": [{"name": "m", "factory": "model.py:build", "output": "logit"}]}, "code_not_allowed"),
    ]

    for changes, reason in cases:
        (folder / "study.yaml").write_text(yaml.safe_dump(study.spec | {"models": ["resnet18"]} | changes))
        assert prefect.ended(prefect.start_study("bad", TENANT))["message"].startswith(reason)
    assert prefect.ended(prefect.start_study("theirs", TENANT))["message"].startswith("unknown_study")
    with pytest.raises(httpx.HTTPStatusError, match="409"):
        prefect.start_study(f"{MARKER}.yaml", TENANT)
    unchecked = prefect.start_study("../../south/studies/theirs", TENANT, enforce_parameter_schema=False)
    assert prefect.ended(unchecked)["message"].startswith("unknown_study")


def test_the_queue_is_bounded_and_a_waiting_operation_can_be_cancelled(gateway, scorer, admin, tmp_path):
    slide = scorer.upload(new_slide(tmp_path))
    with worker_paused(gateway):
        waiting = [scorer.score(slide, request_id=f"wait {number}") for number in range(UNFINISHED)]
        with refused("RESOURCE_EXHAUSTED", "too_many_operations"):
            scorer.score(slide)
        with refused("FAILED_PRECONDITION", "slide_in_use"):
            admin.stub.DeleteSlide(pb.DeleteSlideRequest(slide=pb.Slide(files=[slide])))
        assert scorer.score(slide, request_id="wait 0") == waiting[0]
        for each in waiting:
            scorer.operations.CancelOperation(lro.CancelOperationRequest(name=each.name))
        states = [metadata(scorer.get(each)).state for each in waiting]

    assert metadata(waiting[0]).state == pb.OPERATION_STATE_QUEUED
    assert states == [pb.OPERATION_STATE_CANCELLED] * UNFINISHED
    assert not gateway.store().keys(f"slides/{slide.sha256}/manifests")


def test_cancelling_stops_the_scoring(gateway, scorer, tmp_path):
    slide = scorer.upload(long_slide(tmp_path))
    until_step(scorer, operation := scorer.score(slide), "Scoring tiles")

    scorer.operations.CancelOperation(lro.CancelOperationRequest(name=operation.name))

    with pytest.raises(CallCancelledError):
        scorer.result(operation)
    scorer.result(scorer.score(scorer.upload(new_slide(tmp_path))))  # behind it on the device, had it gone on
    assert len(gateway.store().keys(f"slides/{slide.sha256}/manifests")) == 1  # tiling's
    assert flow_runs(gateway, operation) == ["CANCELLED"]


def test_pages_of_operations_hold_each_once(admin):
    names, token = [], ""
    while not names or token:
        page = admin.operations.ListOperations(lro.ListOperationsRequest(page_size=2, page_token=token))
        names, token = [*names, *(each.name for each in page.operations)], page.next_page_token

    assert names == [each.name for each in admin.operations.ListOperations(lro.ListOperationsRequest()).operations]
    assert len(set(names)) == len(names) > 2


def test_other_users_of_the_machine_find_nothing_open(gateway):
    server = psutil.Process(gateway.process.pid)
    listening = {
        f"{each.laddr.ip.removeprefix('::ffff:')}:{each.laddr.port}"
        for process in (server, *server.children(recursive=True))
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }

    (prefect,) = listening - {gateway.address, gateway.env["HISTOAUDIT_METRICS_LISTEN"]}
    assert prefect.startswith("127.0.0.1:")
    assert httpx.post(f"http://{prefect}/api/flow_runs/filter", trust_env=False).status_code == 401
    assert {stat.S_IMODE(each.stat().st_mode) for each in (gateway.folder / "store").iterdir()} == {0o700}
    assert "Another 'serve all'" in histoaudit("serve", "all", "--listen", "127.0.0.1:0", env=gateway.env).stderr


def test_the_marker_is_in_no_log_name_metric_or_record_of_prefects(gateway, scorer, tmp_path):
    slide = scorer.upload(path := new_slide(tmp_path), path.name)
    scorer.result(operation := scorer.score(slide, request_id=MARKER))
    with refused("PERMISSION_DENIED", "wrong_role"):
        gateway.caller("audit").get(operation)
    home = gateway.folder / "store/.gateway"
    own = gateway.certificates.service
    (tls := ssl.create_default_context(cafile=own / "ca.crt")).load_cert_chain(own / "tls.crt", own / "tls.key")
    metrics = httpx.get(f"https://{gateway.env['HISTOAUDIT_METRICS_LISTEN']}/metrics", verify=tls, trust_env=False)
    seen = {"metrics": metrics.content, "names": str(stored(gateway)).encode()}
    seen |= {each.name: each.read_bytes() for each in (*gateway.logs, *home.iterdir()) if each.is_file()}

    assert [name for name, data in seen.items() if MARKER.lower().encode() in data.lower()] == []
    assert operation.name[-64:].encode() in seen["prefect.db"] + seen.get("prefect.db-wal", b"")
    assert b"ScoreSlide" in seen["metrics"]
    lines = [json.loads(line) for line in seen["serve-0.log"].splitlines() if not line.startswith(b"Serving")]
    assert [line for line in lines if line["event"] == "fault"] == []
    access = pd.read_json(home / "access.log", lines=True).query(f"operation == '{operation.name[-64:]}'")
    assert {("north-score", "ScoreSlide", "OK"), ("north-audit", "GetOperation", "PERMISSION_DENIED")} <= set(
        access[["caller", "method", "code"]].itertuples(index=False, name=None)
    )


def test_twenty_calls_make_one_operation_that_outlives_a_kill_in_mid_work(gateway, scorer, tmp_path):
    slide = scorer.upload(new_slide(tmp_path, np.tile(skin(), (3, 3, 1)), RECIPE.mpp))
    with ThreadPoolExecutor(20) as pool:
        started = list(pool.map(lambda _: scorer.score(slide, request_id="twenty"), range(20)))
    with refused("ALREADY_EXISTS", "request_id_reused", "request_id"):
        scorer.score(slide, request_id="twenty", slide_mpp=1.0)
    until_step(scorer, started[0], "Scoring tiles")
    children = psutil.Process(gateway.process.pid).children()

    gateway.process.kill()
    gateway.stop()
    psutil.wait_procs(children, 3)
    assert flow_runs(gateway, started[0]) == ["RUNNING"]
    gateway.start()

    assert len({each.name for each in started}) == 1
    assert not [each for each in children if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    scorer = gateway.caller("score")
    assert scorer.score(slide, request_id="twenty").name == started[0].name
    assert scorer.result(started[0]).tiles > 500
    assert len(flow_runs(gateway, started[0])) == 1


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_sigterm_returns_work_to_the_queue(gateway, scorer, tmp_path):
    child(gateway, "worker").kill()
    operation = scorer.score(scorer.upload(new_slide(tmp_path, np.tile(skin(), (14, 14, 1)), RECIPE.mpp)))
    until_step(scorer, operation, "Scoring tiles")

    gateway.stop()

    assert gateway.process.returncode == 0
    assert flow_runs(gateway, operation) == ["SCHEDULED"]
    gateway.start()
    until_step(gateway.caller("score"), operation, "Scoring tiles")
    gateway.caller("score").operations.CancelOperation(lro.CancelOperationRequest(name=operation.name))

"""Audits of tables and studies, uploaded or in the archive."""

import io
import json
import re
import shutil
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import yaml
from google.longrunning import operations_pb2 as lro

from histoaudit.api import InputError, audit_scores
from histoaudit.v1 import gateway_pb2 as pb
from tests.gateway.one_machine.support import (
    MARKER,
    metadata,
    new_slide,
    stored,
)
from tests.support.bags import write_timm_encoder, write_trident
from tests.support.cohorts import scored_cohort
from tests.support.gateway import TENANT, refused
from tests.support.sharing import everything_in
from tests.support.slides import skin

TOMORROW = {"scheduled_time": (datetime.now(UTC) + timedelta(days=1)).isoformat()}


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


def assert_only_the_owners_files_are_marked(caller, operation, response, folder):
    (folder / "fetched/shared").mkdir(parents=True)
    for file in response.files:
        (folder / "fetched" / file.name).write_bytes(caller.fetch(operation, file.name))
    assert MARKER in (folder / "fetched/audit.json").read_text()
    assert (folder / "fetched/shared/report.html").exists()
    assert MARKER not in everything_in(folder / "fetched/shared")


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

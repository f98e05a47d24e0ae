"""What a slide's score is, and which models may give one."""

import io
import json

import pandas as pd
import pydicom
import pytest
from PIL import Image

from histoaudit.api import InputError
from histoaudit.core.errors import SlideError
from histoaudit.core.results import Check
from histoaudit.v1 import gateway_pb2 as pb
from tests.gateway.one_machine.support import (
    MARKER,
    flow_runs,
    metadata,
    new_slide,
    stored,
)
from tests.support.gateway import MODEL, TENANT, refused
from tests.support.needs import shared
from tests.support.slides import skin, write_dicom, write_mirax, write_tiff
from tests.support.tissue_study import write_outline

LEAKED = Check(kind="skill", subject="internal", outcome="not_run", reason_code="leakage", detail="")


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

"""Who may see what."""

from google.longrunning import operations_pb2 as lro

from histoaudit.v1 import gateway_pb2 as pb
from tests.gateway.one_machine.support import MARKER, new_slide
from tests.support.gateway import MODEL, TENANT, refused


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

"""The gateway's messages, as both it and its workers read and write them."""

import re

from histoaudit.core.errors import InputError
from histoaudit.core.messages import to_message
from histoaudit.core.operations import Method
from histoaudit.core.permits import Permit
from histoaudit.core.results import Audit
from histoaudit.v1 import gateway_pb2 as pb

Request = pb.ScoreSlideRequest | pb.ValidateStudyRequest | pb.StartStudyRequest | pb.AuditTableRequest
REQUEST_TYPES: dict[Method, type[Request]] = {
    "ScoreSlide": pb.ScoreSlideRequest,
    "ValidateStudy": pb.ValidateStudyRequest,
    "StartStudy": pb.StartStudyRequest,
    "AuditTable": pb.AuditTableRequest,
}
MAX_NAME_BYTES, MAX_NAME_PART_BYTES, MAX_NAME_PARTS = 1024, 255, 20


def require_relative(name: str) -> str:
    parts = name.split("/")
    if (
        {"", ".", ".."} & set(parts)
        or re.search(r"[\x00-\x1f\\]", name)
        or len(name.encode()) > MAX_NAME_BYTES
        or len(parts) > MAX_NAME_PARTS
        or max(len(part.encode()) for part in parts) > MAX_NAME_PART_BYTES
    ):
        raise InputError(
            f"{name[:200]!r} is not a relative name such as 'slides/a.svs'. A request names uploaded or archived "
            f"files, never a path or a URL; a name has no '..', and up to {MAX_NAME_BYTES} bytes in "
            f"{MAX_NAME_PARTS} parts.",
            "path_not_allowed",
        )
    return name


def audit_message(audit: Audit) -> pb.AuditSummary:
    return pb.AuditSummary(
        **audit.model_dump(include={"task", "model", "reason", "reason_code", "patients"}),
        verdict=pb.Verdict.Value(f"VERDICT_{audit.verdict.upper()}"),
        auroc=to_message(audit.auroc, pb.Estimate) if audit.auroc else None,
    )


def model_message(permit: Permit) -> pb.Model:
    model = permit.model
    return pb.Model(
        name=model.name,
        audit=audit_message(model.audit),
        scope=model.scope,
        localises=model.localises,
        within=model.predictor.within or "",
        allowance=to_message(permit.allowance, pb.Allowance) if permit.allowance else None,
        scores=permit.scores,
        gives_heatmaps=permit.gives_heatmaps,
    )

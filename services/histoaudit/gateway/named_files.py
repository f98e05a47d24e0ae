"""Checks the files that a request names, before any work is queued."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from histoaudit.core.calls import current_call
from histoaudit.core.errors import InputError, NotFoundError, in_field
from histoaudit.core.gateway_messages import Request, require_relative
from histoaudit.core.store import Store
from histoaudit.core.upload_place import ListedFile, Listing
from histoaudit.core.uploads import find_upload
from histoaudit.gateway.receiving import require_sha256
from histoaudit.v1 import gateway_pb2 as pb


def require_one_source(slide: pb.Slide) -> None:
    if bool(slide.files) == bool(slide.archived):
        raise InputError("Give either the slide's files or its archived name.", "invalid_value", "slide")


def listing_of(store: Store, request: Request) -> Listing:
    """Also names the request's files that have no name."""
    files: dict[str, ListedFile] = {}
    for field, file, usual_name in _files_in(request):
        current_call().raise_if_ended()
        with in_field(field):
            with in_field("name"):
                file.name = require_relative(file.name or usual_name)
            if not (upload := find_upload(store, require_sha256(file.sha256))):
                raise NotFoundError(f"{file.name}: has not been uploaded whole. Upload it.", "unknown_file", "sha256")
            listed = ListedFile(sha256=file.sha256, size_bytes=upload.size_bytes)
            if files.setdefault(file.name, listed) != listed:
                raise InputError(f"Two files are called '{file.name}'. Rename one.", "repeated_name", "name")
    if both := files.keys() & {str(folder) for name in files for folder in PurePosixPath(name).parents}:
        raise InputError(f"'{min(both)}' names both a file and a folder. Rename one.", "repeated_name")
    if isinstance(request, pb.ValidateStudyRequest | pb.StartStudyRequest) and request.study.study_file not in files:
        raise InputError("Give the name that the study file has among the files.", "missing_file", "study.study_file")
    return Listing(files=files)


def _files_in(request: Request) -> Iterator[tuple[str, pb.File, str]]:
    """Each with its field, and what it is called if it has no name."""
    if isinstance(request, pb.ScoreSlideRequest):
        for number, file in enumerate(request.slide.files):
            yield f"slide.files[{number}]", file, f"slide-{number + 1}"
        if request.HasField("annotation"):
            yield "annotation", request.annotation, "annotation"
    elif isinstance(request, pb.AuditTableRequest):
        yield "table", request.table, "table.csv"
        for field in ("join", "trained_on"):
            if request.HasField(field):
                yield field, getattr(request, field), f"{field}.csv"
        for number, file in enumerate(request.external):
            yield f"external[{number}]", file, f"external {number + 1}.csv"
    else:
        for number, file in enumerate(request.study.files):
            yield f"study.files[{number}]", file, ""

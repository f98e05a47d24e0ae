"""The files of one request. Nothing else can be named by it, or by a study file or table in it."""

import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from google.protobuf.message import Message

from histoaudit.core.archive import archive_of, archived_address, archived_source
from histoaudit.core.errors import InputError
from histoaudit.core.files import atomic_write
from histoaudit.core.gateway_messages import require_relative
from histoaudit.core.operations import note_tiled_as
from histoaudit.core.places import UPLOAD_SCHEME
from histoaudit.core.scratch import temporary_folder
from histoaudit.core.slide_files import find_slide
from histoaudit.core.store import Store
from histoaudit.core.upload_place import Listing
from histoaudit.core.uploads import read_upload
from histoaudit.flows.journal import Journal
from histoaudit.flows.session import Session
from histoaudit.study.confinement import CONFINEMENT
from histoaudit.v1.tiling_pb2 import FitStainReferenceRequest, TileSlideRequest
from histoaudit.worker.job import Job

PICKLE_STARTS = (b"\x80", b"\x8a")


class Workspace:
    """Slides are read where they are stored. Other files are copied to a private folder when first named."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self.out = job, folder / "in", folder / "out"
        key = job.operation.key("listings", job.started.request)
        self._uploads, self._files = UPLOAD_SCHEME + key, job.store.get_json(key, Listing).files
        self._folders = {str(parent) for name in self._files for parent in Path(name).parents}
        self._archived: dict[str, str] = {}  # each address's source

    def file(self, typed: str, named_in: Path) -> Path:
        return self.local(self._name(typed, named_in))

    def slide(self, typed: str, named_in: Path) -> str:
        name = self._name(typed, named_in)
        is_uploaded = name in self._files or name in self._folders
        return self.uploaded(name) if is_uploaded or not self._job.settings.archive else self.archived(name)

    def study_file(self, name: str) -> Path:
        return self.local(name)

    def local(self, name: str) -> Path:
        """With all that lies under it, if it is a folder; and an ONNX graph with the weights beside it."""
        self._job.call.raise_if_ended()
        has_others = name in self._folders or name.lower().endswith(".onnx")
        others = [each for each in self._files if each.startswith((f"{name}/", f"{name}."))] if has_others else []
        for each in (name, *others):
            if each in self._files and not (path := self._folder / each).exists():
                with atomic_write(path) as file:
                    file.writelines(read_upload(self._job.store, self._files[each].sha256))
                refuse_pickle(path)
        return self._folder / name

    def uploaded(self, name: str) -> str:
        return f"{self._uploads}/{name}"

    def archived(self, name: str) -> str:
        job = self._job
        address = archived_address(job.settings, job.store.tenant, name)
        if address not in self._archived:
            self._archived[address] = archived_source(job.store, name)
            job.operation.note_use(self._archived[address], job.started.request)
        return address

    def session(self, store: Store, under_audit: bool, journal: Journal | None = None) -> AbstractContextManager[None]:
        """For calling the services."""
        job = self._job
        session = Session(
            store,
            job.client,
            job,
            journal or Journal(),
            parallel_calls=job.settings.parallel_calls,
            under_audit=under_audit,
            on_output=self._note_digest,
        )
        return session.active()

    def as_named(self, text: str) -> str:
        """With files called as the request calls them, and no word of where this server keeps them."""
        job = self._job
        archives = [archive_of(job.settings, job.store.tenant)] if job.settings.archive else []
        for place in (str(self._folder), self._uploads, *archives):
            text = text.replace(f"{place}/", "")
        return text

    def _note_digest(self, request: Message, manifest: str) -> None:
        """Only tiling learns a slide's digest, which a later request to delete the slide will need."""
        if isinstance(request, TileSlideRequest | FitStainReferenceRequest):
            job, archived = self._job, self._archived.get(address := request.slide.path)
            for source in (
                [archived] if archived else [part.version for part in find_slide(address, job.settings).parts]
            ):
                note_tiled_as(job.store, source, str(job.store.slide_of(manifest)))

    def _name(self, typed: str, named_in: Path) -> str:
        """An absolute path is only a name among the request's files, without its first '/'."""
        typed = typed.replace("\\", "/")
        joined = posixpath.join(named_in.parent.relative_to(self._folder), typed)
        return require_relative(typed if "://" in typed else posixpath.normpath(joined).lstrip("/"))


@contextmanager
def workspace_of(job: Job, kind: type[Workspace]) -> Iterator[Workspace]:
    with temporary_folder() as folder:
        token = CONFINEMENT.set(workspace := kind(job, folder.resolve()))
        try:
            yield workspace
        except InputError as error:
            raise type(error)(workspace.as_named(str(error)), error.reason, error.field) from None
        finally:
            CONFINEMENT.reset(token)


def refuse_pickle(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(9)
    is_pickle = start.startswith(PICKLE_STARTS) and start[8:] != b"{"  # safetensors begin with any length
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            is_pickle = any(name.lower().endswith(".pkl") for name in archive.namelist())
    if is_pickle:
        path.unlink()
        raise InputError(f"{path}: is a pickle, which no request may load. Save it as safetensors.", "code_not_allowed")

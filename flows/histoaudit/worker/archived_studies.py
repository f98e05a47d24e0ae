"""Studies that lie in a tenant's archive, and that a person starts by name from Prefect's UI or API."""

import posixpath
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from uuid import UUID

from histoaudit.client.local_files import ENCODER_FILES
from histoaudit.core.archive import archive_of
from histoaudit.core.errors import InputError, NotFoundError
from histoaudit.core.files import atomic_write
from histoaudit.core.flow_runs import FlowRun
from histoaudit.core.operations import FlowRunLink, Started, StoredOperation, StoredRequest, now
from histoaudit.core.places import Entry, place_of
from histoaudit.core.remote_place import RemotePlace
from histoaudit.core.store import TENANT, Store
from histoaudit.core.upload_place import Listing
from histoaudit.worker.workspace import Workspace, refuse_pickle

DEPLOYMENT = "archive"
STUDY_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
STUDY_FILE = "studies/{}/study.yaml"
MAX_FILES_OF_AN_ENCODER = 1000
DESCRIPTION = (
    f"Audits the study `TENANT/{STUDY_FILE.format('STUDY')}` of the archive. The verdict is the run's artifact."
)
PARAMETERS: dict[str, Any] = {
    "title": "Parameters",
    "type": "object",
    "required": ["study", "tenant"],
    "properties": {
        name: {
            "title": name,
            "type": "string",
            "position": position,
            "pattern": f"^{rule.pattern}$",
            "description": use,
        }
        for position, (name, rule, use) in enumerate(
            [
                ("study", STUDY_NAME, "Its folder's name, in lower case. Prefect records it, so name no patient."),
                ("tenant", TENANT, "Whose archive it lies in, and who can fetch the results."),
            ]
        )
    },
}


def operation_for(store: Store, run: FlowRun) -> StoredOperation:
    """Records the run as a gateway would have, so that it is followed, fetched and deleted like any other study."""
    operation = StoredOperation(store, store.pseudonym("flow_run", run.id))
    if not operation.started():
        fields = {"study": {"study_file": STUDY_FILE.format(run.study)}}
        digest = store.pseudonym("StartStudy", fields)
        store.put_json(Listing(files={}), operation.key("listings", digest))
        store.put_json(StoredRequest(fields=fields), operation.key("requests", digest))
        store.put_json(FlowRunLink(id=run.id), operation.key("run"))
        started = Started(method="StartStudy", request=digest, created=now(), call=UUID(run.id).hex, in_archive=True)
        store.create_json(started, operation.started_key)
    return operation


class ArchiveWorkspace(Workspace):
    """The request's files are those of its tenant's archive."""

    def study_file(self, name: str) -> Path:
        """Prefect checks the name only unless it is told not to."""
        if not (re.fullmatch(STUDY_FILE.format(STUDY_NAME.pattern), name) and (path := self.local(name)).is_file()):
            raise NotFoundError(f"{name[:200]}: is not in the archive. Put the study file there.", "unknown_study")
        return path

    def local(self, name: str) -> Path:
        """Of a folder, only an encoder's files; and an ONNX graph with the weights beside it."""
        self._job.call.raise_if_ended()
        if not (path := self._folder / name).exists():
            address = self.archived(name)
            try:
                self._copy(name, place_of(address, self._job.settings).entry(address))
            except FileNotFoundError, NotADirectoryError:
                pass  # its reader says so
            except OSError as error:
                raise InputError(f"{name}: cannot be read ({error.strerror}). Check it.", "unreadable_file") from None
        return path

    def _copy(self, name: str, entry: Entry) -> None:
        place, path = place_of(entry.address, self._job.settings), self._folder / name
        if entry.is_folder:
            for each in place.listing(entry.address, MAX_FILES_OF_AN_ENCODER):
                if not each.is_folder and any(fnmatch(each.name, kind) for kind in ENCODER_FILES):
                    self.local(f"{name}/{each.name}")
            return
        with atomic_write(path) as copy:
            if isinstance(place, RemotePlace):
                copy.writelines(place.chunks(entry))
            else:
                with place.open(entry) as original:
                    shutil.copyfileobj(original, copy)
        refuse_pickle(path)
        if name.lower().endswith(".onnx"):
            self.local(f"{name}.data")

    def _name(self, typed: str, named_in: Path) -> str:
        """A full address is good too, if it lies in the tenant's archive."""
        settings, tenant = self._job.settings, self._job.store.tenant
        for archive in (archive_of(settings, tenant), posixpath.join(str(settings.archive), tenant)):
            if typed.startswith(f"{archive}/"):
                return super()._name(typed.removeprefix(archive), named_in)
        if typed.startswith("/"):
            raise InputError(f"{typed[:200]}: lies outside the archive. Put it there.", "path_not_allowed")
        return super()._name(typed, named_in)

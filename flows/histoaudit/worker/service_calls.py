"""A job's way to the services."""

from contextlib import AbstractContextManager
from typing import cast

from google.protobuf.message import Message

from histoaudit.core.client import Client
from histoaudit.core.operations import note_tiled_as
from histoaudit.core.progress import OnProgress
from histoaudit.core.store import Store
from histoaudit.flows.session import Session
from histoaudit.v1.common_pb2 import Output
from histoaudit.v1.tiling_pb2 import FitStainReferenceRequest, TileSlideRequest
from histoaudit.worker.job import Job
from histoaudit.worker.workspace import Workspace


class _NotingClient:
    """Only tiling learns a slide's digest, which a later request to delete the slide will need."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        self._job, self._workspace = job, workspace

    def call_when_free(self, request: Message, on_progress: OnProgress) -> Output:
        output, store = self._job.client.call_when_free(request, on_progress), self._job.store
        if isinstance(request, TileSlideRequest | FitStainReferenceRequest):
            for source in self._workspace.sources_of(request.slide.path):
                note_tiled_as(store, source, str(store.slide_of(output.manifest)))
        return output


def session_of(job: Job, workspace: Workspace, store: Store, under_audit: bool) -> AbstractContextManager[None]:
    return Session(store, cast(Client, _NotingClient(job, workspace)), job, under_audit=under_audit).active()

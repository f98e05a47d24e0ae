"""A Prefect flow, with a deployment, for each kind of operation. Prefect sees ids, reason codes and verdicts."""

from collections.abc import Callable
from typing import Any

import httpx
from google.longrunning.operations_pb2 import Operation
from google.protobuf import json_format
from google.protobuf.message import Message
from prefect import Flow, State, flow
from prefect.client.orchestration import get_client
from prefect.exceptions import Abort
from prefect.states import Failed

from histoaudit.core.calls import Call
from histoaudit.core.errors import HistoauditError
from histoaudit.core.flow_runs import DEPLOYMENT, FLOWS
from histoaudit.core.gateway_messages import REQUEST_TYPES
from histoaudit.core.logs import log_event, log_fault
from histoaudit.core.operations import Ending, Method, StoredRequest
from histoaudit.flows.failures import StoredFailure
from histoaudit.worker import archived_studies
from histoaudit.worker.audits import audit_table, run_study, validate_study
from histoaudit.worker.job import CURRENT_JOB, Job
from histoaudit.worker.scoring import score_slide
from histoaudit.worker.verdict_artifact import failure_message, publish_verdicts
from histoaudit.worker.workspace import Workspace, workspace_of

WORK: dict[Method, Callable[[Job, Workspace, Any], Message]] = {
    "ScoreSlide": score_slide,
    "ValidateStudy": validate_study,
    "StartStudy": run_study,
    "AuditTable": audit_table,
}


def flow_of(method: Method) -> Flow[..., Any]:
    return flow(name=FLOWS[method], persist_result=False)(operation_flow)


def register_deployments(usual_tenant: str) -> dict[str, Method]:
    """Returns their methods by their ids. They have no work pool: this worker asks for their runs itself."""
    with get_client(sync_client=True) as client:
        flows = {method: client.create_flow_from_name(name) for method, name in FLOWS.items()}
        for_people = client.create_deployment(
            flows["StartStudy"],
            archived_studies.DEPLOYMENT,
            description=archived_studies.DESCRIPTION,
            parameters={"tenant": usual_tenant},
            parameter_openapi_schema=archived_studies.PARAMETERS,
            enforce_parameter_schema=True,
        )
        for_gateways = {
            str(client.create_deployment(each, DEPLOYMENT, description="Only the gateway starts this.")): method
            for method, each in flows.items()
        }
        return {str(for_people): "StartStudy", **for_gateways}


def operation_flow(tenant: str, operation: str = "", study: str = "") -> State[Any] | None:
    job, failure = CURRENT_JOB.get(), None
    try:
        _perform(job)
    except Exception as error:
        failure = _expected(error)
    job.call.end()  # so that no more progress is written for it
    if failure and job.stopped_as:
        raise Abort  # out here, so that no message is its context; the worker sets the state
    if failure:
        log_event("operation_failed", operation=job.operation.id, reason=failure.reason)
        with Call(job.call.request_id, patience_s=job.call.patience_s).active():
            job.operation.fail(failure)
        return Failed(message=failure_message(failure, job.operation.name))
    return None


def _perform(job: Job) -> None:
    operation, method = job.operation, job.started.method
    stored = job.store.get_json(operation.key("requests", job.started.request), StoredRequest)
    with workspace_of(job, archived_studies.ArchiveWorkspace if job.started.in_archive else Workspace) as workspace:
        try:
            response = WORK[method](job, workspace, json_format.ParseDict(stored.fields, REQUEST_TYPES[method]()))
        except StoredFailure as failure:
            raise failure.original(job.store) from None
    try:
        publish_verdicts(job)
    except httpx.HTTPError as error:  # hours of work must not fail for the sake of a summary
        log_fault(error)
    done = Operation()
    done.response.Pack(response)
    operation.end(Ending(state="SUCCEEDED", result=json_format.MessageToDict(done), files=job.files))


def _expected(error: Exception) -> HistoauditError:
    if isinstance(error, HistoauditError):
        return error
    log_fault(error)
    return HistoauditError("The worker failed.", "internal")

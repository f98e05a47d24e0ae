"""Checks and runs studies, and audits tables, as the commands do."""

from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format

from histoaudit.api.checking import check_study
from histoaudit.api.registry import record_of
from histoaudit.api.scores import audit_scores
from histoaudit.api.studies import stage_study
from histoaudit.core.atlas import ATLAS_FILE, Atlas
from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.gateway_messages import audit_message
from histoaudit.core.model_card import FORMS_THAT_ARE_CODE
from histoaudit.core.operations import Candidates, now
from histoaudit.core.runs import RUNS, KeptRun
from histoaudit.flows.audit_flow import audit_plan
from histoaudit.flows.journal import Journal
from histoaudit.flows.outputs import RunRecord
from histoaudit.study.cohort import locate
from histoaudit.study.loading import load_study
from histoaudit.study.model_specs import BagSpec, GivenSpec
from histoaudit.study.spec import StudySpec
from histoaudit.study.study_file import read_study_file
from histoaudit.v1 import gateway_pb2 as pb
from histoaudit.viewer.finished_run import FinishedRun
from histoaudit.worker.job import Job
from histoaudit.worker.workspace import Workspace


def validate_study(job: Job, workspace: Workspace, request: pb.ValidateStudyRequest) -> pb.ValidateStudyResponse:
    path, spec = workspace.study_file(request.study.study_file), None
    with suppress(InputError):  # the check lists it
        spec = read_study_file(path)
    if spec:
        _require_only_data(spec, path)
    found = check_study(path, workspace.out, monitor=job)
    for file in workspace.out.iterdir():
        job.keep(file.name, workspace.as_named(file.read_text("utf-8")).encode())
    problems = [pb.Problem(message=workspace.as_named(p.message), reason_code=p.reason_code) for p in found.problems]
    return pb.ValidateStudyResponse(
        problems=problems, slides=found.slides, patients=found.patients, files=job.result_files()
    )


def run_study(job: Job, workspace: Workspace, request: pb.StartStudyRequest) -> pb.AuditResponse:
    store, path = job.store, workspace.study_file(request.study.study_file)
    job.begin("Reading the study", 1)
    _require_only_data(read_study_file(path), path)
    study, journal = load_study(path), Journal()

    def kept(result: str) -> KeptRun:
        return KeptRun(study="", folder="", at=now(), result=result, steps=store.put_json(journal.last_attempt()))

    def attempt() -> FinishedRun:
        plan_key, _ = stage_study(store, study, job.settings, share=True)
        try:
            with workspace.session(store, under_audit=True, journal=journal):
                files = store.get_json(result := audit_plan(plan_key), RunRecord).files
        except BaseException:
            with suppress(HistoauditError):  # so that gc spares what it finished; never over a success's record
                store.create_json(kept(plan_key), job.operation.key(RUNS))
            raise
        for name, key in files.items():
            if name != ATLAS_FILE:
                job.keep(name, store.get(key))
        store.put_json(kept(result), job.operation.key(RUNS))
        return FinishedRun(store, store.get_json(files[ATLAS_FILE], Atlas))

    run = journal.run(store, attempt)
    models = [record_of(run, number, audit.model) for number, audit in enumerate(run.result.audits)]
    job.operation.store.put_json(Candidates(models=models), job.operation.key("candidates"))
    return pb.AuditResponse(audits=map(audit_message, run.result.audits), files=job.result_files())


def audit_table(job: Job, workspace: Workspace, request: pb.AuditTableRequest) -> pb.AuditResponse:
    job.begin("Auditing the table", 1)
    options = json_format.MessageToDict(request, preserving_proto_field_name=True)
    for field in options.keys() & {"table", "join", "trained_on"}:
        options[field] = workspace.local(getattr(request, field).name)
    options["external"] = [workspace.local(each.name) for each in request.external]
    found = audit_scores(**options, out=workspace.out, share=job.store.pseudonym)
    for file in workspace.out.rglob("*.*"):
        job.keep(file.relative_to(workspace.out).as_posix(), file.read_bytes())
    return pb.AuditResponse(audits=[audit_message(found)], files=job.result_files())


def _require_only_data(spec: StudySpec, path: Path) -> None:
    for model in spec.models:
        given, remedy = model.head if isinstance(model, BagSpec) else model, ""
        if isinstance(given, GivenSpec) and given.form in FORMS_THAT_ARE_CODE:
            remedy = "is code, which no request may run. Export it as ONNX"
        elif isinstance(given, GivenSpec) and given.closed:
            remedy = "is a closed product, whose images must be handed over. Audit a table of its scores"
        elif isinstance(model, BagSpec) and (encoder := model.encoder):
            is_architecture = model.weights and "/" not in encoder
            if not (is_architecture or locate(encoder, path).is_dir()):
                remedy = "would be downloaded, which no request may ask. Upload the encoder's folder or its weights"
        if remedy:
            raise InputError(
                f"{path}: the model '{model.name}' {remedy}, or use 'histoaudit run'.", "code_not_allowed", "study"
            )

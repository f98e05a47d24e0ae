"""The local commands' work, done by a gateway. Each writes the files, and returns the record, that they do."""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from histoaudit.api.batches import each_file, require_distinct_stems
from histoaudit.api.leftovers import OPERATION_FILE, remove_leftovers
from histoaudit.api.predicting import PredictedFile, write_predictions
from histoaudit.api.scores import protect_inputs
from histoaudit.cli.server_option import open_gateway
from histoaudit.client import Gateway, Operation
from histoaudit.client.operations import AnyResponse
from histoaudit.core.errors import InputError
from histoaudit.core.files import file_sha256, make_output_folder, write_atomically
from histoaudit.core.permits import FILE_ENDINGS
from histoaudit.core.places import Address, stem_of
from histoaudit.core.predictions import Prediction
from histoaudit.core.preflight import Preflight
from histoaudit.core.progress import Monitor, OnProgress
from histoaudit.core.results import Audit, Result
from histoaudit.core.schema import suggest, validate
from histoaudit.core.store import check_format
from histoaudit.core.study_result import StudyResult
from histoaudit.v1 import gateway_pb2 as pb


def check_study(study: Path, out: Path | None, monitor: Monitor) -> Preflight:
    with open_gateway() as gateway, tempfile.TemporaryDirectory(prefix="histoaudit-") as scratch:
        make_output_folder(folder := out or Path(scratch))
        operation = gateway.validate_study(pb.ValidateStudyRequest(study=gateway.upload_study(study, monitor)))
        finished(operation, monitor)
        operation.fetch_all(folder)
        return _read(folder / "check.json", Preflight)


def run_study(study: Path, out: Path, monitor: Monitor) -> StudyResult:
    with open_gateway() as gateway:
        make_output_folder(out)
        operation = gateway.start_study(pb.StartStudyRequest(study=gateway.upload_study(study, monitor)))
        print(f"Started {operation.name}. It goes on if the connection is lost.", file=sys.stderr)
        finished(operation, monitor)
        fetch_results(gateway, operation, out)
    return _read(out / "audit.json", StudyResult)


def audit_scores(
    table: Path, *, out: Path, join: Path | None, external: Sequence[Path], trained_on: Path | None, **options: Any
) -> Audit:
    del options["share"]  # a gateway always writes the copy for sharing
    protect_inputs(out, [table, *external, *filter(None, (join, trained_on))])
    with open_gateway() as gateway:
        request = pb.AuditTableRequest(
            table=gateway.upload(table),
            join=gateway.upload(join) if join else None,
            external=map(gateway.upload, external),
            trained_on=gateway.upload(trained_on) if trained_on else None,
            **options,
        )
        finished(operation := gateway.audit_table(request))
        fetch_results(gateway, operation, out)
    return _read(out / "audit.json", Result).audits[0]


def predict(
    slides: Sequence[str],
    out: Path,
    *,
    model: str,
    slide_mpp: float | None,
    annotations: Sequence[Path],
    all_tissue: bool,
    archived: bool,
    monitor: Monitor,
) -> list[PredictedFile]:
    require_distinct_stems(slides, ".parquet", must_exist=not archived)
    if len(annotations) not in (0, len(slides)):
        raise InputError("Give one --annotation for each slide, in the same order.", "needs_outlines")
    outlines: dict[Address, Path] = dict(zip(slides, annotations, strict=False))
    done: list[PredictedFile] = []

    def score(path: Address, on_progress: OnProgress) -> None:
        request = pb.ScoreSlideRequest(
            model=model,
            slide=pb.Slide(archived=str(path)) if archived else gateway.upload_slide(path),
            slide_mpp=slide_mpp,
            annotation=gateway.upload(outlines[path]) if outlines else None,
            all_tissue=all_tissue,
        )
        operation = gateway.score_slide(request)
        given = {file.name for file in finished(operation).files}
        for name, ending in FILE_ENDINGS.items():
            file = out / f"{stem_of(path)}.{ending}"
            if name in given:
                operation.fetch(name, file)
            else:
                file.unlink(missing_ok=True)  # an earlier heatmap must not pass for this prediction's
        done.append(PredictedFile(path, _read(out / f"{stem_of(path)}.json", Prediction)))

    with open_gateway() as gateway:
        _require_scoring(gateway.list_models(), model)
        make_output_folder(out)
        try:
            each_file(slides, score, out, "Scoring slides", monitor)
        finally:
            write_predictions(done, out)
    return done


def _require_scoring(models: Sequence[pb.Model], name: str) -> None:
    """Before any slide is sent."""
    model = next((each for each in models if each.name.lower() == name.lower()), None)
    if model is None:
        remedy = suggest(name, [each.name for each in models], "'models list' shows those that it has.")
        raise InputError(f"The gateway has no model '{name}'; {remedy}", "unknown_model")
    if not model.scores:
        raise InputError(
            f"{described(model)} {model.audit.reason} Use another model, or ask an administrator to allow this one.",
            "model_not_allowed",
        )


def register_model(folder: Path, name: str, task: str | None, model: str | None, replace: bool) -> pb.Model:
    file = folder / OPERATION_FILE
    if folder.is_dir() and not file.is_file():
        raise InputError(f"{folder}: was not written by a gateway. Run the study with --server.", "not_a_run")
    operation = file.read_text().strip() if file.is_file() else folder.as_posix()
    with open_gateway() as gateway:
        return gateway.register_model(
            pb.RegisterModelRequest(operation=operation, name=name, task=task or "", model=model or "", replace=replace)
        )


def finished[Response: AnyResponse](operation: Operation[Response], monitor: Monitor | None = None) -> Response:
    """Stopping the command stops the work, as it does without a gateway."""
    try:
        return operation.result(monitor)
    except KeyboardInterrupt, SystemExit:
        operation.cancel()
        raise


def fetch_results(gateway: Gateway, operation: Operation[Any], out: Path) -> list[Path]:
    """With the operation's name, by which `models register DIR` finds the study."""
    make_output_folder(out)
    written, names = operation.fetch_all(out), {file.name for file in operation.result().files}
    if "audit.json" in names:
        earlier = _earlier_checksums(gateway, out)
        remove_leftovers(out, names, lambda path: file_sha256(path) in earlier)
    write_atomically(out / OPERATION_FILE, f"{operation.name}\n".encode())
    return written


def _earlier_checksums(gateway: Gateway, out: Path) -> set[str]:
    """Of the results that were last fetched to this folder. Empty unless the gateway still has them."""
    try:
        earlier = gateway.operation((out / OPERATION_FILE).read_text(errors="replace").strip())
        return {file.sha256 for file in earlier.result().files}
    except FileNotFoundError, InputError:
        return set()


def described(model: pb.Model) -> str:
    line = f"{model.name}: {words_of(pb.Verdict.Name(model.audit.verdict), 'VERDICT_')}. {model.scope}"
    if withheld := "scores" if not model.scores else "heatmaps" if not model.gives_heatmaps else "":
        line += f" The gateway withholds its {withheld}."
    if model.HasField("allowance"):
        line += f" An administrator's allowance: {model.allowance.reason}"
    return line


def words_of(enum_name: str, prefix: str) -> str:
    return enum_name.removeprefix(prefix).lower().replace("_", " ")


def _read[SchemaT: BaseModel](path: Path, schema: type[SchemaT]) -> SchemaT:
    fields = json.loads(path.read_bytes())
    check_format(fields.pop("format", None), str(path))
    return validate(schema, fields, str(path))

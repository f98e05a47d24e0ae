"""Runs a study from its file to its report."""

import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from histoaudit.api.batches import require_slide
from histoaudit.api.leftovers import remove_leftovers
from histoaudit.api.run_keeping import OWN_STORE, RunKeeper
from histoaudit.core.calls import Call
from histoaudit.core.errors import InputError, SlideError
from histoaudit.core.files import file_sha256, make_output_folder, write_together
from histoaudit.core.nuclei import Expectation
from histoaudit.core.places import is_remote
from histoaudit.core.progress import Monitor
from histoaudit.core.provenance import InputDigest
from histoaudit.core.recipes import Mark
from histoaudit.core.results import Audit
from histoaudit.core.settings import Settings, load_settings
from histoaudit.core.slide_files import find_slide
from histoaudit.core.store import Store
from histoaudit.core.study_result import StudyResult
from histoaudit.flows.changes import Change, changes_since
from histoaudit.flows.journal import Journal
from histoaudit.flows.prefect_server import PrivateServer, temporary_server
from histoaudit.report.sharing import was_shared

if TYPE_CHECKING:
    from histoaudit.flows.outputs import RunRecord
    from histoaudit.study.loading import Study


@dataclass(frozen=True)
class Run:
    result: StudyResult  # what audit.json holds
    report: Path
    computed_calls: int
    reused_calls: int
    changes: list[Change]  # what was computed though the run had been made before, and why

    @property
    def audits(self) -> list[Audit]:
        return self.result.audits


def run_study(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    plant: Mark | None = None,
    share: bool = False,
    monitor: Monitor | None = None,
) -> Run:
    """Audit every task and model of a study, and write the results to the folder `out`.

    With `plant`, audit a positive control instead: the same slides, with shuffled labels and that shortcut.
    With `share`, also write them to `out`/shared, with pseudonyms for patients, slides and files.
    Raises InputError for bad input. Work that is already in the store is not done again.
    """
    from histoaudit.study import planting
    from histoaudit.study.loading import load_study

    if plant is not None and plant not in get_args(Mark):
        raise InputError(f"plant must be one of {', '.join(get_args(Mark))}.", "invalid_value")
    study = load_study(Path(path).absolute())
    if plant:
        study = planting.plant(study, plant)
    folder = Path(out)
    settings = _settings_for(study, folder)
    store = Store.open(settings)
    make_output_folder(folder)
    keeper, journal = RunKeeper(store, str(settings.store), study.path, folder), Journal()
    earlier = keeper.earlier_steps()
    with nullcontext() if os.environ.get("PREFECT_API_URL") else temporary_server() as server:
        from histoaudit.api.services import require_remote_services

        require_remote_services(settings)
        with Call(patience_s=settings.patience_s).active():  # not before: what never answered is a wrong setting
            attempt = partial(_attempt, store, study, settings, folder, share, monitor or Monitor(), journal, server)
            record, result = journal.run(store, attempt)
            changes = changes_since(store, earlier, journal)
            keeper.finish(record, journal.last_attempt())
    return Run(result, folder / "report.html", journal.calls["computed"], journal.calls["reused"], changes)


def _attempt(
    store: Store,
    study: Study,
    settings: Settings,
    folder: Path,
    share: bool,
    monitor: Monitor,
    journal: Journal,
    prefect_server: PrivateServer | None,
) -> tuple[RunRecord, StudyResult]:
    from histoaudit.api.closed_products import hand_over
    from histoaudit.api.services import connect
    from histoaudit.flows.launch import launch
    from histoaudit.flows.outputs import AUDIT_FILE
    from histoaudit.flows.session import Session

    plan_key, own_code = stage_study(store, study, settings, share or was_shared(folder))
    trusted = (*settings.trusted_code, *own_code)
    with connect(settings.model_copy(update={"trusted_code": trusted})) as client:
        session = Session(store, client, monitor, journal, settings.parallel_calls, under_audit=True)
        record = launch(session, plan_key, prefect_server)
    if record.unscored:
        raise hand_over(store, study, record.unscored, folder)
    _write_results(store, folder, record.files)
    return record, store.get_json(record.files[AUDIT_FILE], StudyResult)


def stage_study(store: Store, study: Study, settings: Settings, share: bool) -> tuple[str, list[str]]:
    """Puts all that the flow needs in the store. Returns the plan's key, and the digests of models that are code."""
    from histoaudit.api.expectations import stage_expectations
    from histoaudit.api.weights import stage_model
    from histoaudit.flows.plan import put_plan

    expectations = stage_expectations(store, study)
    models = {model.name: stage_model(store, study, model, settings) for model in study.spec.models}
    of_models = dict.fromkeys(digest for model in models.values() for digest in model.inputs)
    study = replace(study, inputs=(*study.inputs, *_feature_digests(store, study, expectations), *of_models))
    own_code = [model.code_sha256 for model in models.values() if model.code_sha256]
    return put_plan(store, study, models, expectations, share), own_code


def _feature_digests(store: Store, study: Study, expectations: Mapping[str, Expectation]) -> Iterator[InputDigest]:
    from histoaudit.study.cohort import FILE_COLUMN, users_column

    for key in sorted({each.source.segmenter for each in expectations.values()} - {""}):
        yield InputDigest(kind="segmenter", name="The segmenter's weights", sha256=store.digest_in(key))
    for column in study.slides.columns[study.slides.columns.str.startswith(FILE_COLUMN)]:
        typed = study.slides[users_column(column.removeprefix(FILE_COLUMN))]
        for path, name in dict(zip(study.slides[column], typed, strict=True)).items():
            if path:
                yield InputDigest(kind="mask", name=name, sha256=file_sha256(Path(path)))


def _write_results(store: Store, folder: Path, files: Mapping[str, str]) -> None:
    write_together({folder / name: partial(store.get, key) for name, key in files.items()})
    remove_leftovers(folder, files, lambda path: store.exists(store.key("objects", file_sha256(path), path.suffix[1:])))


def _settings_for(study: Study, out: Path) -> Settings:
    """Services that run in this process may read the files that the study names, and no others."""
    from histoaudit.study.cohort import locate_slide

    settings = load_settings()
    if settings.addresses() and settings.store is None:
        raise InputError(
            "Services that run elsewhere need a shared store. Set HISTOAUDIT_STORE here as it is set there.",
            "no_store",
        )
    files = list(study.slides["path"])
    for typed in study.spec.stain_references:
        require_slide(reference := locate_slide(typed, study.path))
        files.append(reference)
    for address in [each for each in files if not is_remote(each)]:
        with suppress(SlideError):  # tiling excludes the slide, and says why
            files += find_slide(address).link_targets()
    return settings.model_copy(update={"store": settings.store or str(out / OWN_STORE), "slide_roots": tuple(files)})

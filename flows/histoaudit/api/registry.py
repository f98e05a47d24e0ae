"""Keeps an audited model under a name, with its audit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from histoaudit.api.batches import PathLike
from histoaudit.api.viewing import audits_named, open_run
from histoaudit.core.errors import InputError
from histoaudit.core.operations import now
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.registry import Registry
from histoaudit.core.repair import keys_of_model
from histoaudit.core.runs import KeptRun, unfinished_key
from histoaudit.core.settings import load_settings
from histoaudit.core.store import Store
from histoaudit.study.text import listed

if TYPE_CHECKING:
    from histoaudit.viewer.finished_run import FinishedRun


def open_registry() -> Registry:
    return Registry(Store.open(load_settings().with_lasting_store()))


def list_models() -> list[RegisteredModel]:
    return open_registry().all()


def remove_model(name: str) -> None:
    """Lets gc remove its weights, unless a run needs them."""
    open_registry().remove(name)


def register_model(
    folder: PathLike, *, name: str, task: str | None = None, model: str | None = None, replace: bool = False
) -> RegisteredModel:
    """Copy one model of a finished run, and its audit, to the registry. The run's folder may then go."""
    from histoaudit.study.model_specs import GivenSpec

    (run, _), registry = open_run(Path(folder)), open_registry()
    number, *others = audits_named(run, task, model)
    if others:
        audits = listed(
            f"{run.result.audits[each].task}: {run.result.audits[each].model}" for each in (number, *others)
        )
        raise InputError(f"{folder}: has the audits {audits}. Choose one by its task and model.", "unknown_audit")
    audit = run.result.audits[number]
    is_closed = any(
        isinstance(each, GivenSpec) and each.closed and each.name == audit.model for each in run.plan.spec.models
    )
    if is_closed or run.result.planted:
        what = "is a closed product, which cannot be run here" if is_closed else "was trained on a planted shortcut"
        raise InputError(f"{folder}: '{audit.model}' {what}. Register another model.", "not_registrable")
    record = record_of(run, number, name)
    with _spared(registry.store, Path(folder), name):
        for key in keys_of_model(run.store, record):
            run.store.copy_to(registry.store, key)
        registry.put(record, replace)
    return record


@contextmanager
def _spared(store: Store, folder: Path, name: str) -> Iterator[None]:
    """Nothing refers to the copies until the record is there, so gc or a study's deletion would take them."""
    work = KeptRun(study=f"models register {name}", folder=str(folder.resolve()), at=now())
    key = store.put_json(work, unfinished_key(store, work.folder, work.study))
    try:
        yield
    finally:
        store.delete(key)


def record_of(run: FinishedRun, number: int, name: str) -> RegisteredModel:
    from histoaudit.study.scope import with_annotations

    audit = run.result.audits[number]
    return RegisteredModel(
        name=name,
        audit=audit,
        predictor=with_annotations(run.result.predictors[number], run.plan.spec),
        models=run.atlas.audits[number].models,
        code_sha256=run.plan.models[audit.model].code_sha256,
        plan_sha256=run.result.plan_sha256,
        synthetic=run.result.synthetic,
    )

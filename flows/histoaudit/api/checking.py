"""Checks a study before it runs, with no server."""

from pathlib import Path
from typing import TYPE_CHECKING

from histoaudit.api.batches import PathLike
from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.files import make_output_folder, write_atomically
from histoaudit.core.preflight import Preflight
from histoaudit.core.progress import Monitor
from histoaudit.core.provenance import FilterStep
from histoaudit.core.scratch import temporary_folder
from histoaudit.core.settings import load_settings
from histoaudit.core.stages import Manifest
from histoaudit.core.store import Store, encode_json
from histoaudit.study.problems import Problems

if TYPE_CHECKING:
    import pandas as pd

    from histoaudit.flows.plan import StagedModel
    from histoaudit.preflight.timing import Speed
    from histoaudit.report.check_page import OutlinedSlide
    from histoaudit.study.loading import Study

PAGE_FILE = "check.html"
STEP = "Simulating audits"


def check_study(path: PathLike, out: PathLike | None = None, *, monitor: Monitor | None = None) -> Preflight:
    """Every problem of a study, its counts, its cost, and the power of its checks. Bad input raises nothing.

    With `out`, also write check.json, and check.html with outlines drawn over thumbnails.
    """
    from histoaudit.report.check_page import render_check
    from histoaudit.study.loading import inspect_study

    if out is not None:
        make_output_folder(Path(out))
    problems = Problems()
    if study := inspect_study(Path(path).absolute(), problems):
        result, pictures = _look_ahead(study, problems, out is not None, monitor or Monitor())
    else:
        result, pictures = Preflight(study=Path(path).name, problems=problems.found), []
    if out is not None:
        write_atomically(Path(out, "check.json"), encode_json(result, indent=2))
        write_atomically(Path(out, PAGE_FILE), render_check(result, pictures).encode())
    return result


def _look_ahead(
    study: Study, problems: Problems, with_pictures: bool, monitor: Monitor
) -> tuple[Preflight, list[OutlinedSlide]]:
    from histoaudit.preflight.cost import cost_of
    from histoaudit.preflight.outlook import alike_models, cut_of, glimpse_all, outlook_of, with_usable_slides
    from histoaudit.preflight.pictures import outlined_slides

    settings = load_settings()
    speed, staged, of_files = _check_other_files(study, problems)
    cuts = {model.name: cut_of(study.spec, model) for model in study.spec.models}
    a_model_of = {cut: name for name, cut in cuts.items()}
    glimpses = {
        cut: glimpse_all(study, cut, of_files.get(name, {}), problems, settings.threads, monitor)
        for cut, name in a_model_of.items()
    }
    usable = {cut: with_usable_slides(study, each) for cut, each in glimpses.items()}
    jobs = [(task, models) for task in study.spec.tasks for models in alike_models(study.spec, task, staged)]
    later = Problems() if problems.found else problems  # a task may fail only because rows were set aside
    tasks = []
    units: dict[tuple[str, str], pd.DataFrame] = {}
    monitor.begin(STEP, len(jobs))
    for task, models in jobs:
        with later.noted():
            outlook, labelled = outlook_of(usable[models.cut], task, models)
            tasks.append(outlook)
            units |= {(task, name): labelled for name in models.names}
        monitor.advance(STEP, 1)
    tiles = {name: usable[cut].slides["tissue_tiles"].sum() for name, cut in cuts.items()}
    result = Preflight(
        study=study.path.name,
        problems=list(dict.fromkeys(problems.found)),
        slides=len(study.slides),
        patients=study.slides["patient"].nunique(),
        notes=(*study.notes, *map(_lost_to, study.filtered)),
        tasks=tuple(tasks),
        cost=cost_of(study.spec, tiles, len(study.slides), units, speed, settings.threads, staged) if tasks else None,
    )
    return result, list(outlined_slides(study, glimpses.values())) if with_pictures else []


def _lost_to(step: FilterStep) -> str:
    lost = f"{step.slides_lost} slides and {step.patients_lost} patients of cohort '{step.cohort}'"
    return f"The filter '{step.rule}' leaves out {lost}."


def _check_other_files(
    study: Study, problems: Problems
) -> tuple[Speed | None, dict[str, StagedModel], dict[str, dict[str, Manifest]]]:
    """They are read as a run would read them, into a store that is thrown away.

    Returns the models' speed, the models, and each one's feature file of each slide.
    """
    from histoaudit.api.expectations import stage_expectations
    from histoaudit.api.weights import stage_model
    from histoaudit.preflight.timing import time_networks
    from histoaudit.study.cohort import locate_slide
    from histoaudit.study.model_specs import IMAGENET, NetworkSpec
    from histoaudit.study.text import listed
    from histoaudit.tiling.export import reference_from

    with temporary_folder() as folder:
        store, settings, staged = Store(FolderBlobs(folder), "local"), load_settings(), {}
        with problems.noted():
            stage_expectations(store, study)
        for model in study.spec.models:
            with problems.noted():
                is_downloaded = isinstance(model, NetworkSpec) and model.weights == IMAGENET
                if not is_downloaded and any(map(model.is_for, study.spec.tasks)):
                    staged[model.name] = stage_model(store, study, model, settings, keep_files=False)
                    if seen := staged[model.name].past.patients:
                        message = f"the model '{model.name}' was trained on patients {listed(seen)}. Leave them out."
                        problems.add(f"{study.path}: {message}", "leakage")
        of_files = {
            name: {slide: store.get_json(key, Manifest) for slide, key in each.features.files.items()}
            for name, each in staged.items()
            if each.features
        }
        speed = time_networks(study.spec, store, staged, settings)
    for typed in study.spec.stain_references:
        with problems.noted():
            reference_from(locate_slide(typed, study.path))
    return speed, staged, of_files

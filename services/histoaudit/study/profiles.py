"""Settles what each task leaves to its study, and what a study leaves to its profile."""

from importlib.resources import files
from typing import Any, get_args

from histoaudit.core.errors import InputError
from histoaudit.core.recipes import Architecture
from histoaudit.study.fold_designs import FoldSpec
from histoaudit.study.model_specs import ModelSpec, NetworkSpec
from histoaudit.study.spec import StudySpec, TaskSpec, TrainingSpec


def paper_template() -> str:
    return files("histoaudit.study").joinpath("paper.yaml").read_text(encoding="utf-8")


def settled_models(spec: StudySpec) -> tuple[ModelSpec, ...]:
    if spec.profile == "paper" and "models" not in spec.model_fields_set:
        return tuple(NetworkSpec(name=name) for name in get_args(Architecture))
    return spec.models


def settled(task: TaskSpec, spec: StudySpec) -> TaskSpec:
    """The task with its own folds and training. The paper treats a task with sequenced regions as it does KRAS."""
    folds, training = FoldSpec(), dict[str, Any]()
    if spec.profile == "paper":
        folds = FoldSpec(design="paper")
        if task.role == "molecular":
            folds, training = FoldSpec(design="paper", count=6, repeats=2), {"epochs": 5, "select": "slide_auroc"}
    elif task.subtypes or task.test_sets or task.region_score != "median":
        raise InputError(
            "'subtypes', 'test_sets' and 'region_score' need 'profile: paper'. Add it, or remove them.", "invalid_value"
        )
    if task.region_score != "median" and task.role != "molecular":
        raise InputError("'region_score' needs a label from slides and 'region_truth'. Remove it.", "invalid_value")
    training |= spec.training.model_dump(exclude_none=True) | task.training.model_dump(exclude_none=True)
    task = task.model_copy(update={"folds": task.folds or spec.folds or folds, "training": TrainingSpec(**training)})
    if task.training.select == "slide_auroc" and task.label.source != "slides":
        raise InputError("'select: slide_auroc' needs a label from slides. Select by 'loss'.", "invalid_value")
    for model in settled_models(spec):
        if isinstance(model, NetworkSpec):
            task.training.recipe(model.name)
    return task

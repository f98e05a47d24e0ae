"""A positive control: the user's own slides, with labels that only a planted mark can predict."""

from dataclasses import replace

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.recipes import Mark
from histoaudit.core.results import INTERNAL
from histoaudit.study.classes import POSITIVE, UNLABELLED
from histoaudit.study.cohort import users_column
from histoaudit.study.loading import Study
from histoaudit.study.spec import LabelSpec, TaskSpec

AGREEMENT = 0.825  # the share of patients in whom the mark goes with the label
HELD_OUT_SHARE = 0.25
RANDOM_STREAM = 1  # keeps these draws apart from the others that the study's seed makes
HELD_OUT = "held out"
LABEL_COLUMN, MARK_COLUMN = "shuffled_label", "planted_mark"


def plant(study: Study, mark: Mark) -> Study:
    """Replaces the tasks by two made from the first: one declares the mark as an attribute, and one does not.

    The mark agrees with the label in external cohorts too, so the transfer check cannot give it away.
    """
    first, task = next(iter(study.spec.tasks.items()))
    models = [
        each.model_copy(update={"tasks": ()})
        for each in study.spec.models_for(first)
        if each.is_trained_here and each.has_pixels
    ]
    if not models:
        raise InputError(
            f"{study.path}: a positive control trains a model on the planted mark, and no model of the first task "
            "is trained here on pixels. Add one, such as resnet18.",
            "invalid_value",
        )
    study = study.for_task(task)
    rng = np.random.default_rng([study.spec.seed, RANDOM_STREAM])
    patients = _patients(study, task, rng)
    patients["label"] = patients.groupby("cohort")["label"].transform(rng.permutation)
    if (patients["cohort"] == INTERNAL).all():
        patients.loc[_some_of_each(patients, ["label"], HELD_OUT_SHARE, rng), "cohort"] = HELD_OUT
    patients["marked"] = patients["label"] == _some_of_each(patients, ["cohort", "label"], AGREEMENT, rng)
    slides = study.slides[study.slides["patient"].isin(patients.index)].reset_index(drop=True)
    of_slide = patients.loc[slides["patient"]].reset_index(drop=True)
    slides["cohort"] = of_slide["cohort"]
    slides["mark"] = np.where(of_slide["marked"], mark, "")
    slides[users_column(MARK_COLUMN)] = np.where(of_slide["marked"], mark, "unmarked")
    slides[users_column(LABEL_COLUMN)] = np.where(of_slide["label"], "shuffled positive", "shuffled negative")
    label = LabelSpec.model_validate({"from": "slides", "column": LABEL_COLUMN, "positive": "shuffled positive"})
    undeclared = task.model_copy(
        update={
            "label": label,
            "region_truth": None,
            "label_error": 0.0,
            "nuisances": (),
            "subtypes": None,
            "test_sets": {},
            "filters": (),
        }
    )
    declared = undeclared.model_copy(update={"attributes": (MARK_COLUMN, *task.attributes)})
    tasks = {f"planted {mark}, declared": declared, f"planted {mark}, undeclared": undeclared}
    return replace(
        study,
        spec=study.spec.model_copy(update={"tasks": tasks, "profile": "audit", "models": tuple(models)}),
        slides=slides,
        planted=mark,
    )


def _patients(study: Study, task: TaskSpec, rng: np.random.Generator) -> pd.DataFrame:
    """Each patient's cohort and label. The class sizes are the task's own if it labels patients, or else equal."""
    slides = study.slides[study.slides["annotation"] != ""] if task.within else study.slides
    if task.label.source == "slides":
        codes = slides[users_column(str(task.label.column))].map(task.classes.of)
        slides = slides.assign(label=codes == POSITIVE)[codes != UNLABELLED]
        patients = slides.groupby("patient").agg(cohort=("cohort", "first"), label=("label", "mean"))
        if patients["label"].isin([0, 1]).all():
            return patients.astype({"label": bool})
    patients = slides.groupby("patient")[["cohort"]].first()
    return patients.assign(label=_some_of_each(patients, ["cohort"], 0.5, rng))


def _some_of_each(patients: pd.DataFrame, by: list[str], share: float, rng: np.random.Generator) -> pd.Series[bool]:
    draws = pd.Series(rng.random(len(patients)), patients.index).groupby([patients[name] for name in by])
    return draws.rank() <= (share * draws.transform("size")).round()

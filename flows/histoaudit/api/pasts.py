"""Whom a model learned from before the study."""

from histoaudit.study.cohort import locate
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import NOBODY
from histoaudit.study.tables import read_table
from histoaudit.study.text import folded, is_unknown
from histoaudit.study.training_patients import TrainingPast, seen_in_training


def training_past(trained_on: str | None, study: Study) -> TrainingPast:
    if trained_on is None or is_unknown(trained_on):
        return TrainingPast(is_known=False)
    if folded(trained_on) == NOBODY:
        return TrainingPast()
    table = read_table(locate(trained_on, study.path), ["patient"], [])
    seen = seen_in_training(table, "patient", study.slides["patient"].unique(), study.slides["path"])
    return TrainingPast(patients=tuple(seen))


def starting_past(trained_on: str | None, is_from_file: bool, study: Study) -> TrainingPast:
    """Weights from a file may have been fine-tuned on these very patients, whom no fold then holds out."""
    return training_past(trained_on, study) if trained_on or is_from_file else TrainingPast()

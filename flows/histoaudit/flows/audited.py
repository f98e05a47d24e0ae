"""What every kind of model leaves behind for the report, and the call that reaches its verdict."""

from dataclasses import dataclass, field

import pandas as pd

from histoaudit.core.messages import to_message
from histoaudit.core.results import ATTRIBUTE_COLUMN, MEASURED_COLUMN, REGION_SCORE_COLUMN, Audit, Claim, TrainedFold
from histoaudit.core.study_result import Predictor
from histoaudit.core.tables import put_table
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.session import current_session
from histoaudit.report.figures import Exhibits
from histoaudit.study.text import column_key
from histoaudit.study.training_patients import TrainingPast
from histoaudit.v1 import statistics_pb2

ROW_COLUMNS = ["patient", "slide", "fold", "label", "score"]
UNKNOWN_START = (
    "Training started from weights in a file, which may have been fine-tuned on these patients. If they were not, "
    "add 'trained_on: none' to the model."
)


@dataclass(frozen=True, kw_only=True)
class Audited:
    dataset: Dataset
    audit: Audit
    predictor: Predictor
    model_keys: list[str]  # each fold's manifest
    scored: pd.DataFrame  # ROW_COLUMNS, cohort, x and y
    scores_key: str  # the table that the verdict rests on
    exhibits: Exhibits
    trained_folds: list[TrainedFold] = field(default_factory=list)
    seen_patients: list[str] = field(default_factory=list)  # in training elsewhere


def audit_request(
    claim: Claim, dataset: Dataset, scored: pd.DataFrame, trained_on_patients: int | None
) -> statistics_pb2.AuditModelRequest:
    extra = [
        name
        for name in scored.columns
        if name.startswith(ATTRIBUTE_COLUMN) or name in ("region", "truth", REGION_SCORE_COLUMN)
    ]
    return statistics_pb2.AuditModelRequest(
        claim=to_message(claim, statistics_pb2.Claim),
        scores=put_table(current_session().store, scored[[*ROW_COLUMNS, "cohort", *extra]], "scores"),
        slides=_put_survey(dataset),
        missing=[
            statistics_pb2.MissingPatients(cohort=name, patients=n) for name, n in dataset.missing_patients.items()
        ],
        trained_on_patients=trained_on_patients,
    )


def reach_verdict(request: statistics_pb2.AuditModelRequest) -> Audit:
    (outcome,) = fan_out("Reaching verdicts", [request])
    return current_session().store.get_json(outcome.manifest.objects["audit"], Audit)


def _put_survey(dataset: Dataset) -> str:
    """The task's own slides. A declared site, and what the task excuses, are not judged a second time."""
    names = [*dataset.task.explains, *(name for name in dataset.task.attributes if column_key(name) == "site")]
    declared = [MEASURED_COLUMN + column_key(name).replace("_", " ") for name in names]
    survey = dataset.cohort.survey
    slides = survey[survey["slide"].isin(dataset.all_labelled["slide"].unique())]
    return put_table(current_session().store, slides.drop(columns=declared, errors="ignore"), "slide_survey")


def noting_unknown_start(audit: Audit, past: TrainingPast) -> Audit:
    return audit if past.is_known else audit.model_copy(update={"notes": [*audit.notes, UNKNOWN_START]})

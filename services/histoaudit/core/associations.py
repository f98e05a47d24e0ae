"""The paper's regressions on subtypes, and the agreement between networks. They describe, and decide no verdict."""

from typing import Literal

from histoaudit.core.results import Interval
from histoaudit.core.schema import Schema

RowLevel = Literal["slide", "region"]


class Term(Schema):
    """One subtype's effect: a log odds ratio, or a difference in logits."""

    subtype: str
    rows_with: int
    coefficient: float
    # As in the paper: every row is independent, and the side is that of the estimate.
    standard_error: float
    z: float
    p_one_sided: float
    p_two_sided: float
    # With the patient as the unit. Null where too few patients bear on the subtype.
    by_patient: Interval | None
    p_corrected: float | None  # two-sided, times the number of terms


class Regression(Schema):
    """Without terms, `method` is null and `notes` says why."""

    outcome: Literal["mutation", "score", "score_given_label"]
    level: RowLevel
    method: Literal["maximum_likelihood", "firth", "least_squares"] | None
    rows: int
    patients: int
    terms: list[Term]
    notes: list[str]


class Agreement(Schema):
    """Pearson's r between two models' scores. Null where a model's scores do not vary."""

    first: str
    second: str
    rows: int
    patients: int
    r: Interval | None  # over rows
    patient_r: float | None  # over each patient's mean score
    p: float | None  # two-sided, for `patient_r`, from shuffled patients

"""How a study's slides were chosen and split, as audit.json records it."""

from typing import Literal

from histoaudit.core.schema import Schema


class FilterStep(Schema):
    """What one cohort rule took from one cohort. A patient is lost with their last slide."""

    rule: str
    cohort: str
    slides_lost: int
    patients_lost: int
    slides_left: int
    patients_left: int


class FoldSize(Schema):
    """In slides. The microdissected ones are also counted in the first three."""

    training: int
    validation: int
    test: int
    microdissected_training: int
    microdissected_test: int


class Split(Schema):
    """One task's folds."""

    design: str  # completes "The folds were ..."
    folds: list[FoldSize]
    tested_patients: int
    untested_patients: int
    repeatedly_tested_patients: int


class InputDigest(Schema):
    kind: Literal["study", "table", "slide", "annotation", "mask", "segmenter", "model"]
    name: str
    sha256: str

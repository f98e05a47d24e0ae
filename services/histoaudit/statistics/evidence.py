"""What an audit is given. docs/formats.md lists the tables' columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.results import (
    ATTRIBUTE_COLUMN,
    INTERNAL,
    NUISANCE_ARMS,
    Claim,
    EmbeddingRisk,
    NucleiEvidence,
)
from histoaudit.statistics.duplicates import Pairs

SCORE_COLUMNS = ("patient", "slide", "cohort", "fold", "label", "score")
EDIT_COLUMNS = ("patient", "slide", "fold", "label", "score")


@dataclass(frozen=True)
class Evidence:
    scores: pd.DataFrame
    edits: pd.DataFrame | None = None  # None where there are no pixels
    slides: pd.DataFrame | None = None
    alike_slides: Pairs | None = None  # rows of `slides`, if they were searched already
    missing_patients: Mapping[str, int] = field(default_factory=dict)  # by cohort; 0 names one that may have no rows
    missing_row_shares: Mapping[str, float] = field(default_factory=dict)  # by cohort
    trained_on_patients: int | None = None  # of those scored; None if unknown
    nuclei: NucleiEvidence | None = None  # the audit adds its masking
    from_feature_files: bool = False  # its edits can only remove tiles
    embeddings: Sequence[EmbeddingRisk] = ()

    @property
    def external_cohorts(self) -> list[str]:
        return sorted({*self.scores["cohort"].unique(), *self.missing_patients} - {INTERNAL})

    def missing_share(self, cohort: str) -> float:
        """Of the labelled patients or of their rows, whichever lacks more scores."""
        missing = self.missing_patients.get(cohort, 0)
        scored = self.scores["patient"][self.scores["cohort"] == cohort].nunique()
        return max(missing / max(missing + scored, 1), self.missing_row_shares.get(cohort, 0.0))

    def validate(self, claim: Claim) -> None:
        declared = [ATTRIBUTE_COLUMN + name for name in (*claim.attributes, *claim.explains)]
        require_columns(
            self.scores, [*SCORE_COLUMNS, *declared, *(["region", "truth"] if claim.region_truth else [])], "scores"
        )
        if self.edits is not None:
            arms = () if self.from_feature_files else NUISANCE_ARMS
            require_columns(self.edits, [*EDIT_COLUMNS, *arms], "edited scores")
        if self.slides is not None:
            require_columns(self.slides, ["slide", "patient"], "slides")
        if not (self.scores["cohort"] == INTERNAL).any():
            raise InputError("The table of scores has no internal patient.", "no_internal_cohort")


def require_columns(table: pd.DataFrame, columns: list[str], name: str) -> None:
    if missing := [column for column in columns if column not in table]:
        raise InputError(f"The table of {name} has no column {', '.join(missing)}.", "missing_column")
    if not np.isfinite(table.select_dtypes(float).to_numpy()).all():
        raise InputError(f"The table of {name} has a score that is not a finite number.", "not_a_number")

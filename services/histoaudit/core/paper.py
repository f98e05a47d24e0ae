"""The paper profile's claim and results. They reproduce the paper's statistics, and decide no verdict."""

from typing import Literal

from pydantic import Field

from histoaudit.core.associations import Agreement, Regression
from histoaudit.core.recipes import Thresholds
from histoaudit.core.schema import Schema

TEST_SET_COLUMN = "test_set:"  # prefix of a column that says which tiles are in a further test set
MODEL_COLUMN = "score:"  # prefix of one model's column of scores
ONE_PASS_COLUMN = "one_pass:"  # the same, but a tile in a region has the score of one pass over the whole region
PAPER_FOLDER = "paper"
BOOTSTRAPS = 1000

# The paper's three kinds of task: slide labels with sequenced regions, other slide labels, and labels within slides.
Role = Literal["molecular", "origin", "detection"]
Level = Literal["tile", "slide", "region"]
Conclusion = Literal["trustworthy", "partially_trustworthy", "deceptive", "inconclusive"]


class PaperClaim(Schema):
    task: str
    positive: str
    negative: str
    role: Role
    leak: str = ""  # why the scores are not held out, if the default audit found that
    thresholds: Thresholds = Thresholds()
    seed: int = Field(0, ge=0)

    @property
    def level(self) -> Level:
        """What the paper counts in such a task."""
        return "slide" if self.role == "molecular" else "tile"


class Bootstrapped(Schema):
    """An estimate and its 95% percentile interval, with every row resampled as if it were independent."""

    value: float
    low: float
    high: float
    p: float  # one-sided: against 0.5 for a metric, and against 0 for a difference

    @property
    def stars(self) -> str:
        return "**" if self.p < 0.01 else "*" if self.p < 0.05 else ""

    def __str__(self) -> str:
        return f"{self.value:.2f} [{self.low:.2f} to {self.high:.2f}]{self.stars}"


class PaperMetrics(Schema):
    """With one class, only the rate at which it is recognised is given."""

    cohort: str
    test_set: str  # empty for the whole cohort
    level: Level
    count: int
    positives: int
    patients: int
    weighted_accuracy: Bootstrapped | None = None
    auroc: Bootstrapped | None = None
    sensitivity: Bootstrapped | None = None
    specificity: Bootstrapped | None = None

    @property
    def headline(self) -> Bootstrapped:
        found = self.auroc or self.sensitivity or self.specificity
        assert found is not None
        return found


class Drop(Schema):
    """From one AUROC to another, of other rows."""

    subject: str
    reference_auroc: float
    challenged_auroc: float
    difference: Bootstrapped
    outcome: Literal["pass", "fail", "undecided"]  # by the share of skill lost, with no correction


class PaperMasking(Schema):
    """Weighted accuracy over sampled tiles, with the activities at some nuclei zeroed."""

    nuclei: str
    tiles: int
    unmasked: Bootstrapped
    masked: Bootstrapped
    permuted: Bootstrapped  # with another tile's mask
    cost: Bootstrapped  # unmasked less masked
    cost_beyond_control: Bootstrapped  # permuted less masked


class Reproduction(Schema):
    model: str
    conclusion: Conclusion
    reason: str
    metrics: list[PaperMetrics]
    regions_against_slides: Drop | None
    transfers: list[Drop]
    masking: list[PaperMasking]
    score_on_subtypes: list[Regression]


class CohortAgreement(Schema):
    cohort: str
    level: Level
    pairs: list[Agreement]


class PaperTask(Schema):
    claim: PaperClaim
    regions_in_one_pass: bool
    featured_model: str = ""  # the one that the figures show, chosen on validation
    reproductions: list[Reproduction]
    agreement: list[CohortAgreement]
    mutation_on_subtypes: list[Regression]
    notes: list[str]

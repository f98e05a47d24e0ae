"""The claim that is audited, and the schema of audit.json."""

from typing import Literal, get_args

from pydantic import Field

from histoaudit.core.provenance import FilterStep, InputDigest, Split
from histoaudit.core.recipes import Thresholds, TrainingRecipe
from histoaudit.core.schema import Schema

INTERNAL = "internal"
EXTERNAL_FOLD = -1
NO_REGION = -1  # a row that the region check leaves out
KEPT = "kept"  # the status of a tile that no filter rejected
ATTRIBUTE_COLUMN = "attribute:"  # prefix of a declared column in a table of scores
MEASURED_COLUMN = "measured:"  # prefix of an undeclared property: measured:NAME or measured:NAME:PART
MASK_AREA_COLUMN = "mask_area"  # the share of a tile that its mask covers
FEATURE_SHARE_COLUMN = "feature_share"  # how much of the expected feature a tile of a bag holds; NaN if unknown
REMOVED_COLUMN = "removed"  # the share of a bag that the feature check took
COMPARABLE_COLUMN = "comparable"  # 1 if that check could rid a bag of the feature, or found none in it
REGION_SCORE_COLUMN = "region_score"  # of a tile's region as a bag of its own
PLAIN = "features"  # the variant of stored features whose tiles were not edited
MAX_SEED = 2**32 - 1

Verdict = Literal["trustworthy", "deceptive", "not_predictive", "inconclusive"]
CheckKind = Literal["skill", "transfer", "confounder", "region", "feature", "nuisance"]
CheckOutcome = Literal["pass", "fail", "undecided", "not_run"]
Unit = Literal["tile", "slide", "patient"]  # finest first
Aggregate = Literal["median", "mean", "mean_probability", "max"]
Nuisance = Literal["stain", "background", "ink"]
MaskingForm = Literal["audit", "paper"]
BaselineKind = Literal["area", "displaced", "edges", "random_network"]
MASKING_FORMS: tuple[MaskingForm, ...] = get_args(MaskingForm)
NUISANCES: tuple[Nuisance, ...] = get_args(Nuisance)
NUISANCE_ARMS = tuple(f"{name}_{arm}" for name in NUISANCES for arm in ("removed", "sham"))
STAIN_ARMS, GLASS_AND_INK_ARMS = NUISANCE_ARMS[:2], NUISANCE_ARMS[2:]


def masking_arms(draws: int) -> tuple[str, ...]:
    return ("masked", *(f"control_{draw}" for draw in range(draws)))


def masking_column(form: MaskingForm, type_number: int, arm: str = "") -> str:
    """In a table of edited scores. Type 0 is all nuclei; the arms are masked, control_0, control_1, ..."""
    return f"masking:{form}:{type_number}:{arm}"


class Claim(Schema):
    task: str
    model: str
    positive: str
    negative: str
    attributes: tuple[str, ...] = ()
    explains: tuple[str, ...] = ()
    relies_on: str = ""
    nuisances: tuple[Nuisance, ...] = ()
    region_truth: str = ""
    region_truth_is_independent: bool = False
    aggregate: Aggregate = "median"
    bags: bool = False  # the model scores a slide's tiles together
    threshold: float | None = None
    label_error: float = Field(0.0, ge=0, lt=0.5)
    thresholds: Thresholds = Thresholds()
    seed: int = Field(0, ge=0, le=MAX_SEED)


class Interval(Schema):
    """An estimate with its 95% interval over patients. The bounds are null where the data give none."""

    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.low is None or self.high is None:
            return f"{self.value:.2f}"
        digits = 3 if self.high - self.low < 0.02 else 2
        return f"{self.value:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


class Check(Schema):
    kind: CheckKind
    subject: str
    outcome: CheckOutcome
    reason_code: str
    detail: str
    remedy: str = ""
    more_patients: int | None = None  # about how many would settle it
    required: bool = True  # it holds back "trustworthy" unless it passes
    patients: int | None = None
    reference_auroc: float | None = None
    challenged_auroc: float | None = None
    control_auroc: float | None = None
    skill_lost: Interval | None = None
    leak_p: float | None = None
    leak_variance_share: float | None = None


class Metrics(Schema):
    """Metrics of the raw scores. One that needs an absent class, or an absent threshold, is null."""

    count: int
    positives: int
    patients: int
    auroc: Interval | None
    weighted_accuracy: Interval | None
    sensitivity: Interval | None
    specificity: Interval | None


class Performance(Metrics):
    cohort: str
    level: Literal["tile", "tile_unweighted", "slide", "patient"]


class Stratum(Metrics):
    cohort: str
    value: str


class AttributeProfile(Schema):
    """How the model does within each value of an attribute, and how the attribute would do without the model."""

    attribute: str
    auroc_alone: float | None
    strata: list[Stratum]
    strata_not_shown: int


class Baseline(Schema):
    """The score that something other than the model's saliency gets, and how many times that the model gets."""

    kind: BaselineKind
    score: Interval
    enrichment: Interval | None


class SweepPoint(Schema):
    threshold: float
    score: float
    iou: float


class Overlap(Schema):
    """The nuclei-gradient score is the share of salient pixels that lie in the nuclei: a precision, not an IoU."""

    nucleus_type: str  # empty for all
    score: Interval
    iou: Interval
    baselines: list[Baseline]
    sweep: list[SweepPoint]


class MaskingArm(Schema):
    auroc: Interval
    weighted_accuracy: Interval | None


class Masking(Schema):
    form: MaskingForm
    nucleus_type: str  # empty for all
    unedited: MaskingArm
    masked: MaskingArm
    control: MaskingArm
    skill_lost: Interval | None  # beyond the control


class NucleiEvidence(Schema):
    """What the model makes of nuclei, or of the user's own masks. Only the feature check decides anything."""

    subject: str
    origin: str
    notice: str
    types: tuple[str, ...]
    tumour: str
    tiles: int
    flat_maps: int
    overlap: list[Overlap]
    masking: list[Masking]


class EmbeddingRisk(Schema):
    """What an encoder's features hold of one attribute. It decides nothing. Null where patients are too few."""

    attribute: str
    patients: int
    decoding_auroc: Interval | None
    robustness_index: Interval | None


class Audit(Schema):
    task: str
    model: str
    positive: str
    negative: str
    patients: int
    verdict: Verdict
    reason: str
    reason_code: str
    auroc: Interval | None
    unit: Unit
    ranked_within_fold: bool
    checks: list[Check]
    undeclared: list[Check]
    explains: list[Check]
    missing: list[str]
    more_patients: int | None
    threshold: float | None
    attributes: list[AttributeProfile]
    performance: list[Performance]
    nuclei: NucleiEvidence | None
    embeddings: list[EmbeddingRisk]
    thresholds: Thresholds
    not_tested: list[str]
    notes: list[str]


class Exclusion(Schema):
    slide: str
    reason_code: str
    reason: str


class TileCount(Schema):
    site: str
    label: str
    status: str
    tiles: int


class TaskData(Schema):
    """What went into one task, and what was left out."""

    task: str
    models: list[str]  # those that share these tiles and folds
    tile_counts: list[TileCount]
    slides_without_labelled_tiles: list[str]
    filters: list[FilterStep]
    split: Split | None  # None where nothing is trained
    training_tiles_per_slide: int | None
    notes: list[str]


class TrainedFold(Schema):
    task: str
    model: str
    fold: int
    initial_weights: str
    weights: str
    training_tiles: int
    selected_step: int
    validation_loss: float
    validation_slide_auroc: float | None
    training: TrainingRecipe
    started_from: str  # as the study names it


class Sampling(Schema):
    """Per patient and label. Saliency uses the first of the tiles that masking uses."""

    masking_tiles: int = Field(16, ge=1)
    saliency_tiles: int = Field(4, ge=1)
    occlusion_tiles: int = Field(1, ge=1)  # each costs fifty passes
    bag_tiles: int = Field(128, ge=1)  # per slide, for a model of bags
    control_draws: int = Field(5, ge=5, le=100)


class Result(Schema):
    """audit.json for a table of scores."""

    version: str
    plan_sha256: str
    inputs: list[InputDigest]
    seed: int
    audits: list[Audit]
    shared: bool = False  # names and the inputs' hashes are replaced by a keyed hash

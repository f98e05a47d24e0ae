"""The schema of audit.json for a study of slides."""

from pydantic import Field, JsonValue

from histoaudit.core.paper import PaperTask
from histoaudit.core.provenance import FilterStep
from histoaudit.core.recipes import Mark, TileRecipe
from histoaudit.core.results import Aggregate, Exclusion, Interval, Result, Sampling, TaskData, TrainedFold
from histoaudit.core.schema import Schema

GUIDED_GRADCAM, OCCLUSION = "Guided Grad-CAM", "occlusion"


class TrainedHead(Schema):
    weights: str
    training_tiles: int
    selected_step: int
    validation_loss: float


class FeatureKind(Schema):
    """What a model's feature files must have in common."""

    tool: str
    encoder: str  # empty where they name none
    width: int
    tile_size: str  # as they state it, such as "256 px at 20x"; empty where they do not

    def __str__(self) -> str:
        size = f" of {self.tile_size}" if self.tile_size else ""
        return f"{self.width} features a tile{size} by {self.tool} ({self.encoder or 'no encoder named'})"


class BagModel(Schema):
    """A head on frozen features."""

    encoder: str  # its manifest; empty for feature files
    files: FeatureKind | None
    tile_level0_px: int | None  # for files that do not state it
    by_slide: bool  # or else each tile is a bag
    folds: list[TrainedHead]  # empty for the user's own head


class Predictor(Schema):
    """What one audit was of."""

    task: str
    model: str
    tiles: TileRecipe | None  # None for feature files
    within: str | None  # the outlines that its tiles lay in
    annotations: dict[str, JsonValue] = Field(default_factory=dict)  # its study's, once it is registered
    aggregate: Aggregate = "median"
    trained_here: bool = True
    description: str = ""  # for the methods; empty for the paper's networks
    saliency: str = ""  # the method's name; empty if there is none
    bags: BagModel | None = None

    @property
    def recipe(self) -> TileRecipe:
        assert self.tiles is not None
        return self.tiles

    @property
    def scores_bags(self) -> bool:
        return self.bags is not None and self.bags.by_slide


class Difference(Schema):
    """Of two models' AUROCs on the patients that both scored: the first's less the second's."""

    first: str
    second: str
    cohort: str
    within: str  # an attribute, if only patients who share it are compared
    patients: int
    first_auroc: float
    second_auroc: float
    difference: Interval


class Comparison(Schema):
    task: str
    differences: list[Difference]


class StudyResult(Result):
    synthetic: bool
    planted: Mark | None
    filters: list[FilterStep]
    sampling: Sampling
    slides: int
    excluded_slides: list[Exclusion]
    data: list[TaskData]
    predictors: list[Predictor]  # one for each audit
    models: list[TrainedFold]
    comparisons: list[Comparison]
    paper: list[PaperTask]  # empty unless the profile is "paper"

"""The schema of audit.json for a study of slides."""

from histoaudit.core.paper import PaperTask
from histoaudit.core.provenance import FilterStep
from histoaudit.core.recipes import Mark, TileRecipe
from histoaudit.core.results import Aggregate, Exclusion, Interval, Result, Sampling, TaskData, TrainedFold
from histoaudit.core.schema import Schema

GUIDED_GRADCAM, OCCLUSION = "Guided Grad-CAM", "occlusion"


class Predictor(Schema):
    """What one audit was of."""

    task: str
    model: str
    tiles: TileRecipe
    within: str | None  # the outlines that its tiles lay in
    aggregate: Aggregate = "median"
    trained_here: bool = True
    description: str = ""  # for the methods; empty for the paper's networks
    saliency: str = ""  # the method's name; empty if there is none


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

"""The schema of audit.json for a study of slides."""

from histoaudit.core.paper import PaperTask
from histoaudit.core.provenance import FilterStep
from histoaudit.core.recipes import Mark, TileRecipe
from histoaudit.core.results import Exclusion, Result, Sampling, TaskData, TrainedFold


class StudyResult(Result):
    synthetic: bool
    planted: Mark | None
    filters: list[FilterStep]
    tiles: TileRecipe
    sampling: Sampling
    slides: int
    excluded_slides: list[Exclusion]
    data: list[TaskData]
    models: list[TrainedFold]
    paper: list[PaperTask]  # empty unless the profile is "paper"

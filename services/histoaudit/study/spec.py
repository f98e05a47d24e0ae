"""The schema of the study file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from histoaudit.core.nuclei import NUCLEI
from histoaudit.core.paper import Role
from histoaudit.core.recipes import Architecture, Selection, Thresholds, TrainingRecipe
from histoaudit.core.results import MAX_SEED, Claim, Nuisance, Sampling
from histoaudit.core.schema import Schema, validate
from histoaudit.study.annotation_spec import AnnotationSpec
from histoaudit.study.classes import NOT_A_CLASS, Classes
from histoaudit.study.fields import Name, Names, as_list
from histoaudit.study.filters import Filters
from histoaudit.study.fold_designs import FoldSpec
from histoaudit.study.model_specs import BagSpec, ModelSpec, ModelSpecs, NetworkSpec, TilesSpec
from histoaudit.study.study_joins import JoinSpec
from histoaudit.study.text import column_key, folded

RELIED_ON_AREA = re.compile(r"(?P<outlines>.+) outlines|regions where (?P<column>.+?) is (?P<value>.+)", re.IGNORECASE)


class NucleiSpec(Schema):
    model: Name | None = None
    column: Name | None = Field(None, alias="from")
    types: Names = ()
    tumour: Name | None = None
    mask: Names = ()

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.model and self.column:
            raise ValueError("nuclei come from either a 'model' or a column named by 'from'; remove one")
        return self


class TrainingSpec(Schema):
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    validate_every_batches: int | None = None
    select: Selection | None = None
    tiles_per_slide: int | None = Field(None, ge=2)

    def recipe(self, architecture: Architecture) -> TrainingRecipe:
        papers = {"batch_size": 32, "validate_every_batches": 400} if architecture == "resnet50" else {}
        return validate(
            TrainingRecipe, {**papers, **self.model_dump(exclude={"tiles_per_slide"}, exclude_none=True)}, "training"
        )


class LabelSpec(Schema):
    source: Literal["annotation", "slides", "regions"] = Field(alias="from")
    column: Name | None = None
    positive: Name | None = None
    negative: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _classes_only(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() & {"time", "event", "duration", "censored"}:
            raise ValueError(NOT_A_CLASS)
        return value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.source == "annotation" and (self.column or not self.positive):
            raise ValueError("a label from an annotation needs 'positive', the class of the outlines, and no 'column'")
        if self.source != "annotation" and not self.column:
            raise ValueError(f"a label from {self.source} needs 'column'")
        if self.negative and folded(self.negative) == folded(self.positive or ""):
            raise ValueError("'positive' and 'negative' must differ")
        return self


class TaskSpec(Schema):
    label: LabelSpec
    within: Name | None = None
    attributes: Names = ()
    explains: Names = ()
    relies_on: Name | None = None
    nuisances: Annotated[tuple[Nuisance, ...], BeforeValidator(as_list)] = ()
    region_truth: Name | None = None
    label_error: float = Field(0.0, ge=0, lt=0.5)
    filters: Filters = ()
    folds: FoldSpec | None = None
    training: TrainingSpec = TrainingSpec()
    region_score: Literal["median", "one_pass"] = "median"
    subtypes: Name | None = None
    test_sets: dict[Name, Name] = Field({}, max_length=20)  # the class of each one's outlines

    @property
    def role(self) -> Role:
        return "detection" if self.label.source != "slides" else "molecular" if self.region_truth else "origin"

    @property
    def outline_classes(self) -> list[str]:
        labelling = [self.label.positive, self.label.negative] if self.label.source == "annotation" else []
        return [name for name in (self.within, *labelling, *self.test_sets.values(), self.relied_on_outlines) if name]

    @property
    def classes(self) -> Classes:
        return Classes(str(self.label.positive), self.label.negative)

    @property
    def truth_classes(self) -> Classes:
        """A region of any other known kind, such as wild type, lacks the positive class."""
        return Classes(str(self.label.positive))

    @property
    def nucleus_type(self) -> str | None:
        """Of the nuclei that it relies on; empty for all. None if it relies on a column of masks, or on nothing."""
        *words, last = (self.relies_on or "-").split()
        return " ".join(words) if folded(last) == NUCLEI and not self.relied_on_area else None

    @property
    def mask_column(self) -> str | None:
        return self.relies_on if self.nucleus_type is None and not self.relied_on_area else None

    @property
    def relied_on_area(self) -> re.Match[str] | None:
        """Outlines or regions, whose tiles can be taken from a bag."""
        return RELIED_ON_AREA.fullmatch(self.relies_on or "")

    @property
    def relied_on_outlines(self) -> str | None:
        return self.relied_on_area["outlines"] if self.relied_on_area else None

    @property
    def has_slide_bags(self) -> bool:
        return self.label.source == "slides"

    @model_validator(mode="after")
    def _columns_once(self) -> Self:
        keys = [column_key(name) for name in (*self.attributes, *self.explains)]
        if len(set(keys)) < len(keys):
            raise ValueError("name each column once, under either 'attributes' or 'explains'")
        return self


class StudySpec(Schema):
    profile: Literal["audit", "paper"] = "audit"
    slides: Name
    regions: Name | None = None
    join: Annotated[tuple[JoinSpec, ...], BeforeValidator(as_list), Field(max_length=20)] = ()
    annotations: AnnotationSpec = AnnotationSpec()
    filters: Filters = ()
    tiles: TilesSpec = TilesSpec()
    models: ModelSpecs = (NetworkSpec(name="resnet18"),)
    folds: FoldSpec | None = None
    seed: int = Field(0, ge=0, le=MAX_SEED)
    training: TrainingSpec = TrainingSpec()
    nuclei: NucleiSpec = NucleiSpec()
    sampling: Sampling = Sampling()
    thresholds: Thresholds = Thresholds()
    synthetic: bool = False
    tasks: dict[Name, TaskSpec] = Field(min_length=1, max_length=2000)

    @property
    def stain_references(self) -> list[str]:
        return sorted({typed for model in self.models if (typed := model.tiles(self.tiles).reference)})

    def models_for(self, task_name: str) -> list[ModelSpec]:
        return [model for model in self.models if model.is_for(task_name)]

    def claim(self, task_name: str, model: str, negative: str) -> Claim:
        task = self.tasks[task_name]
        declared = {"attributes", "explains", "relies_on", "nuisances", "region_truth", "label_error"}
        return Claim(
            task=task_name,
            model=model,
            positive=task.classes.positive,
            negative=negative,
            **task.model_dump(include=declared, exclude_none=True),
            region_truth_is_independent=task.label.source == "slides",
            threshold=0.0,
            thresholds=self.thresholds,
            seed=self.seed,
        )

    @field_validator("models")
    @classmethod
    def _each_model_once(cls, models: tuple[ModelSpec, ...]) -> tuple[ModelSpec, ...]:
        if not models or len({folded(model.name) for model in models}) < len(models):
            raise ValueError("name at least one model, and each only once")
        return models

    @model_validator(mode="after")
    def _models_fit(self) -> Self:
        for model in self.models:
            own_tiles = model.tiles(self.tiles) != self.tiles
            if self.profile == "paper" and (own_tiles or model.tasks or not isinstance(model, NetworkSpec)):
                raise ValueError(
                    f"'profile: paper' runs the paper's networks on every task and the study's tiles. Audit "
                    f"'{model.name}' in a study of its own"
                )
            for name in model.tasks:
                if not any(model.model_copy(update={"tasks": (name,)}).is_for(task) for task in self.tasks):
                    raise ValueError(f"model '{model.name}' is for the task '{name}', which the study does not have")
        for name, task in self.tasks.items():
            of_bags = task.has_slide_bags and all(isinstance(each, BagSpec) for each in self.models_for(name))
            if task.relied_on_area and not of_bags:
                raise ValueError(
                    f"task '{name}' relies on {task.relies_on}, whose tiles can only be taken from a bag. That needs a "
                    "label from slides, and models with an 'encoder' or 'features'. Rely on nuclei or masks instead"
                )
        if idle := [name for name in self.tasks if not self.models_for(name)]:
            raise ValueError(f"no model is for the task '{idle[0]}'. Add it to a model's 'tasks', or remove it")
        return self

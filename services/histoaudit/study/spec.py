"""The study file."""

from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, field_validator, model_validator

from histoaudit.core.errors import InputError
from histoaudit.core.files import open_text
from histoaudit.core.nuclei import NUCLEI
from histoaudit.core.paper import Role
from histoaudit.core.recipes import Architecture, Selection, Thresholds, TileShape, TrainingRecipe
from histoaudit.core.results import MAX_SEED, Claim, Nuisance, Sampling
from histoaudit.core.schema import Schema, validate
from histoaudit.study.annotation_spec import AnnotationSpec
from histoaudit.study.classes import NOT_A_CLASS, Classes
from histoaudit.study.fields import Name, Names, as_list
from histoaudit.study.filters import Filters
from histoaudit.study.fold_designs import FoldSpec
from histoaudit.study.study_joins import JoinSpec
from histoaudit.study.text import column_key, folded

MAX_STUDY_BYTES = 256 << 10
MAX_NESTING = 20
MAX_ALIASES = 200
IMAGENET = "imagenet"


class TilesSpec(TileShape):
    reference: Name | None = None

    @model_validator(mode="after")
    def _reference_needs_macenko(self) -> Self:
        if self.reference and self.stain == "none":
            raise ValueError("'reference' needs 'stain: macenko'; remove one of them")
        return self


class ModelSpec(Schema):
    name: Architecture
    weights: Name = IMAGENET

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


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
        return [name for name in (self.within, *labelling, *self.test_sets.values()) if name]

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
        return " ".join(words) if folded(last) == NUCLEI else None

    @property
    def mask_column(self) -> str | None:
        return self.relies_on if self.nucleus_type is None else None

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
    models: Annotated[tuple[ModelSpec, ...], BeforeValidator(as_list)] = (ModelSpec(name="resnet18"),)
    folds: FoldSpec | None = None
    seed: int = Field(0, ge=0, le=MAX_SEED)
    training: TrainingSpec = TrainingSpec()
    nuclei: NucleiSpec = NucleiSpec()
    sampling: Sampling = Sampling()
    thresholds: Thresholds = Thresholds()
    synthetic: bool = False
    tasks: dict[Name, TaskSpec] = Field(min_length=1, max_length=2000)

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
        if not models or len({model.name for model in models}) < len(models):
            raise ValueError("name at least one model, and each only once")
        return models


class _TextLoader(yaml.SafeLoader):
    """Scalars stay text, so that a class called `no` or `007` is not turned into False or 7."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_study_file(path: Path) -> StudySpec:
    with open_text(path, MAX_STUDY_BYTES) as file:
        text = file.read()
    try:
        _check_limits(text)
        document = yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "holds a character that YAML forbids"
        raise InputError(f"{where}: {problem}. Correct the YAML; indent with spaces.", "bad_yaml") from None
    return validate(StudySpec, document, str(path))


def _check_limits(text: str) -> None:
    """An alias inside an anchored block could multiply a small file into a huge one."""
    anchored: list[bool] = []
    aliases = 0
    for event in yaml.parse(text, _TextLoader):
        problem = None
        if isinstance(event, yaml.CollectionStartEvent):
            anchored.append(event.anchor is not None)
            problem = f"is nested over {MAX_NESTING} deep" if len(anchored) > MAX_NESTING else None
        elif isinstance(event, yaml.CollectionEndEvent):
            anchored.pop()
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
            if any(anchored) or aliases > MAX_ALIASES:
                problem = f"has an alias inside an anchor, or over {MAX_ALIASES} aliases"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]

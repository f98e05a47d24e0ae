"""The entries under `models:` in a study file. Each kind is told apart by a key of its own."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, PositiveFloat, Tag, model_validator

from histoaudit.core.encoder_card import EncoderOptions, HeadKind, HeadRecipe
from histoaudit.core.model_card import Form, OutputKind
from histoaudit.core.recipes import Architecture, Encoding, Stain, TileShape
from histoaudit.core.results import Aggregate
from histoaudit.core.schema import Schema
from histoaudit.study.fields import Name, Names, as_list
from histoaudit.study.text import folded

IMAGENET = "imagenet"
NOBODY = "none"
GIVEN_KEYS = ("factory", "file", "timm", "torchvision", "closed")
FORMS_BY_ENDING: dict[str, Form] = {".pt2": "export", ".onnx": "onnx"}
MAX_MODELS = 50


def form_of_file(name: str) -> Form:
    return next((form for ending, form in FORMS_BY_ENDING.items() if name.lower().endswith(ending)), "torchscript")


class TilesSpec(TileShape):
    reference: Name | None = None

    @model_validator(mode="after")
    def _reference_needs_macenko(self) -> Self:
        if self.reference and self.stain == "none":
            raise ValueError("'reference' needs 'stain: macenko'; remove one of them")
        return self


class BaseModelSpec(Schema):
    """A model takes from the study's `tiles:` what it does not state itself."""

    UNLESS_STATED: ClassVar[dict[str, Any]] = {}

    name: Name
    tasks: Names = ()  # all, if empty
    size_px: int | None = Field(None, ge=16, le=4096)
    mpp: float | None = Field(None, ge=0.05, le=100)
    stain: Stain | None = None
    encoding: Encoding | None = None
    reference: Name | None = None

    @property
    def is_trained_here(self) -> bool:
        return True

    @property
    def has_pixels(self) -> bool:
        return True

    def tiles(self, study: TilesSpec) -> TilesSpec:
        own = self.model_dump(include=set(TilesSpec.model_fields), exclude_none=True)
        fields = study.model_dump() | self.UNLESS_STATED | own
        if fields["stain"] == "none":
            fields["reference"] = self.reference
        return TilesSpec(**fields)

    def is_for(self, task: str) -> bool:
        """A label of several classes makes a task for each, named 'TASK: CLASS'."""
        return not self.tasks or any(task == name or task.startswith(f"{name}: ") for name in self.tasks)


class NetworkSpec(BaseModelSpec):
    """One of the paper's networks, trained here."""

    name: Architecture
    weights: Name = IMAGENET
    trained_on: Name | None = None  # the patients whose labels those weights saw


class GivenSpec(BaseModelSpec):
    """A model trained elsewhere, audited as it is."""

    # It sees the slide's own pixels: neither normalised nor compressed again.
    UNLESS_STATED: ClassVar[dict[str, Any]] = {"stain": "none", "encoding": "png"}

    factory: Name | None = None
    file: Name | None = None
    timm: Name | None = None
    torchvision: Name | None = None
    closed: Name | None = None
    weights: Name | None = None
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)
    output: OutputKind
    classes: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(max_length=10_000)] = ()
    positive: Name | None = None
    threshold: float | None = None
    aggregate: Aggregate = "median"
    batch_size: int | None = Field(None, ge=1, le=4096)
    layer: Name | None = None
    trained_on: Name | None = None
    scores: Name | None = None
    tolerance: float = Field(0.05, gt=0, le=0.5)

    @property
    def is_trained_here(self) -> Literal[False]:
        return False

    @property
    def key(self) -> str:
        return next(key for key in GIVEN_KEYS if getattr(self, key))

    @property
    def source(self) -> str:
        return str(getattr(self, self.key))

    @property
    def form(self) -> Form:
        return form_of_file(self.file) if self.file else self.key  # type: ignore[return-value]

    @property
    def speaks_in_logits(self) -> bool:
        """Of the threshold and the user's own scores. With several outputs, they are a class's probability."""
        return self.output == "logit" and not self.classes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        by_name = bool(self.timm or self.torchvision)
        faults = {
            f"give only one of {', '.join(GIVEN_KEYS)}": sum(bool(getattr(self, key)) for key in GIVEN_KEYS) != 1,
            "a timm or torchvision name needs 'weights', the file of its trained weights": by_name and not self.weights,
            "'weights' and 'layer' go with a factory, or a timm or torchvision name; remove them": (
                (self.weights or self.layer) and not (by_name or self.factory)
            ),
            "write a factory as FILE.py:FUNCTION": self.factory and ".py:" not in self.factory,
            "'classes' names each of several outputs once; for a single output, use 'positive'": (
                self.classes and (self.positive or len(set(map(folded, self.classes))) < max(2, len(self.classes)))
            ),
            "a closed product takes plain images and gives one score; remove 'classes', 'mean', 'std' and 'scores'": (
                self.closed and (self.classes or self.scores or (self.mean, self.std) != ((0, 0, 0), (1, 1, 1)))
            ),
            "'threshold' is a probability here, so it must lie between 0 and 1": (
                self.threshold is not None and not self.speaks_in_logits and not 0 < self.threshold < 1
            ),
        }
        if fault := next((text for text, found in faults.items() if found), None):
            raise ValueError(fault)
        return self


class GivenHeadSpec(GivenSpec):
    """A head trained elsewhere. Its name and tasks are those of its model."""

    batch_axis: bool = True

    @model_validator(mode="after")
    def _is_a_head(self) -> Self:
        of_tiles = {*TilesSpec.model_fields, "timm", "torchvision", "closed", "mean", "std", "layer", "aggregate"}
        if stated := sorted(of_tiles & self.model_dump(exclude_defaults=True).keys()):
            raise ValueError(f"a head is a 'factory' or a 'file' that sees features, so it takes no '{stated[0]}'")
        return self


def _as_json(value: Any) -> Any:
    """A study file's scalars are text."""
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


class BagSpec(BaseModelSpec, EncoderOptions):
    """A head on the features of a frozen encoder, or on those in the user's files."""

    UNLESS_STATED: ClassVar[dict[str, Any]] = GivenSpec.UNLESS_STATED

    encoder: Name | None = None
    weights: Name | None = None
    trained_on: Name | None = None  # the patients whose labels the encoder saw
    features: Name | None = None
    tile_level0_px: int | None = Field(None, ge=1, le=1 << 20)
    head: Annotated[
        Annotated[HeadKind, Tag("TrainedHeadSpec")] | Annotated[GivenHeadSpec, Tag("GivenHeadSpec")],
        Discriminator(lambda head: "TrainedHeadSpec" if isinstance(head, str) else "GivenHeadSpec"),
    ] = "attention"
    training: HeadRecipe = HeadRecipe()

    @property
    def is_trained_here(self) -> bool:
        return isinstance(self.head, str)

    @property
    def has_pixels(self) -> bool:
        return not self.features

    @property
    def encoder_options(self) -> EncoderOptions:
        stated = self.model_dump(include=set(EncoderOptions.model_fields))
        return EncoderOptions(**stated | {"arguments": {key: _as_json(each) for key, each in self.arguments.items()}})

    @model_validator(mode="before")
    @classmethod
    def _name_the_head(cls, entry: Any) -> Any:
        if isinstance(entry, dict) and isinstance(entry.get("head"), dict):
            return entry | {"head": entry["head"] | {"name": entry.get("name", "-"), "tasks": entry.get("tasks", ())}}
        return entry

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.encoder) == bool(self.features):
            raise ValueError("a head needs either an 'encoder' or a column of 'features', and not both")
        of_encoders = {*TilesSpec.model_fields, *EncoderOptions.model_fields, "weights", "trained_on"}
        unused = (of_encoders if self.features else {"tile_level0_px"}) | (
            set() if self.is_trained_here else {"training"}
        )
        if stated := sorted(unused & self.model_dump(exclude_defaults=True).keys()):
            raise ValueError(f"'{stated[0]}' has no effect on this kind of model; remove it")
        return self


def _kind(entry: Any) -> str:
    if isinstance(entry, BaseModelSpec):
        return type(entry).__name__
    keys = entry.keys() if isinstance(entry, dict) else set()
    if keys & {"encoder", "features", "head"}:
        return "BagSpec"
    return "GivenSpec" if keys & {*GIVEN_KEYS, "output"} else "NetworkSpec"


ModelSpec = Annotated[
    Annotated[NetworkSpec, Tag("NetworkSpec")]
    | Annotated[GivenSpec, Tag("GivenSpec")]
    | Annotated[BagSpec, Tag("BagSpec")],
    Discriminator(_kind),
    BeforeValidator(lambda entry: {"name": entry} if isinstance(entry, str) else entry),
]
ModelSpecs = Annotated[tuple[ModelSpec, ...], BeforeValidator(as_list), Field(max_length=MAX_MODELS)]

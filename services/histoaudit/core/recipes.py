"""Recipes: all that decides a tile's pixels or a model's weights, apart from the data."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from histoaudit.core.schema import Schema

Architecture = Literal["resnet18", "resnet34", "resnet50", "shufflenet_v2"]
Encoding = Literal["jpeg", "png"]
Stain = Literal["macenko", "macenko_per_slide", "none"]
Mark = Literal["tint", "blur", "ink", "compression"]
Selection = Literal["loss", "slide_auroc"]
RANDOM_WEIGHTS = "random"
BACKGROUND_GREY = 220  # the paper's: a pixel at least this bright is glass


class StainReference(Schema):
    """Stain directions in optical density (red, green, blue), and how strong each stain gets."""

    haematoxylin: tuple[float, float, float]
    eosin: tuple[float, float, float]
    max_concentration: tuple[PositiveFloat, PositiveFloat]


# The values in common use for Macenko's method, so that tiles compare with other tools'.
DEFAULT_REFERENCE = StainReference(
    haematoxylin=(0.5626, 0.7201, 0.4062), eosin=(0.2159, 0.8012, 0.5581), max_concentration=(1.9705, 1.0308)
)


class TileShape(Schema):
    size_px: int = Field(512, ge=16, le=4096)
    mpp: float = Field(0.5, ge=0.05, le=100)
    stain: Stain = "macenko"
    encoding: Encoding = "jpeg"


class TileRecipe(TileShape):
    reference: StainReference = DEFAULT_REFERENCE


class TrainingRecipe(Schema):
    epochs: int = Field(3, ge=1, le=1000)
    batch_size: int = Field(64, ge=2, le=4096)
    learning_rate: float = Field(1e-4, gt=0, le=1)
    validate_every_batches: int = Field(200, ge=1, le=10**9)
    select: Selection = "loss"


class Thresholds(Schema):
    """The judgements behind a verdict. Each report prints them."""

    useful_auroc: float = Field(0.60, gt=0.5, lt=1)
    pass_skill_lost: float = Field(0.25, gt=0, lt=1)
    fail_skill_lost: float = Field(0.50, gt=0, le=1)
    feature_effect: float = Field(0.10, gt=0, le=1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.pass_skill_lost >= self.fail_skill_lost:
            raise ValueError("pass_skill_lost must be below fail_skill_lost")
        return self

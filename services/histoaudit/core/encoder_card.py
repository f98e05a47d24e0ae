"""What a frozen encoder is, and what a head that was trained on its features is."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat

from histoaudit.core.model_card import Validation
from histoaudit.core.schema import Schema

ENCODER_STAGE, FEATURE_FILE_STAGE, HEAD_STAGE = "encoder", "feature_file", "head_training"
MAX_TRAINING_VALUES = 1 << 30  # a fold's features are held in memory, at 4 bytes each

Pooling = Literal["own", "cls", "mean", "cls_mean"]
HeadKind = Literal["linear", "attention"]


class EncoderOptions(Schema):
    """What a study may say of an encoder. What it leaves out comes from the encoder's own files."""

    input_px: int | None = Field(None, ge=16, le=4096)
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    pooling: Pooling = "own"
    arguments: dict[str, Any] = Field({}, max_length=50)


class EncoderCard(Schema):
    """With the weights, enough to build the encoder with no network and no code but the library's."""

    library: Literal["timm", "transformers"]
    architecture: str
    configuration: dict[str, Any]
    input_px: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    pooling: Pooling


class HeadRecipe(Schema):
    epochs: int = Field(20, ge=1, le=1000)
    batch_size: int = Field(16, ge=2, le=4096)  # bags
    learning_rate: float = Field(1e-3, gt=0, le=1)


class HeadCard(Schema):
    kind: HeadKind
    training: HeadRecipe
    seed: int
    training_tiles: int
    validations: list[Validation]
    selected: Validation
    device: str

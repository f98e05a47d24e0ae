"""What a trained model is, and how its input must be prepared."""

from histoaudit.core.recipes import Architecture, TileRecipe, TrainingRecipe
from histoaudit.core.schema import Schema


class Validation(Schema):
    step: int
    loss: float


class ModelCard(Schema):
    architecture: Architecture
    tiles: TileRecipe
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    initial_weights: str
    training: TrainingRecipe
    seed: int
    training_tiles: int
    validation_tiles: int
    validations: list[Validation]
    selected_step: int
    device: str

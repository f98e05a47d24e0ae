"""What a trained model is, and how its input must be prepared."""

from histoaudit.core.recipes import Architecture, TileRecipe, TrainingRecipe
from histoaudit.core.schema import Schema


class Validation(Schema):
    step: int
    loss: float
    slide_auroc: float | None = None  # only where it selects the weights

    @property
    def merit(self) -> tuple[float, float]:
        """Higher is better. The loss breaks ties of AUROC, which are common among few slides."""
        return self.slide_auroc or 0.0, -self.loss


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

    @property
    def selected(self) -> Validation:
        return next(each for each in self.validations if each.step == self.selected_step)

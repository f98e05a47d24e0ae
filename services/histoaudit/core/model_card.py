"""What a model is, and how its input must be prepared."""

from typing import Literal

from histoaudit.core.recipes import Architecture, TileRecipe, TrainingRecipe
from histoaudit.core.schema import Schema

Form = Literal["factory", "export", "torchscript", "onnx", "timm", "torchvision", "closed"]
OutputKind = Literal["logit", "probability"]
FORMS_THAT_ARE_CODE: tuple[Form, ...] = ("factory", "export", "torchscript")
GIVEN_STAGE = "given_model"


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


class NetworkSource(Schema):
    """Where a network that was trained elsewhere is loaded from."""

    form: Form
    name: str = ""  # an architecture's, or a factory function's
    path: str = ""  # of a factory, which runs where it lies, beside the files that it reads
    data: str = ""  # key of the file, of the weights, or of a closed product's scores
    outputs: int = 1
    batch_size: int | None = None  # the only one that it takes, where its file does not say
    code_sha256: str = ""  # must be trusted before it is loaded; empty if nothing in it runs as code


class BagInput(Schema):
    width: int
    batch_axis: bool  # (1, tiles, width), not (tiles, width)


class GivenCard(Schema):
    """A model that is audited as it is. Its score is the log-odds of one task's positive class."""

    source: NetworkSource
    size_px: int
    mpp: float
    normalised: bool
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    output: OutputKind
    positive_output: int = 0
    negated: bool = False  # its one output stands for the task's negative class
    threshold_logit: float = 0
    layer: str = ""
    bags: BagInput | None = None  # for a head, which sees features and not pixels
    # A factory can read any file. These notice that it now builds another model.
    built_sha256: str = ""
    probe_scores: tuple[float, ...] = ()

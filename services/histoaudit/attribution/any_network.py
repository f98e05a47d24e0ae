"""Saliency for a network from elsewhere. Neither method leaves a hook, a gradient or any change in it."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from histoaudit.attribution.guided_gradcam import Relus, explained_class
from histoaudit.core.errors import InputError
from histoaudit.core.schema import suggest
from histoaudit.imaging.arrays import RGB
from histoaudit.models.given_scorer import GivenScorer
from histoaudit.models.passes import batch_size, in_batches, is_accelerator

OCCLUSION_CELLS = 7  # along each side


class GradCamAtLayer:
    """One forward pass and two backward ones: a plain one to the layer, and a guided one to the input."""

    def __init__(self, scorer: GivenScorer) -> None:
        network, name = scorer.network.run, scorer.card.layer
        layers = dict(network.named_modules()) if isinstance(network, nn.Module) else {}
        if name not in layers or isinstance(network, torch.jit.ScriptModule):
            remedy = suggest(name, layers, "name one of its named_modules(), or remove 'layer' to use occlusion.")
            raise InputError(f"The model has no layer '{name}' that can be watched; {remedy}", "unknown_layer")
        self._scorer, self._layer = scorer, layers[name]

    def __call__(self, pixels: RGB | Tensor, positive: bool | None = None) -> tuple[Tensor, Tensor]:
        size = self._scorer.batch_size or len(pixels)
        parts = [self._in_one_pass(pixels[start : start + size], positive) for start in range(0, len(pixels), size)]
        maps, classes = zip(*parts, strict=True)
        return torch.cat(maps), torch.cat(classes)

    def _in_one_pass(self, pixels: RGB | Tensor, positive: bool | None) -> tuple[Tensor, Tensor]:
        inputs, seen = self._scorer.inputs(pixels).requires_grad_(), list[Tensor]()

        def watch(module: nn.Module, given: object, output: object) -> Tensor:
            if not isinstance(output, Tensor) or output.ndim != 4 or not output.requires_grad:
                raise InputError(
                    f"The layer '{self._scorer.card.layer}' gives no map of features with a gradient. Name a "
                    "convolutional stage, or remove 'layer' to use occlusion.",
                    "unknown_layer",
                )
            seen.append(output)
            return output.clone()  # which an in-place ReLU may change

        with torch.enable_grad(), self._layer.register_forward_hook(watch), Relus() as relus:
            logits = self._scorer.logits(inputs)
        if not seen or not logits.requires_grad:
            raise InputError("No gradient reaches the score from 'layer'. Remove it to use occlusion.", "unknown_layer")
        explains_positive, sign = explained_class(logits, positive, self._scorer.card.threshold_logit)
        (gradient,) = torch.autograd.grad(logits, seen[-1], sign, retain_graph=True, materialize_grads=True)
        cam = (gradient.mean(dim=(2, 3), keepdim=True) * seen[-1].detach()).sum(dim=1, keepdim=True).relu_()
        cam = cam[: len(inputs)]  # the rest fills a batch of fixed size
        relus.guide()
        (guided,) = torch.autograd.grad(logits, inputs, sign)
        return guided * functional.interpolate(cam, inputs.shape[2:], mode="bilinear"), explains_positive


class Occlusion:
    """How far the explained class's logit falls when a square of the tile is painted in the tile's mean colour."""

    def __init__(self, scorer: GivenScorer) -> None:
        self._scorer = scorer

    @torch.inference_mode()
    def __call__(self, pixels: RGB | Tensor, positive: bool | None = None) -> tuple[Tensor, Tensor]:
        inputs = self._scorer.inputs(pixels)
        logits, side = self._scorer.logits(inputs), inputs.shape[2]
        explains_positive, sign = explained_class(logits, positive, self._scorer.card.threshold_logit)
        cell_of = torch.arange(side, device=inputs.device) * OCCLUSION_CELLS // side
        numbers = (cell_of[:, None] * OCCLUSION_CELLS + cell_of)[None, None]
        paint = inputs.mean(dim=(2, 3), keepdim=True)
        tile, cell = torch.tensor(
            list(itertools.product(range(len(inputs)), range(OCCLUSION_CELLS**2))), device=inputs.device
        ).T
        # On a GPU, the caller has found how many fit in memory.
        size = len(inputs) if is_accelerator(inputs.device) else batch_size(side, inputs.device)
        occluded = [
            self._scorer.logits(
                torch.where(numbers == cell[rows, None, None, None], paint[tile[rows]], inputs[tile[rows]])
            )
            for rows in map(list, in_batches(range(len(tile)), size))
        ]
        falls = (logits[tile] - torch.cat(occluded)) * sign[tile]
        cells = falls.relu().view(-1, 1, OCCLUSION_CELLS, OCCLUSION_CELLS)
        return functional.interpolate(cells, (side, side), mode="bilinear"), explains_positive


def explainer_for(scorer: GivenScorer) -> GradCamAtLayer | Occlusion:
    return GradCamAtLayer(scorer) if scorer.card.layer else Occlusion(scorer)

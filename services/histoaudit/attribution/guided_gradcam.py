"""Guided Grad-CAM (Selvaraju et al., ICCV 2017) in one forward and one backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from histoaudit.imaging.arrays import RGB
from histoaudit.models.networks import Scorer, as_input

CLAMP_SD = 3
RELUS = (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)


class GuidedGradCam:
    """At the last convolutional stage."""

    def __init__(self, scorer: Scorer) -> None:
        self._network, self._device = scorer.network, scorer.device

    def __call__(self, pixels: RGB | Tensor, positive: bool | None = None) -> tuple[Tensor, Tensor]:
        """Signed maps as (tiles, 3, height, width), and whether each explains the positive class.

        `positive=None` explains each tile's predicted class. The negative class negates the logit.
        """
        network, inputs = self._network, as_input(pixels, self._device).requires_grad_()
        with torch.enable_grad(), Relus() as relus:
            features = network.stages(network.stem(inputs))
        relus.guide()
        explains_positive, sign = explained_class(network.head(features.detach())[:, 0], positive)
        # Behind average pooling, a feature's gradient is its weight in the head over the pooled area. The division
        # comes last, since half precision would round such small gradients away.
        weights, area = (sign[:, None] * network.head_weight)[..., None, None], features[0, 0].numel()
        (guided,) = torch.autograd.grad(features, inputs, weights.to(features.dtype).expand_as(features))
        cam = (features.detach() * weights).sum(dim=1, keepdim=True).relu_() / area**2
        return guided * functional.interpolate(cam, inputs.shape[2:], mode="bilinear"), explains_positive


class Relus(TorchFunctionMode):
    """Finds every ReLU that runs, whether it is a module, a function or in place."""

    def __init__(self) -> None:
        super().__init__()
        self._outputs: list[torch.autograd.graph.Node] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in RELUS and result.grad_fn is not None:
            self._outputs.append(result.grad_fn)
        return result

    def guide(self) -> None:
        """From now on they pass only positive gradients."""
        for output in self._outputs:
            output.register_prehook(lambda gradients: (gradients[0].relu(),))


def explained_class(logits: Tensor, positive: bool | None, threshold: float = 0) -> tuple[Tensor, Tensor]:
    """Whether each tile's map is of the positive class, and the sign of its logit for that."""
    is_positive = logits >= threshold if positive is None else torch.full_like(logits, positive, dtype=torch.bool)
    return is_positive, torch.where(is_positive, 1.0, -1.0)


def to_saliency(maps: Tensor) -> Tensor:
    """The paper's steps: absolute value, channel mean, clamp at 3 SD, scale to 0..1. A flat map gives zeros."""
    strength = maps.abs().mean(dim=1)
    sd, mean = torch.std_mean(strength, dim=(1, 2), correction=0, keepdim=True)
    clamped = strength.clamp(mean - CLAMP_SD * sd, mean + CLAMP_SD * sd)
    clamped -= clamped.amin(dim=(1, 2), keepdim=True)
    spread = clamped.amax(dim=(1, 2), keepdim=True)
    return clamped / torch.where(spread > 0, spread, 1.0)


def to_bytes(saliency: Tensor) -> Tensor:
    """Level n stands for n/256 and up, so that 'at least 0.5' is exactly 'at least 128'."""
    return (saliency * 256).floor().clamp(max=255).to(torch.uint8)

"""Guided Grad-CAM (Selvaraju et al., ICCV 2017) in one forward and one backward pass."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from histoaudit.models.networks import Scorer

CLAMP_SD = 3


class GuidedGradCam:
    """Explains a copy of the scorer, at the last convolutional stage."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = copy.deepcopy(scorer)
        for module in self._scorer.modules():
            if isinstance(module, nn.ReLU):
                module.register_forward_hook(_pass_only_positive_gradients)

    def __call__(self, inputs: Tensor, positive: bool | None = None) -> tuple[Tensor, Tensor]:
        """Signed maps shaped like `inputs`, and whether each explains the positive class.

        `positive=None` explains each tile's predicted class. The negative class negates the logit.
        """
        inputs = inputs.detach().requires_grad_()
        with torch.enable_grad():
            features = self._scorer.trunk(inputs)
            logits = self._scorer.logits_of(features)
        explains_positive, sign = explained_class(logits, positive)
        (guided,) = torch.autograd.grad(logits, inputs, sign)
        # Behind average pooling, a feature's gradient is its weight in the head over the pooled area.
        channel_weights = self._scorer.head.weight[0] / features[0, 0].numel()
        cam = torch.einsum("nchw,c,n->nhw", features.detach(), channel_weights, sign).relu_()
        return guided * interpolate(cam[:, None], inputs.shape[2:], mode="bilinear"), explains_positive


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


def _pass_only_positive_gradients(module: nn.Module, inputs: object, output: Tensor) -> None:
    output.register_hook(torch.relu)

"""Saliency maps of stored tiles."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histoaudit.attribution.guided_gradcam import GuidedGradCam, to_bytes, to_saliency
from histoaudit.models.feeding import Load
from histoaudit.models.passes import Pass, batch_size, first_that_agrees, in_half_precision

MAX_RELATIVE_ERROR = 0.05  # L2, over the checked maps

Explainer = Callable[[Tensor, bool | None], tuple[Tensor, Tensor]]  # signed maps, and which are of the positive class
Maps = tuple[NDArray[np.uint8], NDArray[np.bool_]]


def explaining_pass(
    explainer: Explainer, load: Load, tiles: int, size_px: int, positive: bool | None, device: torch.device
) -> Pass[Maps]:
    """Only a network that was trained here runs on several threads at once, or in half precision."""
    is_ours = isinstance(explainer, GuidedGradCam)

    def by(name: str, explain: Explainer) -> Pass[Maps]:
        def run(pixels: Tensor, _: int) -> Maps:
            signed, classes = explain(pixels, positive)
            return to_bytes(to_saliency(signed)).contiguous().cpu().numpy(), classes.cpu().numpy()

        return Pass(name, load, run, device, batch_size(size_px, device, is_ours), is_thread_safe=is_ours)

    exact, half = by("fp32", explainer), by("fp16", in_half_precision(explainer, device))
    return first_that_agrees([half], exact, tiles, maps_agree) if is_ours else exact


def maps_agree(quick: list[Maps], exact: list[Maps]) -> bool:
    found, expected = (np.concatenate([maps for maps, _ in each], dtype=np.float32) for each in (quick, exact))
    return bool(np.linalg.norm(found - expected) <= MAX_RELATIVE_ERROR * np.linalg.norm(expected))

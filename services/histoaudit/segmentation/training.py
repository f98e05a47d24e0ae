"""From examples to a light segmenter's file."""

from collections.abc import Sequence

import safetensors.torch

from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import LightRecipe, SegmenterCard
from histoaudit.core.progress import OnProgress
from histoaudit.core.recipes import DEFAULT_REFERENCE
from histoaudit.core.settings import Settings
from histoaudit.imaging.nuclei import Example
from histoaudit.imaging.reference import to_stains
from histoaudit.models.device import on_device
from histoaudit.models.light_net import LightNet
from histoaudit.models.segmenter_files import save_segmenter
from histoaudit.segmentation.crops import Crops
from histoaudit.segmentation.fit import CROP_PX, fit


def train_light(
    examples: Sequence[Example],
    types: Sequence[str],
    backbone: bytes | None,
    recipe: LightRecipe,
    notice: str,
    settings: Settings,
    on_progress: OnProgress,
) -> tuple[bytes, SegmenterCard]:
    if not (nuclei := sum(len(each.nuclei) for each in examples)):
        raise InputError("The examples hold no nucleus. Check their masks, or the teacher.", "no_masks")
    card = SegmenterCard(
        architecture="light",
        mpp=recipe.mpp,
        outputs=tuple(types),
        notice=notice,
        training={"images": len(examples), "nuclei": nuclei, "steps": recipe.steps, "seed": recipe.seed},
    )
    network = LightNet(len(types), safetensors.torch.load(backbone) if backbone else None, recipe.seed)
    crops = Crops(examples, recipe.mpp, CROP_PX, to_stains(DEFAULT_REFERENCE))
    on_device(
        settings.device,
        settings.threads,
        lambda device: fit(network, crops, recipe.steps, recipe.seed, device, on_progress),
    )
    return save_segmenter(network.state_dict(), card), card

"""Trains the light network with HoVer-Net's losses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from histoaudit.core.errors import InputError
from histoaudit.core.parallel import map_ahead
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.models.light_net import LightNet
from histoaudit.models.networks import as_pixels
from histoaudit.segmentation.crops import Batch, Crops

BATCH_CROPS, CROP_PX = 6, 128
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.05
WARM_UP_SHARE = 0.05
OFFSET_WEIGHT, SLOPE_WEIGHT, TYPE_WEIGHT = 6.0, 10.0, 0.5  # chosen on six of CoNSeP's training images, held out


def fit(
    network: LightNet,
    crops: Crops,
    steps: int,
    seed: int,
    device: torch.device,
    on_progress: OnProgress = ignore_progress,
) -> None:
    """The rate falls to nothing, so the last weights are kept and no image has to be held out."""
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (WARM_UP_SHARE * steps), 1 - step / steps)
    )
    # Twice as fast where the processor has bfloat16, and many times slower where it has not.
    in_bfloat16 = (
        torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    )

    def batch_of(step: int) -> Batch:
        return crops.batch(BATCH_CROPS, np.random.default_rng([seed, step]))

    with ThreadPoolExecutor(1, "histoaudit-crops") as pool:
        for step, batch in enumerate(map_ahead(pool, batch_of, range(steps), ahead=2)):
            on_progress(step, steps)
            optimiser.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, in_bfloat16):
                heads = network(as_pixels(batch.pixels, device))
            _loss(heads, *(torch.from_numpy(part).to(device) for part in batch[1:])).backward()
            optimiser.step()
            schedule.step()
    if not all(value.isfinite().all() for value in network.parameters()):
        raise InputError("Training diverged. Check the masks, or try another seed.", "diverged")


def _loss(heads: dict[str, Tensor], known: Tensor, nuclear: Tensor, offsets: Tensor, types: Tensor) -> Tensor:
    known, nuclear = known.float(), nuclear.float()
    evidence = heads["np"][:, 1] - heads["np"][:, 0]
    error = heads["hv"] - offsets
    loss = binary_cross_entropy_with_logits(evidence, nuclear, known) + _dice_loss(evidence.sigmoid() * known, nuclear)
    loss += OFFSET_WEIGHT * (error.square() * known[:, None]).mean()
    for plane, axis in ((error[:, 0], 2), (error[:, 1], 1)):
        loss += SLOPE_WEIGHT * _slope_loss(plane, nuclear, axis)
    if "tp" in heads and (typed := types > 0).any():
        # Only where the type is known: an untyped nucleus still teaches the other heads.
        logits, truth = heads["tp"][:, 1:].permute(0, 2, 3, 1)[typed], types[typed].long() - 1
        chosen = (truth[:, None] == torch.arange(logits.shape[1], device=truth.device)).float()
        loss += TYPE_WEIGHT * (cross_entropy(logits, chosen) + _dice_loss(logits.softmax(dim=1), chosen, over=0).mean())
    return loss


def _dice_loss(predicted: Tensor, truth: Tensor, over: int | None = None) -> Tensor:
    return 1 - (2 * (predicted * truth).sum(over) + 1) / (predicted.sum(over) + truth.sum(over) + 1)


def _slope_loss(error: Tensor, nuclear: Tensor, axis: int) -> Tensor:
    """The post-processing reads the offsets' slopes, so their error inside nuclei counts too."""
    length = error.shape[axis] - 2
    slope = (error.narrow(axis, 2, length) - error.narrow(axis, 0, length)) / 2
    return (slope.square() * nuclear.narrow(axis, 1, length)).sum() / (nuclear.sum() + 1)

"""The paper's training recipe: flips, class-balanced sampling, Adam, and the weights that validate best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from histoaudit.core.errors import InputError
from histoaudit.core.model_card import Validation
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.core.recipes import Selection
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.batches import EncodedImages, in_order, stream_batches
from histoaudit.models.networks import Scorer, Weights, as_input, new_network
from histoaudit.training.state import Checkpoints, Fitted, TrainingState


@dataclass(frozen=True)
class LabelledTiles:
    images: EncodedImages
    labels: NDArray[np.bool_]
    size_px: int
    slides: NDArray[Any] | None = None


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    validate_every_batches: int
    select: Selection = "loss"


def fit(
    architecture: str,
    backbone: Weights | None,
    training: LabelledTiles,
    validation: LabelledTiles,
    schedule: Schedule,
    seed: int,
    device: torch.device,
    threads: int = 2,
    on_progress: OnProgress = ignore_progress,
    checkpoints: Checkpoints | None = None,
) -> Fitted:
    if len(np.unique(training.labels)) < 2:
        raise InputError("The training tiles hold one class only. Both are needed.", "one_class")
    network = new_network(architecture, backbone, torch.Generator().manual_seed(seed))
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.Adam(network.parameters(), lr=schedule.learning_rate, fused=True)
    sampling_rng, flip_rng = np.random.default_rng(seed).spawn(2)
    batches = balanced_batches(training.labels, schedule, sampling_rng)
    steps_per_epoch = len(batches) // schedule.epochs
    flips = flip_rng.integers(2, size=(*batches.shape, 2)).astype(bool)
    state = TrainingState(network, optimiser, checkpoints)
    pixels = stream_batches(training.images, (rows.tolist() for rows in batches[state.rounds_done :]), threads)
    for done, tiles in zip(state.rounds(len(batches), on_progress), pixels, strict=True):
        optimiser.zero_grad()
        logits = network(as_input(flipped(tiles, flips[done]), device))[:, 0]
        binary_cross_entropy_with_logits(logits, _targets(training.labels[batches[done]], device)).backward()
        optimiser.step()
        if (step := done + 1) % schedule.validate_every_batches == 0 or step % steps_per_epoch == 0:
            state.validated(_validate(network, validation, step, schedule.select, device, threads))
    return state.fitted()


def balanced_batches(labels: NDArray[np.bool_], schedule: Schedule, rng: np.random.Generator) -> NDArray[np.int64]:
    """Rows drawn with replacement, inversely to their class's frequency: (steps, batch size).

    An epoch's partial batch is dropped unless it is the only one.
    """
    batch_size = min(schedule.batch_size, len(labels))
    chance = np.where(labels, 0.5 / labels.sum(), 0.5 / (~labels).sum())
    return rng.choice(len(labels), (schedule.epochs * (len(labels) // batch_size), batch_size), p=chance)


def flipped(tiles: RGB, flips: NDArray[np.bool_]) -> RGB:
    """`flips` says for each tile whether to flip it vertically, and whether horizontally."""
    for tile, (vertical, horizontal) in zip(tiles, np.where(flips, -1, 1), strict=True):
        # Whole pixels as items, which numpy reverses several times faster than runs of three bytes.
        pixels = tile.view("V3")
        pixels[:] = pixels[::vertical, ::horizontal].copy()
    return tiles


def _targets(labels: NDArray[np.bool_], device: torch.device) -> Tensor:
    return torch.tensor(labels, dtype=torch.float32, device=device)


@torch.no_grad()
def _validate(
    network: nn.Module, tiles: LabelledTiles, step: int, select: Selection, device: torch.device, threads: int
) -> Validation:
    scorer = Scorer(network, device)
    rows = in_order(len(tiles.labels), tiles.size_px, device.type == "cuda")
    batches: Iterator[RGB] = stream_batches(tiles.images, rows, threads)
    logits = torch.cat([scorer(as_input(batch, device)) for batch in batches])
    loss = binary_cross_entropy_with_logits(logits, _targets(tiles.labels, device)).item()
    if not math.isfinite(loss):
        raise InputError("Training diverged. Lower training.learning_rate.", "diverged")
    area = _slide_auroc(logits.cpu().numpy(), tiles) if select == "slide_auroc" else None
    return Validation(step=step, loss=loss, slide_auroc=area)


def _slide_auroc(logits: NDArray[Any], tiles: LabelledTiles) -> float:
    table = pd.DataFrame({"slide": tiles.slides, "label": tiles.labels, "score": logits})
    slides = table.groupby(["slide", "label"], as_index=False)["score"].median()
    positive, negative = slides["score"][slides["label"]], slides["score"][~slides["label"]]
    if positive.empty or negative.empty:
        raise InputError("Selecting by slide_auroc needs both classes among the validation slides.", "one_class")
    return float(np.sign(np.subtract.outer(positive.to_numpy(), negative.to_numpy())).mean(dtype=float) + 1) / 2

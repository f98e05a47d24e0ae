"""The paper's training recipe: flips, class-balanced sampling, Adam, and the weights that validate best."""

import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from histoaudit.core.errors import InputError
from histoaudit.core.model_card import Validation
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.core.recipes import Selection
from histoaudit.imaging.codec import decode
from histoaudit.models import passes
from histoaudit.models.feeding import EncodedImages, decoded_on_host, prefetched
from histoaudit.models.networks import Scorer, Weights, new_network
from histoaudit.training.state import Checkpoints, Fitted, TrainingState
from histoaudit.training.steps import Learner, quickest_load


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
    learner = Learner(network, schedule.learning_rate, device)
    state = TrainingState(network, learner.optimiser, checkpoints)
    batches, flips = drawn_steps(training.labels, schedule, seed)
    steps_per_epoch = len(batches) // schedule.epochs
    load = quickest_load(training.images, decode, device)
    with closing(prefetched(load, (rows.tolist() for rows in batches[state.rounds_done :]), device, threads)) as pixels:
        for done, tiles in zip(state.rounds(len(batches), on_progress), pixels, strict=True):
            learner.step(tiles, training.labels[batches[done]], flips[done])
            if (step := done + 1) % schedule.validate_every_batches == 0 or step % steps_per_epoch == 0:
                state.validated(_validate(network, validation, step, schedule.select, device))
    return state.fitted()


def drawn_steps(
    labels: NDArray[np.bool_], schedule: Schedule, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each step's rows, and how each of them is flipped."""
    sampling_rng, flip_rng = np.random.default_rng(seed).spawn(2)
    batches = balanced_batches(labels, schedule, sampling_rng)
    return batches, flip_rng.integers(2, size=(*batches.shape, 2)).astype(bool)


def balanced_batches(labels: NDArray[np.bool_], schedule: Schedule, rng: np.random.Generator) -> NDArray[np.int64]:
    """Rows drawn with replacement, inversely to their class's frequency: (steps, batch size).

    An epoch's partial batch is dropped unless it is the only one.
    """
    batch_size = min(schedule.batch_size, len(labels))
    chance = np.where(labels, 0.5 / labels.sum(), 0.5 / (~labels).sum())
    return rng.choice(len(labels), (schedule.epochs * (len(labels) // batch_size), batch_size), p=chance)


@torch.no_grad()
def _validate(
    network: nn.Module, tiles: LabelledTiles, step: int, select: Selection, device: torch.device
) -> Validation:
    scorer = Scorer(network, device)
    load, size = decoded_on_host(tiles.images, decode, device), passes.batch_size(tiles.size_px, device, True)
    scoring = passes.Pass("fp32", load, lambda pixels, _: scorer.score(pixels), device, size, is_thread_safe=True)
    logits = torch.cat(list(scoring.over(range(len(tiles.labels)))))
    loss = binary_cross_entropy_with_logits(logits, logits.new_tensor(tiles.labels)).item()
    # The weights too, since oneDNN's ReLU makes 0 of a NaN.
    if not math.isfinite(loss) or not all(each.isfinite().all() for each in network.state_dict().values()):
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

"""Trains a head on bags of features: class-balanced batches, AdamW, and the epoch that validates best."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from histoaudit.core.encoder_card import HeadRecipe
from histoaudit.core.errors import InputError
from histoaudit.core.model_card import Validation
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.models.heads import Head, new_head
from histoaudit.training.fit import Schedule, balanced_batches
from histoaudit.training.state import Checkpoints, Fitted, TrainingState

WEIGHT_DECAY = 0.01
MAX_STEPS_PER_EPOCH = 1000  # a million single tiles are not worth a million steps
VALIDATION_TILES = 1 << 16


@dataclass(frozen=True)
class LabelledBags:
    features: Tensor  # bag after bag
    sizes: NDArray[np.intp]
    labels: NDArray[np.bool_]

    @cached_property
    def _starts(self) -> NDArray[np.intp]:
        return np.cumsum(self.sizes) - self.sizes

    def losses(self, head: Head, bags: NDArray[np.intp], device: torch.device) -> Tensor:
        sizes = self.sizes[bags]
        rows = np.arange(sizes.sum()) + np.repeat(self._starts[bags] - (np.cumsum(sizes) - sizes), sizes)
        logits = head(self.features[rows].to(device), torch.from_numpy(sizes).to(device)).bags
        return binary_cross_entropy_with_logits(logits, logits.new_tensor(self.labels[bags]), reduction="none")


def fit_head(
    kind: str,
    training: LabelledBags,
    validation: LabelledBags,
    recipe: HeadRecipe,
    seed: int,
    device: torch.device,
    on_progress: OnProgress = ignore_progress,
    checkpoints: Checkpoints | None = None,
) -> Fitted:
    if len(np.unique(training.labels)) < 2:
        raise InputError("The training bags hold one class only. Both are needed.", "one_class")
    head = new_head(kind, training.features, torch.Generator().manual_seed(seed)).to(device)
    optimiser = torch.optim.AdamW(head.parameters(), recipe.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    rng, one_epoch = np.random.default_rng(seed), Schedule(1, recipe.batch_size, recipe.learning_rate, 1)
    state = TrainingState(head, optimiser, checkpoints)
    epochs = (balanced_batches(training.labels, one_epoch, rng)[:MAX_STEPS_PER_EPOCH] for _ in range(recipe.epochs))
    left = itertools.islice(epochs, state.rounds_done, None)
    for done, batches in zip(state.rounds(recipe.epochs, on_progress), left, strict=True):
        for bags in batches:
            optimiser.zero_grad()
            training.losses(head, bags, device).mean().backward()
            optimiser.step()
        state.validated(Validation(step=(done + 1) * len(batches), loss=_balanced_loss(head, validation, device)))
    return state.fitted()


@torch.no_grad()
def _balanced_loss(head: Head, bags: LabelledBags, device: torch.device) -> float:
    """Each class weighs the same, as in training."""
    ends = np.flatnonzero(np.diff(np.cumsum(bags.sizes) // VALIDATION_TILES)) + 1
    losses = torch.cat([bags.losses(head, part, device) for part in np.split(np.arange(len(bags.sizes)), ends)])
    loss = float(np.mean([losses.cpu().numpy()[bags.labels == label].mean() for label in np.unique(bags.labels)]))
    if not math.isfinite(loss):
        raise InputError("Training diverged. Lower the model's training.learning_rate.", "diverged")
    return loss

"""Trains a head on bags of features: class-balanced batches, AdamW, and the epoch that validates best."""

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
from histoaudit.training.fit import Fitted, Schedule, balanced_batches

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
) -> Fitted:
    if len(np.unique(training.labels)) < 2:
        raise InputError("The training bags hold one class only. Both are needed.", "one_class")
    head = new_head(kind, training.features, torch.Generator().manual_seed(seed)).to(device)
    optimiser = torch.optim.AdamW(head.parameters(), recipe.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    rng, one_epoch = np.random.default_rng(seed), Schedule(1, recipe.batch_size, recipe.learning_rate, 1)
    validations: list[Validation] = []
    best: Fitted | None = None
    steps = 0
    for epoch in range(recipe.epochs):
        on_progress(epoch, recipe.epochs)
        for bags in balanced_batches(training.labels, one_epoch, rng)[:MAX_STEPS_PER_EPOCH]:
            optimiser.zero_grad()
            training.losses(head, bags, device).mean().backward()
            optimiser.step()
            steps += 1
        validations.append(Validation(step=steps, loss=_balanced_loss(head, validation, device)))
        if best is None or validations[-1].merit > best.selected.merit:
            weights = {name: value.to("cpu", copy=True) for name, value in head.state_dict().items()}
            best = Fitted(weights, validations[-1], validations)
    assert best is not None
    return best


@torch.no_grad()
def _balanced_loss(head: Head, bags: LabelledBags, device: torch.device) -> float:
    """Each class weighs the same, as in training."""
    ends = np.flatnonzero(np.diff(np.cumsum(bags.sizes) // VALIDATION_TILES)) + 1
    losses = torch.cat([bags.losses(head, part, device) for part in np.split(np.arange(len(bags.sizes)), ends)])
    loss = float(np.mean([losses.cpu().numpy()[bags.labels == label].mean() for label in np.unique(bags.labels)]))
    if not math.isfinite(loss):
        raise InputError("Training diverged. Lower the model's training.learning_rate.", "diverged")
    return loss

"""Heads that turn a bag of features into one logit."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from histoaudit.core.errors import InputError

HIDDEN_WIDTH, ATTENTION_WIDTH = 128, 64
MIN_SPREAD, MIN_SHARE_OF_MEAN_SPREAD = 1e-6, 0.5


class BagScores(NamedTuple):
    bags: Tensor
    tiles: Tensor  # what each would score alone
    attention: Tensor  # sums to 1 in each bag; NaN for a head that has none


class BagScorer(Protocol):
    def __call__(self, features: Tensor, sizes: Tensor) -> BagScores:
        """`features` holds the tiles of one bag after another, and `sizes` how many each has."""


class Head(nn.Module):
    """A bag's logit is the mean of its tiles' logits: plain, or weighted by gated attention (Ilse et al., 2018)."""

    centre: Tensor
    spread: Tensor

    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.attends = kind == "attention"
        if self.attends:
            self.embed = nn.Linear(width, HIDDEN_WIDTH)
            self.content, self.gate = (nn.Linear(HIDDEN_WIDTH, ATTENTION_WIDTH) for _ in range(2))
            self.attend = nn.Linear(ATTENTION_WIDTH, 1)
        self.classify = nn.Linear(HIDDEN_WIDTH if self.attends else width, 1)

    def forward(self, features: Tensor, sizes: Tensor) -> BagScores:
        if features.shape[1] != len(self.centre):
            raise InputError(
                f"The head takes {len(self.centre)} features a tile, but these tiles have {features.shape[1]}. "
                "Use the encoder that it was trained with.",
                "wrong_features",
            )
        hidden = (features - self.centre) / self.spread
        if self.attends:
            hidden = self.embed(hidden).relu()
            interest = self.attend(self.content(hidden).tanh() * self.gate(hidden).sigmoid())[:, 0]
            weights = (interest - _by_bag(interest.detach(), "max", sizes).repeat_interleave(sizes)).exp()
        else:
            weights = features.new_ones(len(features))
        weights = weights / _by_bag(weights, "sum", sizes).repeat_interleave(sizes)
        logits = self.classify(hidden)[:, 0]
        shown = weights if self.attends else torch.full_like(weights, math.nan)
        return BagScores(_by_bag(weights * logits, "sum", sizes), logits, shown)


def _by_bag(values: Tensor, how: str, sizes: Tensor) -> Tensor:
    return torch.segment_reduce(values, how, lengths=sizes)


def new_head(kind: str, features: Tensor, generator: torch.Generator) -> Head:
    """It standardises features as those that it is about to learn from."""
    with torch.device("meta"):  # so that nothing draws on torch's global generator
        head = Head(kind, features.shape[1])
    head.to_empty(device="cpu")
    for layer in head.children():
        bound = 1 / math.sqrt(layer.get_parameter("weight").shape[1])
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -bound, bound, generator=generator)
    # Or the first scores would be a random reading of the features, which few steps do not undo.
    nn.init.zeros_(head.classify.weight)
    spread, head.centre = torch.std_mean(features, dim=0, correction=0)
    # A feature that is nearly constant here would otherwise swamp the rest in a cohort where it is not.
    head.spread = spread.clamp(min=max(MIN_SPREAD, MIN_SHARE_OF_MEAN_SPREAD * spread.mean().item()))
    return head


def trained_head(kind: str, weights: dict[str, Tensor]) -> Head:
    with torch.device("meta"):
        head = Head(kind, len(weights["centre"]))
    head.load_state_dict(weights, assign=True)
    return head.eval()

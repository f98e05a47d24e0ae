"""Scores bags with a head from elsewhere, as its card says."""

import math

import numpy as np
import torch
from torch import Tensor

from histoaudit.core.errors import InputError
from histoaudit.core.model_card import GivenCard
from histoaudit.models.given import Network, as_users_fault
from histoaudit.models.given_scorer import GivenScorer, agree
from histoaudit.models.heads import BagScores

PROBE_BAG_TILES = (16, 5, 1)


class GivenHead(GivenScorer):
    def __call__(self, features: Tensor, sizes: Tensor) -> BagScores:
        """Nothing says that it scores tiles one by one, so each tile gets its bag's score."""
        logits, attention = (
            torch.cat(each) for each in zip(*map(self._bag, features.split(sizes.tolist())), strict=True)
        )
        return BagScores(logits, logits.repeat_interleave(sizes), attention)

    def _bag(self, features: Tensor) -> tuple[Tensor, Tensor]:
        assert self.card.bags is not None
        inputs = (features[None] if self.card.bags.batch_axis else features).clone()  # which it may change
        with as_users_fault(f"failed on a bag of shape {tuple(inputs.shape)}; check 'batch_axis' and the features"):
            output = self.network.run(inputs)
        score, *others = output if isinstance(output, tuple | list) and output else [output]
        attention = features.new_full((len(features),), math.nan)
        if len(others) == 1 and isinstance(others[0], Tensor) and others[0].numel() == len(features):
            weights = others[0].flatten().to(features)
            attention = weights if (weights >= 0).all() and abs(weights.sum() - 1) < 1e-3 else weights.softmax(0)
        return self._log_odds(self._table(score, 1)).float(), attention

    @torch.inference_mode()
    def probe(self) -> tuple[float, ...]:
        """Its scores of some fixed bags, which must not depend on chance. The legacy generator never changes."""
        assert self.card.bags is not None
        drawn = np.random.RandomState(0).rand(sum(PROBE_BAG_TILES), self.card.bags.width)
        features, sizes = torch.tensor(drawn, dtype=torch.float32, device=self.device), torch.tensor(PROBE_BAG_TILES)
        first, second = (self(features, sizes.to(self.device)).bags.tolist() for _ in range(2))
        if not agree(first, second):
            raise InputError(
                "The head gives one bag different scores from call to call. Export it in evaluation mode "
                "(model.eval()), without sampling of tiles.",
                "bad_model",
            )
        return tuple(float(f"{score:.5g}") for score in first)


def given_scorer(network: Network, card: GivenCard, device: torch.device) -> GivenScorer:
    return (GivenHead if card.bags else GivenScorer)(network, card, device)

"""Scores tiles with a model from elsewhere, as its card says: one log-odds for each."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from histoaudit.core.errors import InputError
from histoaudit.core.model_card import GivenCard
from histoaudit.imaging.arrays import RGB
from histoaudit.models.frozen import FrozenNetwork
from histoaudit.models.given import Network, Run, as_users_fault, quicker_form
from histoaudit.models.networks import as_pixels

PROBE_CELLS = (4, 16, 64)
PROBE_TOLERANCE = 2e-3  # of a logit, or of its size; devices and batch sizes round differently
QUICK_TOLERANCE = 1e-4
SMALLEST_PROBABILITY, SMALLEST_GAP_TO_ONE = 1e-38, 2.0**-25  # just past what float32 tells from 0 and from 1
HAEMATOXYLIN_RGB, EOSIN_RGB = np.array([70, 40, 130]), np.array([235, 160, 200])


class GivenScorer:
    def __init__(self, network: Network, card: GivenCard, device: torch.device, quick: Run | None = None) -> None:
        self.network, self.card, self.device, self._quick = network, card, device, quick
        self.is_thread_safe = isinstance(quick, FrozenNetwork)  # a user's code may keep state between its layers
        self.batch_size = network.batch_size or card.source.batch_size  # the only one that it takes
        self.gives_logits = card.output != "probability"
        self._mean, self._std = (torch.tensor(each, device=device).view(3, 1, 1) for each in (card.mean, card.std))

    def score(self, pixels: RGB | Tensor) -> Tensor:
        return self.logits(self.inputs(pixels))

    def inputs(self, pixels: RGB | Tensor) -> Tensor:
        """Contiguous, since users' code calls `view`."""
        return (as_pixels(pixels, self.device).contiguous().div_(255) - self._mean).div_(self._std)

    def logits(self, inputs: Tensor) -> Tensor:
        if self._quick and not inputs.requires_grad:
            with suppress(InputError):  # it may fail in a branch that the probe did not take
                return self._logits_by(self._quick, inputs)
        return self._logits_by(self.network.run, inputs)

    def _logits_by(self, run: Run, inputs: Tensor) -> Tensor:
        size = self.batch_size or len(inputs)
        padded = torch.cat([inputs, inputs[:1].expand(-len(inputs) % size, -1, -1, -1)])  # a copy, which it may change
        remedy = "check 'size_px' and 'batch_size'" + ("" if inputs.is_cpu else ", or set HISTOAUDIT_DEVICE=cpu")
        with as_users_fault(f"failed on {size} tiles of {inputs.shape[2]} px; {remedy}"):
            outputs = [self._table(run(part), size) for part in padded.split(size)]
        return self._log_odds(torch.cat(outputs)[: len(inputs)]).float()

    @torch.inference_mode()
    def probe(self) -> tuple[float, ...]:
        """Its scores of some fixed tiles, which must not depend on chance or on the rest of the batch."""
        tiles = probe_tiles(self.card.size_px)
        together, alone = self.score(tiles).tolist(), [self.score(tile[None]).item() for tile in tiles]
        if not agree(together, alone):
            raise InputError(
                "The model gives one tile different scores from call to call, or in another batch. Export it in "
                "evaluation mode (model.eval()), without random augmentation.",
                "bad_model",
            )
        return tuple(float(f"{score:.5g}") for score in together)

    def quickened(self, probed: tuple[float, ...]) -> GivenScorer:
        """With a quicker form of its network, if there is one that gives the scores of `probe` too."""
        with suppress(InputError):
            with as_users_fault("could not be copied"):
                quick = quicker_form(self.network, self.card.source, self.device)
            # Saturated or constant scores would hide what the copy changes in a user's own code.
            if quick and (isinstance(quick, FrozenNetwork) or len(set(probed)) > 1):
                found = GivenScorer(replace(self.network, run=quick), self.card, self.device).probe()
                if np.allclose(found, probed, QUICK_TOLERANCE, QUICK_TOLERANCE):
                    return GivenScorer(self.network, self.card, self.device, quick)
        return self

    def _table(self, output: Any, tiles: int) -> Tensor:
        output, width = getattr(output, "logits", output), self.card.source.outputs
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"The model gives {found}, not one tensor of scores. Wrap it in a factory.", "bad_model")
        if output.numel() != tiles * width or (width > 1 and len(output) != tiles):
            raise InputError(
                f"The model gives an output of shape {tuple(output.shape)} for {tiles} tiles, not {width} for each. "
                "If it has several outputs, name the class of each, in order, under 'classes'.",
                "bad_model",
            )
        return output.reshape(tiles, width).double()

    def _log_odds(self, outputs: Tensor) -> Tensor:
        card = self.card
        if not outputs.isfinite().all():
            raise InputError("The model gave a score that is not a number. Check 'mean' and 'std'.", "not_a_number")
        own = outputs[:, card.positive_output]
        if card.output == "probability":
            if ((outputs < 0) | (outputs > 1 + 1e-6)).any():
                raise InputError(
                    "The model gave a score outside 0 to 1. If it is a logit, write 'output: logit'.", "bad_model"
                )
            own = log_odds(own)
        elif outputs.shape[1] > 1:
            own = own - outputs[:, torch.arange(outputs.shape[1]) != card.positive_output].logsumexp(dim=1)
        return -own if card.negated else own


def log_odds(probabilities: Tensor) -> Tensor:
    return probabilities.double().clamp(SMALLEST_PROBABILITY, 1 - SMALLEST_GAP_TO_ONE).logit()


def agree(first: Any, second: Any) -> bool:
    """Near 0 and 1 a probability's last digit is a wide step in log-odds, so close probabilities agree too."""
    one, other = (torch.tensor(each, dtype=torch.float64) for each in (first, second))
    close = torch.isclose(one, other, PROBE_TOLERANCE, PROBE_TOLERANCE)
    return bool((close | ((one.sigmoid() - other.sigmoid()).abs() < 1e-6)).all())


def probe_tiles(size_px: int) -> RGB:
    """Blotches in the stains' colours, from coarse to fine. The legacy generator's stream never changes."""
    rng = np.random.RandomState(0)
    fields = [Image.fromarray(rng.rand(cells, cells).astype(np.float32)) for cells in PROBE_CELLS]
    shares = np.stack([np.asarray(each.resize((size_px, size_px), Image.Resampling.NEAREST)) for each in fields])
    return np.asarray(EOSIN_RGB + shares[..., None] * (HAEMATOXYLIN_RGB - EOSIN_RGB), np.uint8)

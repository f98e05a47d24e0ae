"""A network's results for tiles, or for edited copies of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.imaging.arrays import RGB, Floats
from histoaudit.models.feeding import EncodedImages, Load, Rows, decoded_on_device, decoded_on_host, uploaded
from histoaudit.models.passes import Pass, batch_size, first_that_agrees, in_half_precision

MAX_LOGIT_ERROR = 0.05
MAX_ERROR_IN_SD = 0.05

Network = Callable[[Tensor], Tensor]  # from bytes, as (images, height, width, channels), to a row for each


@dataclass(frozen=True)
class Edit:
    names: tuple[str, ...]
    copies_of: Callable[[int], RGB]  # a tile's row; one copy for each name
    on_device: Callable[[Rows, torch.device], Tensor] | None = None  # nearly the same copies, tile after tile

    def __add__(self, other: "Edit") -> "Edit":
        def copies_of(row: int) -> RGB:
            return np.concatenate([self.copies_of(row), other.copies_of(row)])

        def on_device(rows: Rows, device: torch.device) -> Tensor:
            assert self.on_device is not None
            assert other.on_device is not None
            parts = self.on_device(rows, device), other.on_device(rows, device)
            return torch.cat([each.unflatten(0, (len(rows), -1)) for each in parts], dim=1).flatten(0, 1)

        return Edit(self.names + other.names, copies_of, on_device if self.on_device and other.on_device else None)


def as_stored(name: str, tiles: EncodedImages, decode: Callable[[bytes], RGB]) -> Edit:
    def on_device(rows: Rows, device: torch.device) -> Tensor:
        return (decoded_on_device(tiles, device) or decoded_on_host(tiles, decode, device))(rows)

    return Edit((name,), lambda row: decode(tiles[row])[None], on_device)


@dataclass(frozen=True)
class Runner:
    network: Network
    device: torch.device
    size_px: int
    is_thread_safe: bool = False
    gives_logits: bool = False  # for which a tolerance is stated, so that a GPU may be less exact

    def results(self, edit: Edit, tiles: int, on_progress: OnProgress = ignore_progress) -> Floats:
        """By tile, then by name."""
        parts, done = [], 0
        on_progress(done, tiles)
        for part in self.chosen_pass(edit, tiles).over(range(tiles)):
            parts.append(part)
            on_progress(done := done + len(part) // len(edit.names), tiles)
        return np.concatenate(parts).reshape(tiles, len(edit.names), *parts[0].shape[1:])

    def chosen_pass(self, edit: Edit, tiles: int) -> Pass[Floats]:
        def from_host(rows: Rows) -> Tensor:
            return uploaded([image for row in rows for image in edit.copies_of(row)], self.device)

        def by(name: str, load: Load, network: Network) -> Pass[Floats]:
            run = functools.partial(_outputs, network, len(edit.names) > 1)
            return Pass(name, load, run, self.device, size, len(edit.names), self.is_thread_safe)

        size = batch_size(self.size_px, self.device, self.is_thread_safe)
        exact, half = by("fp32", from_host, self.network), in_half_precision(self.network, self.device)
        quick = [by("fp16", from_host, half)]
        if on_device := edit.on_device:
            quick.insert(0, by("fp16, pixels made on the device", lambda rows: on_device(rows, self.device), half))
        return first_that_agrees(quick, exact, tiles, logits_agree) if self.gives_logits else exact


def logits_agree(quick: list[Floats], exact: list[Floats]) -> bool:
    found, expected = np.concatenate(quick), np.concatenate(exact)
    return bool(np.abs(found - expected).max() <= min(MAX_LOGIT_ERROR, MAX_ERROR_IN_SD * expected.std()))


@torch.inference_mode()
def _outputs(network: Network, may_repeat: bool, images: Tensor, at_a_time: int) -> Floats:
    """Edits often change nothing, as on a tile without ink, so on a CPU equal images go through once."""
    inverse: list[int] | slice = slice(None)
    if may_repeat and images.is_cpu:
        numbers: dict[bytes, int] = {}
        inverse = [numbers.setdefault(image.tobytes(), len(numbers)) for image in images.numpy()]
        images = images[torch.from_numpy(np.unique(inverse, return_index=True)[1])]
    return torch.cat([network(part) for part in images.split(at_a_time)]).cpu().numpy()[inverse]


def median_of(logits: list[Tensor]) -> Tensor:
    """Not a number wherever one of them is not finite."""
    ordered = torch.stack(logits).sort(dim=0).values
    median = (ordered[(len(logits) - 1) // 2] + ordered[len(logits) // 2]) / 2
    return median.where(ordered.isfinite().all(dim=0), torch.nan)

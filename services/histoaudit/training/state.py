"""A training under way: its best weights so far, and all that it needs to go on after an interruption."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from histoaudit.core.errors import CallCancelledError
from histoaudit.core.model_card import Validation
from histoaudit.core.progress import OnProgress
from histoaudit.models.networks import Weights

WORTH_SAVING_S = 10  # of work, when a training is cancelled


@dataclass(frozen=True)
class Fitted:
    weights: Weights
    selected: Validation
    validations: list[Validation]


@dataclass(frozen=True)
class Snapshot:
    """No generator's state is needed: a training draws its batches again from the seed."""

    rounds_done: int
    validations: list[Validation]
    tensors: Weights  # named "module/NAME", "best/NAME" and "optimiser/PARAMETER/NAME"


class Checkpoints(Protocol):
    every_s: float

    def load(self) -> Snapshot | None: ...
    def save(self, snapshot: Snapshot) -> None: ...


class TrainingState:
    """A round is a step or an epoch. Making one puts the last checkpoint into the module and the optimiser."""

    def __init__(self, module: nn.Module, optimiser: torch.optim.Optimizer, checkpoints: Checkpoints | None) -> None:
        self._module, self._optimiser, self._checkpoints = module, optimiser, checkpoints
        self.rounds_done = 0
        self._validations: list[Validation] = []
        self._best: Weights = {}
        if checkpoints and (snapshot := checkpoints.load()):
            self._restore(snapshot)
        self._saved_at, self._saved_rounds = time.monotonic(), self.rounds_done

    def rounds(self, total: int, on_progress: OnProgress) -> Iterator[int]:
        """The numbers of those that are left, from 0."""
        while self.rounds_done < total:
            try:
                on_progress(self.rounds_done, total)
            except CallCancelledError:
                self._save_if_due(WORTH_SAVING_S)
                raise
            self._save_if_due()
            yield self.rounds_done
            self.rounds_done += 1

    def validated(self, validation: Validation) -> None:
        self._validations.append(validation)
        if self._selected is validation:
            self._best = {name: value.to("cpu", copy=True) for name, value in self._module.state_dict().items()}

    def fitted(self) -> Fitted:
        return Fitted(self._best, self._selected, self._validations)

    @property
    def _selected(self) -> Validation:
        return max(self._validations, key=lambda each: each.merit)  # the first of equals

    def _save_if_due(self, at_most_s: float = float("inf")) -> None:
        if not self._checkpoints or self.rounds_done == self._saved_rounds:
            return
        if time.monotonic() - self._saved_at >= min(self._checkpoints.every_s, at_most_s):
            self._checkpoints.save(self._snapshot())
            self._saved_at, self._saved_rounds = time.monotonic(), self.rounds_done

    def _snapshot(self) -> Snapshot:
        groups = {"module": self._module.state_dict(), "best": self._best}
        groups |= {f"optimiser/{name}": self._optimiser.state[each] for name, each in self._module.named_parameters()}
        tensors = {
            f"{group}/{name}": value.cpu().contiguous() for group in groups for name, value in groups[group].items()
        }
        return Snapshot(self.rounds_done, list(self._validations), tensors)

    def _restore(self, snapshot: Snapshot) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for path, value in snapshot.tensors.items():
            group, _, name = path.rpartition("/")
            groups.setdefault(group, {})[name] = value
        self._module.load_state_dict(groups["module"])
        for name, parameter in self._module.named_parameters():
            # A fused optimiser walks plain memory, so its moments must be laid out as their parameter is.
            self._optimiser.state[parameter] = {
                moment: torch.empty_like(parameter).copy_(value)
                if value.ndim
                else value.to(parameter.device, copy=True)
                for moment, value in groups.get(f"optimiser/{name}", {}).items()
            }
        self._best, self._validations = groups.get("best", {}), list(snapshot.validations)
        self.rounds_done = snapshot.rounds_done

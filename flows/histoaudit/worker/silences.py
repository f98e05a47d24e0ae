"""Tells when the worker that has a run is lost."""

import time
from collections.abc import Hashable, Mapping


class Silences:
    """Counts only silence that this worker has witnessed, on its own clock.

    While the store is away nobody can give a sign of life, and another machine's clock may be minutes off.
    """

    def __init__(self, lost_after_s: float) -> None:
        self._lost_after_s = lost_after_s
        self._since: dict[tuple[str, Hashable], float] = {}

    def lost_among(self, last_signs: Mapping[str, Hashable]) -> list[str]:
        """`last_signs` has, for each run of another worker, something that changes while that worker lives."""
        now = time.monotonic()
        self._since = {each: self._since.get(each, now) for each in last_signs.items()}
        return [run for (run, _), since in self._since.items() if now - since >= self._lost_after_s]

    def start_over(self) -> None:
        self._since = {}

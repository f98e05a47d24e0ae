"""How long work says how far it has come."""

from collections.abc import Callable

# Called with (done, total). It may raise to stop work that nobody is waiting for.
OnProgress = Callable[[int, int], None]


def ignore_progress(done: int, total: int) -> None:
    pass


class Monitor:
    """Hears about each step of a run. This one stays silent; the command line draws bars."""

    def begin(self, step: str, parts: int) -> None:
        pass

    def advance(self, step: str, parts: float) -> None:
        pass

    def part(self, step: str) -> OnProgress:
        """Follows one of the step's parts. Call it with (1, 1) when the part is done."""
        shown = 0.0

        def on_progress(done: int, total: int) -> None:
            nonlocal shown
            if (share := done / max(total, 1)) > shown:
                self.advance(step, share - shown)
                shown = share

        return on_progress

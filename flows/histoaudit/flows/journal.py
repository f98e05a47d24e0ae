"""Which calls a run has made, over all its attempts."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from histoaudit.core.repair import repairing
from histoaudit.core.runs import Steps
from histoaudit.core.stages import Manifest, Outcome
from histoaudit.core.store import Store, digest_of

SUBJECT_DIGITS = 16


class Journal:
    def __init__(self) -> None:
        self.steps: dict[str, dict[str, str]] = defaultdict(dict)  # as in Steps
        self.calls: Counter[str] = Counter()  # "computed" and "reused", as if there had been one attempt
        self.computed: set[str] = set()
        self.remade: set[str] = set()  # computed after an earlier attempt had it
        self._counted: set[str] = set()
        self._checked: set[str] = set()

    def run[Result](self, store: Store, attempt: Callable[[], Result]) -> Result:
        """Repeats `attempt` while it meets damage that can be repaired."""

        def afresh() -> Result:
            self.calls.clear()
            self._counted.clear()
            return attempt()

        return repairing(afresh, lambda: self._check_all(store))

    def note(self, step: str, request: Any, outcome: Outcome, times: int) -> None:
        key = outcome.key
        if not outcome.reused:
            self.computed.add(key)
            if key in self.steps[step]:
                self.remade.add(key)
        self.calls["computed" if key in self.computed and key not in self._counted else "reused"] += times
        self._counted.add(key)
        self.steps[step][key] = digest_of(request.slide.path)[:SUBJECT_DIGITS] if hasattr(request, "slide") else ""

    def last_attempt(self) -> Steps:
        made = {step: {key: each[key] for key in each if key in self._counted} for step, each in self.steps.items()}
        return Steps(manifests=made)

    def _check_all(self, store: Store) -> None:
        """Reads each call's objects once. Those that are damaged get a note."""
        for key in {key for step in self.steps.values() for key in step} - self._checked:
            manifest = store.find_intact(key, Manifest)
            for each in manifest.objects.values() if manifest else ():
                store.is_intact(each)
            self._checked.add(key)

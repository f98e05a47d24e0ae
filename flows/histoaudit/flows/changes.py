"""Why a run computed what it did: each such call is set beside the most similar one that the last run made."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from histoaudit.core.runs import Steps
from histoaudit.core.stages import Manifest
from histoaudit.core.store import Store
from histoaudit.flows.journal import Journal

LOST, NEW = "the stored result was damaged or missing", "the last run had no such work"
NEW_SLIDE, NEW_VERSION = "the last run did not use the slide", "this version of histoaudit computes it differently"
CAUSE_BY_INPUT = {
    "slide": "the slide's files changed",
    "initial_weights": "the starting weights changed",
    **dict.fromkeys(("model", "head"), "the model is new"),
    "encoder": "the encoder is new",
    "segmenter": "the segmenter is new",
    **dict.fromkeys(("tiles", "bags"), "the tiles changed"),
    **dict.fromkeys(
        ("training_tiles", "validation_tiles", "training_bags", "validation_bags"),
        "the fold's tiles or labels changed",
    ),
    **dict.fromkeys(("edits", "masking", "explained_tiles", "embeddings"), "the evidence is new"),
    "slides": "the slides changed",
    "subtypes": "the subtypes changed",
}
NEW_SCORES = "the scores or their columns changed"  # the statistics name their other inputs freely
MOST_COMPARED = 8  # earlier calls for each input
MOST_CAUSES = 3


@dataclass(frozen=True)
class Change:
    """A step that computed something, though the run had been made before."""

    step: str
    computed: int
    total: int
    causes: dict[str, int]  # how many of its calls each one explains; they name no slide or patient

    def __str__(self) -> str:
        causes = Counter(self.causes).most_common()
        if len(causes) == 1:
            return f"{self.step}: {self.computed} of {self.total}, as {causes[0][0]}."
        told = [f"{count} as {cause}" for cause, count in causes[:MOST_CAUSES]]
        if others := sum(count for _, count in causes[MOST_CAUSES:]):
            told.append(f"{others} for other reasons")
        return f"{self.step}: {self.computed} of {self.total}; {'; '.join(told)}."


def changes_since(store: Store, earlier: Steps | None, journal: Journal) -> list[Change]:
    """Without an earlier run, only what was made anew has a cause worth telling."""
    changes = []
    for step, calls in journal.last_attempt().manifests.items():
        before = earlier.manifests.get(step, {}) if earlier else {}
        computed = [key for key in calls if key in (journal.computed if earlier else journal.remade)]
        if computed:
            replaced = _Replaced(store, {key: subject for key, subject in before.items() if key not in calls})
            causes = Counter(
                LOST if key in before or key in journal.remade else replaced.cause_of(key, calls[key])
                for key in computed
            )
            changes.append(Change(step, len(computed), len(calls), dict(causes)))
    return changes


class _Replaced:
    """A step's calls that the last run made and this one did not."""

    def __init__(self, store: Store, calls: Mapping[str, str]) -> None:
        self._store = store
        self._by_slide = {subject: key for key, subject in calls.items() if subject}
        self._by_digest = {store.slide_of(key): key for key in self._by_slide.values()}  # for one that has moved
        found = (store.find_intact(key, Manifest) for key, subject in calls.items() if not subject)
        self._manifests = list(filter(None, found))
        self._by_input: dict[tuple[str, str], list[Manifest]] = defaultdict(list)
        for manifest in self._manifests:
            for named in manifest.inputs.items():
                self._by_input[named].append(manifest)

    def cause_of(self, key: str, subject: str) -> str:
        same_slide = subject and (self._by_slide.get(subject) or self._by_digest.get(self._store.slide_of(key)))
        if subject and not same_slide:
            return NEW_SLIDE
        if (new := self._store.find_intact(key, Manifest)) is None:
            return LOST
        if same_slide:
            old = self._store.find_intact(same_slide, Manifest)
        else:
            alike = [each for named in new.inputs.items() for each in self._by_input[named][:MOST_COMPARED]]
            candidates = [*alike, *self._manifests[:MOST_COMPARED]]
            old = min(candidates, key=lambda each: _distance(each, new), default=None)
        return " and ".join(dict.fromkeys(_differences(old, new))) if old else NEW


def _distance(old: Manifest, new: Manifest) -> tuple[int, int]:
    inputs, parameters = _changed(old.inputs, new.inputs), _changed(old.parameters, new.parameters)
    return len(list(inputs)), len(list(parameters))


def _differences(old: Manifest, new: Manifest) -> Iterator[str]:
    if (old.stage, old.version) != (new.stage, new.version):
        yield NEW_VERSION if old.stage == new.stage else NEW
        return
    for name, before, after in _changed(old.parameters, new.parameters):
        is_plain = all(isinstance(each, int | float | str) and each != "" for each in (before, after))
        # A fold's seed is derived from the study's, and a claim's words are the user's own.
        is_told = is_plain and name != "seed" and not (isinstance(after, str) and "claim" in new.parameters)
        yield f"`{name}` went from {before} to {after}" if is_told else f"`{name}` changed"
    for name, *_ in _changed(old.inputs, new.inputs):
        yield CAUSE_BY_INPUT.get(name.rstrip("_0123456789"), NEW_SCORES)


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict) and name not in ("reference", "missing"):
            yield from _changed(before, after)
        elif before != after:
            yield name, before, after

"""Keeps a run's record in its store, from its start to its results."""

from contextlib import suppress
from pathlib import Path

from histoaudit.core.atlas import read_atlas
from histoaudit.core.errors import HistoauditError
from histoaudit.core.operations import now
from histoaudit.core.runs import KeptRun, Steps, finished_key, kept_runs, unfinished_key
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store

OWN_STORE = "store"


class RunKeeper:
    """Making one marks the run as unfinished."""

    def __init__(self, store: Store, place: str, study: Path, out: Path) -> None:
        is_own = Path(place).resolve() == (out / OWN_STORE).resolve()
        self._store, self._study, self._folder = store, str(study), "" if is_own else str(out.resolve())
        self._out, self._overwritten = out, ""
        with suppress(HistoauditError):  # the folder holds no run yet
            self._overwritten = finished_key(store, self._folder, read_atlas(out))
        self._unfinished = unfinished_key(store, self._folder, self._study)
        if not store.exists(self._unfinished):  # or else this goes on from an earlier start, which gc must spare
            store.put_json(KeptRun(study=self._study, folder=self._folder, at=now()), self._unfinished)

    def earlier_steps(self) -> Steps | None:
        """Of the run that the folder holds; or else of the last one into this folder, or of this study."""
        runs = [
            ((key == self._overwritten, run.folder == self._folder, run.at), run.steps)
            for key, run in kept_runs(self._store).items()
            if run and run.steps and (run.folder == self._folder or run.study == self._study)
        ]
        return self._store.find_intact(max(runs)[1], Steps) if runs else None

    def finish(self, result: Schema, steps: Steps) -> None:
        """Once its results are in the folder. The run whose results it has overwritten is forgotten."""
        store, key = self._store, finished_key(self._store, self._folder, read_atlas(self._out))
        made = {"result": store.put_json(result), "steps": store.put_json(steps)}
        store.put_json(KeptRun(study=self._study, folder=self._folder, at=now(), **made), key)
        for each in {self._overwritten, self._unfinished} - {"", key}:
            store.delete(each)

"""Python entry points. Each imports its heavy dependencies when it is called."""

from histoaudit.api.scores import audit_scores
from histoaudit.api.studies import Run, run_study
from histoaudit.api.tiles import TiledFile, tile_slides
from histoaudit.core.errors import HistoauditError, InputError

__all__ = ["HistoauditError", "InputError", "Run", "TiledFile", "audit_scores", "run_study", "tile_slides"]

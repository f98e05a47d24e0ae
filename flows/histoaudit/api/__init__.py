"""Python entry points. Each imports its heavy dependencies when it is called."""

from histoaudit.api.studies import Run, run_study
from histoaudit.api.tiles import TiledFile, tile_slides
from histoaudit.core.errors import HistoauditError, InputError

__all__ = ["HistoauditError", "InputError", "Run", "TiledFile", "run_study", "tile_slides"]

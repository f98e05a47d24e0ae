"""Lets whoever reads a stranger's study decide what the paths in it stand for."""

from contextvars import ContextVar
from pathlib import Path
from typing import Protocol


class Confinement(Protocol):
    """Each call raises InputError for a path that may not be named."""

    def file(self, typed: str, named_in: Path) -> Path: ...

    def slide(self, typed: str, named_in: Path) -> str: ...


CONFINEMENT: ContextVar[Confinement | None] = ContextVar("confinement", default=None)

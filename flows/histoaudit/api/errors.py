"""The errors that callers catch."""

from histoaudit.core.errors import HistoauditError, InputError

__all__ = ["HistoauditError", "InputError"]

"""What one call may ask for."""

from collections.abc import Sized

from histoaudit.core.errors import InputError

MAX_MODELS = 100
MAX_CONTROL_DRAWS = 100


def require_models(keys: Sized) -> None:
    if not 1 <= len(keys) <= MAX_MODELS:
        raise InputError(f"Name from 1 to {MAX_MODELS} models.", "invalid_value")


def require_control_draws(draws: int) -> None:
    if not 1 <= draws <= MAX_CONTROL_DRAWS:
        raise InputError(f"control_draws must be from 1 to {MAX_CONTROL_DRAWS}.", "invalid_value")

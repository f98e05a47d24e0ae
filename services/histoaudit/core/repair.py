"""Gets over stored objects that are damaged or gone.

The reader that finds one leaves a note and fails. When the work starts again, every stage is reused but the one that
made the object.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from histoaudit.core.errors import StoreError
from histoaudit.core.logs import log_event
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.stages import Manifest
from histoaudit.core.store import CAN_BE_REMADE, Store

MAX_REPAIRS = 20
CHECK_ALL_FROM_REPAIRS = 2


def repairing[Result](work: Callable[[], Result], check_all: Callable[[], None] = lambda: None) -> Result:
    """`check_all` looks for the rest of the damage, so that a bad disk does not cost a new start for each object."""
    met: set[str] = set()
    while True:
        try:
            return work()
        except StoreError as error:
            if error.reason not in CAN_BE_REMADE or str(error) in met or len(met) == MAX_REPAIRS:
                raise
            met.add(str(error))
            log_event("repairing", logging.INFO, reason=error.reason)
        if len(met) >= CHECK_ALL_FROM_REPAIRS:
            check_all()


def keys_of_model(store: Store, model: RegisteredModel) -> Iterator[str]:
    """Each manifest after its objects."""
    for key in filter(None, (*model.models, model.predictor.bags.encoder if model.predictor.bags else "")):
        manifest = store.find_intact(key, Manifest)
        yield from (*(manifest.objects.values() if manifest else ()), key)


@contextmanager
def using_model(store: Store, model: RegisteredModel) -> Iterator[None]:
    """A registered model cannot be made again: its verdict is about these very weights."""
    try:
        yield
    except StoreError as error:
        if error.reason in CAN_BE_REMADE and not all(map(store.is_intact, keys_of_model(store, model))):
            raise StoreError(
                f"The model '{model.name}' is damaged in the store, so it scores nothing. Register it again from its "
                "run with --replace, or restore the store from a backup.",
                "damaged_model",
            ) from None
        raise

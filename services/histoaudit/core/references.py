"""Which keys a stored record refers to."""

import json
import re
from collections.abc import Callable, Container, Iterator

from histoaudit.core.calls import current_call
from histoaudit.core.errors import StoreError
from histoaudit.core.stages import Manifest
from histoaudit.core.store import CAN_BE_REMADE, KEY_IN_TENANT, Store, check_format

UNREADABLE = (*CAN_BE_REMADE, "damaged_record")  # reasons


def _named_in(store: Store, key: str) -> list[str]:
    """A manifest needs its objects. Its inputs only name it."""
    if not key.endswith(".json"):
        return []
    current_call().raise_if_ended()
    text = store.get(key).decode()
    fields = json.loads(text)
    check_format(fields.get("format"), key)
    if fields.keys() >= Manifest.model_fields.keys():
        return list(fields["objects"].values())
    return [found[0] for found in re.finditer(f"{store.tenant}/{KEY_IN_TENANT.pattern}", text)]


def reached_from(
    store: Store, root: str, seen: Container[str], on_unreadable: Callable[[StoreError], None] = lambda _: None
) -> Iterator[str]:
    """The root and what it needs at any depth, but for what is `seen`. The caller adds each key to that as it comes."""
    waiting = [root]
    while waiting:
        if (key := waiting.pop()) in seen:
            continue
        yield key
        try:
            waiting += _named_in(store, key)
        except StoreError as error:
            if error.reason not in UNREADABLE:
                raise
            on_unreadable(error)

"""Which keys a stored record refers to."""

import json
import re
from collections.abc import Iterable

from histoaudit.core.calls import current_call
from histoaudit.core.errors import StoreError
from histoaudit.core.stages import Manifest
from histoaudit.core.store import CAN_BE_REMADE, KEY_IN_TENANT, Store, check_format

UNREADABLE = (*CAN_BE_REMADE, "damaged_record")  # reasons


def named_in(store: Store, key: str) -> list[str]:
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


def needed_by(store: Store, roots: Iterable[str]) -> set[str]:
    """At any depth, as far as the records on the way can be read."""
    needed: set[str] = set()
    waiting = list(roots)
    while waiting:
        try:
            waiting += (found := set(named_in(store, waiting.pop())) - needed)
        except StoreError as error:
            if error.reason not in UNREADABLE:
                raise
        else:
            needed |= found
    return needed

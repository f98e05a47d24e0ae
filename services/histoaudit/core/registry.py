"""Audited models, kept under a name."""

import re

from histoaudit.core.errors import ConflictError, InputError, NotFoundError
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.schema import suggest
from histoaudit.core.store import Store, digest_of

FOLDER = "models"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class Registry:
    def __init__(self, store: Store) -> None:
        self.store = store

    def put(self, model: RegisteredModel, replace: bool = True) -> None:
        if not replace and self.find(model.name) not in (None, model):
            raise ConflictError(
                f"Another model or audit is registered as '{model.name}'. Choose another name, or replace it.",
                "name_taken",
            )
        self.store.put_json(model, self._key(model.name))

    def find(self, name: str) -> RegisteredModel | None:
        return self.store.get_json(key, RegisteredModel) if self.store.exists(key := self._key(name)) else None

    def get(self, name: str) -> RegisteredModel:
        if model := self.find(name):
            return model
        remedy = suggest(name, [each.name for each in self.intact()], "register it with 'histoaudit models register'.")
        raise NotFoundError(f"No model is registered as '{name}'; {remedy}", "unknown_model")

    def all(self) -> list[RegisteredModel]:
        models = (self.store.get_json(key, RegisteredModel) for key in self.store.keys(FOLDER))
        return sorted(models, key=lambda model: model.name.lower())

    def intact(self) -> list[RegisteredModel]:
        return list(filter(None, (self.store.find_intact(key, RegisteredModel) for key in self.store.keys(FOLDER))))

    def remove(self, name: str) -> None:
        """Even if its record is damaged."""
        if not self.store.exists(key := self._key(name)):
            self.get(name)  # raises, with the names that there are
        self.store.delete(key)

    def _key(self, name: str) -> str:
        if not NAME.fullmatch(name):
            raise InputError("A model's name is up to 100 letters, digits, '.', '-' and '_'.", "invalid_value")
        return self.store.key(FOLDER, digest_of(name.lower()), "json")

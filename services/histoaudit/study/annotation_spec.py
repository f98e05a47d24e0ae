"""What a study says about the classes in its annotation files."""

from functools import cached_property
from typing import Literal, Self

from pydantic import Field, model_validator

from histoaudit.core.schema import Schema
from histoaudit.study.fields import Name, Names
from histoaudit.study.text import folded

UNCLASSIFIED = "Unclassified"
EXCLUSION = "exclusion"  # ASAP's usual group for holes

Role = Literal["class", "hole", "unlabelled", "ignored"]


class AnnotationSpec(Schema):
    classes: dict[Name, Names] = Field({}, max_length=100)  # other names of each class
    holes: Names = ()
    unlabelled: Names = ()
    ignore: Names = ()
    qupath_origin: Literal["scanned", "plane"] = "scanned"

    @model_validator(mode="after")
    def _each_name_once(self) -> Self:
        names = [*self.holes, *self.unlabelled, *self.ignore]
        names += [name for own, others in self.classes.items() for name in set(map(folded, (own, *others)))]
        if len(set(map(folded, names))) < len(names):
            raise ValueError("name each class once, under 'classes', 'holes', 'unlabelled' or 'ignore'")
        return self

    @cached_property
    def _merged(self) -> dict[str, str]:
        return {folded(name): own for own, others in self.classes.items() for name in (own, *others)}

    @cached_property
    def _roles(self) -> dict[str, Role]:
        named: dict[Role, Names] = {"hole": self.holes, "unlabelled": self.unlabelled, "ignored": self.ignore}
        roles: dict[str, Role] = {EXCLUSION: "hole", **dict.fromkeys(self._merged, "class")}
        return roles | {folded(name): role for role, names in named.items() for name in names}

    def class_of(self, name: str) -> str:
        return self._merged.get(folded(name), name)

    def role_of(self, name: str) -> Role:
        return self._roles.get(folded(name or UNCLASSIFIED), "class")

    def knows(self, name: str) -> bool:
        return folded(name) in self._roles or name == UNCLASSIFIED

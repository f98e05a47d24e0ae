"""Segmenters, the names of nucleus types, and where a study's masks come from."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from histoaudit.core.errors import InputError
from histoaudit.core.results import MAX_SEED
from histoaudit.core.schema import Schema

NUCLEI = "nuclei"
WATERSHED = "watershed"
PUBLISHED_HOVERNET = "hovernet_fast-pannuke"
MAX_TYPES = 100
MAX_NUCLEI_MPP = 1.1
PANNUKE = "pannuke"
# In the checkpoints' order. The fourth is "dead", which the paper counts as inflammatory.
PANNUKE_TYPES = ("neoplastic", "inflammatory", "connective", "inflammatory", "non-neoplastic epithelial")
PANNUKE_NOTICE = "The PanNuke weights of HoVer-Net, and what is made with them, are for non-commercial use only."

# Bright, since nuclei are dark; the first four are Okabe and Ito's, which colour-blind readers tell apart.
TYPE_COLOURS = ((240, 228, 66), (86, 180, 233), (213, 94, 0), (0, 158, 115), (255, 255, 255), (0, 0, 0))
UNTYPED_COLOUR = (0, 230, 230)

TypeName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class SegmenterCard(Schema):
    """Stored with a network's weights."""

    architecture: Literal["light", "hovernet_fast", "hovernet_original"]
    mpp: float = Field(ge=0.2, le=MAX_NUCLEI_MPP)
    outputs: tuple[TypeName, ...] = Field(max_length=MAX_TYPES)  # the name of each type's output; they may repeat
    notice: str = Field("", max_length=1000)
    training: dict[str, int] = Field(default_factory=dict)

    @property
    def types(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.outputs))


class LightRecipe(Schema):
    mpp: float = Field(0.3, ge=0.2, le=MAX_NUCLEI_MPP)
    steps: int = Field(8000, ge=1, le=10_000_000)
    seed: int = Field(0, ge=0, le=MAX_SEED)


class FeatureSource(Schema):
    """A segmenter, or files that the user brought. With neither, the watershed."""

    subject: str = NUCLEI
    origin: str = "the haematoxylin watershed"
    notice: str = ""
    types: tuple[str, ...] = ()
    tumour: str = ""  # which of the types
    segmenter: str = ""  # the key of its weights
    drawn: dict[str, str] | None = None  # by slide: the key of its shapes or mask


class Expectation(Schema):
    """What one task should rest on. An empty type stands for the whole feature."""

    source: FeatureSource
    relied_on_type: str = ""
    masked_types: tuple[str, ...] = ()


def type_number(name: str, types: Sequence[str]) -> int:
    """From 1, in any letter case."""
    if not types:
        raise InputError(
            f"The nuclei are untyped, so those of type '{name}' cannot be told apart. Use a typed segmenter or "
            "typed files, or ask for all nuclei.",
            "untyped_nuclei",
        )
    known = [each.casefold() for each in types]
    if name.casefold() not in known:
        raise InputError(f"No nucleus type is called '{name}'. Name one of: {', '.join(types)}.", "unknown_type")
    return 1 + known.index(name.casefold())


def type_colour(number: int) -> tuple[int, int, int]:
    return TYPE_COLOURS[(number - 1) % len(TYPE_COLOURS)] if 0 < number <= MAX_TYPES else UNTYPED_COLOUR


def type_names(typed: Sequence[str]) -> tuple[str, ...]:
    """The names of type numbers 1, 2, ..., from a user's list of them or from 'pannuke'."""
    names = [name.strip() for name in typed]
    if [name.casefold() for name in names] == [PANNUKE]:
        return PANNUKE_TYPES
    if len(names) > MAX_TYPES or not all(names):
        raise InputError(f"Name up to {MAX_TYPES} nucleus types, none of them empty.", "invalid_value")
    spellings: dict[str, str] = {}
    return tuple(spellings.setdefault(name.casefold(), name) for name in names)


def require_fine_enough(mpp: float) -> None:
    if not math.isfinite(mpp) or mpp > MAX_NUCLEI_MPP:
        raise InputError(
            f"Nuclei are too small to segment at {mpp:g} um per pixel. Use {MAX_NUCLEI_MPP:g} um or finer.",
            "too_coarse_for_nuclei",
        )

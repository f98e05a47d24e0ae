"""Whether a model from elsewhere has seen the patients that it is tested on."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from histoaudit.core.schema import Schema
from histoaudit.study.columns import mapped, patients_in
from histoaudit.study.study_joins import SLIDE_SUFFIXES
from histoaudit.study.tables import Table
from histoaudit.study.text import folded

WORDS_AND_NUMBERS = re.compile(r"[^\W\d_]+|\d+")


class TrainingPast(Schema):
    """Whom a model learned from before the study."""

    patients: tuple[str, ...] = ()  # those of the study, sorted
    is_known: bool = True  # if not, it may have learned from others too

    def __or__(self, other: TrainingPast) -> TrainingPast:
        """Of a model made of both."""
        return TrainingPast(
            patients=tuple(sorted({*self.patients, *other.patients})), is_known=self.is_known and other.is_known
        )

    def overlap(self, tested: Iterable[str]) -> int | None:
        """How many of these it learned from. None if none is known, but some cannot be ruled out."""
        count = len(set(self.patients).intersection(tested))
        return count if count or self.is_known else None


def seen_in_training(table: Table, column: str, tested: Iterable[str], slide_paths: Iterable[str] = ()) -> list[str]:
    """A list that names tested patients in another way would read as no overlap, so that is refused."""
    typed, spelt = patients_in(table, column), {folded(name): name for name in tested}
    trained = set(map(folded, typed.unique()))
    stems = {stem for path in slide_paths if not (stem := folded(PurePosixPath(path).stem)).isdigit()} - spelt.keys()
    if (slides := mapped(typed, lambda name: folded(name) in stems or folded(name).endswith(SLIDE_SUFFIXES))).any():
        raise table.refusal(
            slides, lambda line: f"'{typed[line]}' is a slide. Give its patient instead.", "ambiguous_patient"
        )
    unseen = {_loosely(key): name for key, name in spelt.items() if key not in trained}
    if (alike := mapped(typed, lambda name: folded(name) not in spelt and _loosely(name) in unseen)).any():
        raise table.refusal(
            alike,
            lambda line: (
                f"'{typed[line]}' differs from the tested patient '{unseen[_loosely(typed[line])]}' only in leading "
                "zeros or punctuation. Spell one patient one way, and two patients differently."
            ),
            "ambiguous_patient",
        )
    return sorted(name for key, name in spelt.items() if key in trained)


def _loosely(name: str) -> tuple[str, ...]:
    return tuple(part.lstrip("0") for part in WORDS_AND_NUMBERS.findall(folded(name)))

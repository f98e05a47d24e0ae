"""Joins a clinical table to a table of scores, by patient."""

from collections.abc import Sequence

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.study.columns import mapped, patients_in, unify_spelling
from histoaudit.study.tables import Source, open_table
from histoaudit.study.text import folded, is_unknown, listed


def agreed_values(keys: pd.Series, values: pd.Series) -> tuple[dict[str, str], set[str]]:
    """Each key's value, and the keys whose rows disagree. A placeholder disagrees with nothing."""
    rows = pd.DataFrame({"key": keys.astype(str), "value": unify_spelling(values).astype(str)}).drop_duplicates()
    unknown = rows["value"].map(is_unknown)
    rows = rows[~unknown | (unknown.groupby(rows["key"]).transform("all") & ~rows["key"].duplicated())]
    agreed = rows.drop_duplicates("key", keep=False)
    return dict(zip(agreed["key"], agreed["value"], strict=True)), set(rows["key"]) - set(agreed["key"])


class Clinical:
    """A second table, with one value per patient in each column that is used."""

    def __init__(self, source: Source, patient: str, wanted: Sequence[str]) -> None:
        self.table = open_table(source, "joined table", [patient], wanted)
        self._keys = mapped(patients_in(self.table, patient), folded)
        self.notes: list[str] = []

    def values(self, name: str, patients: pd.Series, for_all: bool = False) -> pd.Series:
        """Empty for a patient who is not in the table, or whose rows there disagree."""
        by_key, disputed = agreed_values(self._keys, self.table.column(name))
        if disputed:
            self.notes.append(
                f"Patients whose rows of the joined table disagree on '{name}', taken as missing: {len(disputed)}."
            )
        if for_all and (absent := [patient for patient in patients.unique() if folded(patient) not in by_key]):
            raise InputError(
                f"{self.table.source}: has no single '{name}' for {listed(absent, 3)}. Give each patient's.",
                "empty_cell",
            )
        return mapped(patients, lambda patient: by_key.get(folded(patient), ""))

    def count_losses(self, patients: pd.Series, scores_source: object) -> None:
        scored, known = {folded(patient) for patient in patients.unique()}, set(self._keys.unique())
        if scored.isdisjoint(known):
            raise InputError(
                f"{self.table.source}: shares no patient with {scores_source}; they start '{self._keys.iloc[0]}' and "
                f"'{patients.iloc[0]}'. Name its column of the same identifiers with --join-on.",
                "empty_join",
            )
        self.notes.insert(
            0,
            f"The join matched {len(scored & known)} patients; {len(scored - known)} with scores are not in the joined "
            f"table, and {len(known - scored)} in it have no scores.",
        )

"""Whether a model from elsewhere has seen the patients that it is tested on."""

from collections.abc import Iterable

from histoaudit.core.errors import InputError
from histoaudit.study.columns import patients_in
from histoaudit.study.tables import Table
from histoaudit.study.text import folded


def seen_in_training(table: Table, column: str, tested: Iterable[str]) -> list[str]:
    trained = {folded(name) for name in patients_in(table, column).unique()}
    spelt = {folded(name): name for name in tested}
    if trained.isdisjoint(spelt) and {name.lstrip("0") for name in trained} & {name.lstrip("0") for name in spelt}:
        raise InputError(
            f"{table.source}: some of its patients differ from scored ones only in leading zeros. Spell them one way.",
            "ambiguous_patient",
        )
    return sorted(name for key, name in spelt.items() if key in trained)

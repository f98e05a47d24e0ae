"""Folds that the slide table dictates: the user's own, or whole sites. A leak is refused."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.study.columns import attribute_values
from histoaudit.study.filters import column_of
from histoaudit.study.folds import Fold, folds_testing
from histoaudit.study.text import folded, is_unknown, listed

MAX_FOLDS = 50
ROLES = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def check_own_folds(internal: pd.DataFrame, external: pd.DataFrame, columns: tuple[str, ...]) -> None:
    """Finds leaks from the table alone, before any slide is read."""
    for column in columns:
        _of_patients(internal[~column_of(internal, column).map(is_unknown).astype(bool)], column, _roles)
        trained = _roles(external, column).isin(["training", "validation"])
        if trained.any():
            raise InputError(
                f"column '{column}' trains on {external['slide'][trained].iloc[0]}, which is in an external cohort. "
                "Make it internal, or empty the cell.",
                "leaking_folds",
            )


def own_folds(slides: pd.DataFrame, ordered_shares: pd.Series[float], columns: tuple[str, ...]) -> list[Fold]:
    """One column names each patient's test fold, or each column gives their role in one fold."""
    folds = []
    for column in columns:
        values = _of_patients(slides, column, _roles)
        members = {str(name): frozenset(patients) for name, patients in values.groupby(values).groups.items()}
        if len(columns) == 1 and not members.keys() & {"test", "validation"}:
            tested = ordered_shares[~ordered_shares.index.isin(always := members.pop("training", frozenset()))]
            if not 2 <= len(members) <= MAX_FOLDS:
                raise InputError(
                    f"column '{column}' names {len(members)} folds. It must name 2 to {MAX_FOLDS}.", "bad_folds"
                )
            names = sorted(members, key=lambda name: (len(name), name))
            dealt = folds_testing(tested, [members[name] for name in names])
            return [Fold(fold.training | always, fold.validation, fold.test) for fold in dealt]
        folds.append(_fold_of_roles(column, members, ordered_shares))
    return folds


def whole_group_folds(slides: pd.DataFrame, ordered_shares: pd.Series[float], column: str, count: int) -> list[Fold]:
    """Largest first, each group joins the fold that has least of its classes."""
    groups = _of_patients(slides, column, lambda rows, name: attribute_values(column_of(rows, name), name).astype(str))
    by_class = pd.DataFrame({"positive": ordered_shares, "negative": 1 - ordered_shares}).groupby(groups).sum()
    if len(by_class) < count:
        raise InputError(
            f"column '{column}' has {len(by_class)} values, too few for {count} folds that keep each whole. "
            "Lower the folds' 'count'.",
            "too_few_groups",
        )
    weights = by_class / by_class.sum()
    loads, members = np.zeros((count, 2)), [list[str]() for _ in range(count)]
    for name in by_class.sum(axis=1).sort_values(ascending=False, kind="stable").index:
        weight = weights.loc[name].to_numpy()
        fold = np.lexsort((loads.sum(axis=1), loads @ weight))[0]
        loads[fold] += weight
        members[fold].append(name)
    return folds_testing(ordered_shares, [frozenset(groups.index[groups.isin(names)]) for names in members])


def _roles(slides: pd.DataFrame, column: str) -> pd.Series[str]:
    return column_of(slides, column).map(lambda text: "" if is_unknown(text) else ROLES.get(folded(text), folded(text)))


def _of_patients(
    slides: pd.DataFrame, column: str, read: Callable[[pd.DataFrame, str], pd.Series[str]]
) -> pd.Series[str]:
    values = read(slides, column)
    if (empty := values == "").any():
        raise InputError(
            f"column '{column}' decides the folds, but has no value for {slides['slide'][empty].iloc[0]}. Fill it in, "
            "or leave the slide out with a filter.",
            "bad_folds",
        )
    by_patient = values.groupby(slides["patient"])
    if (split := by_patient.nunique() > 1).any():
        patient = split.index[split][0]
        raise InputError(
            f"column '{column}' puts patient '{patient}' in {listed(sorted(set(by_patient.get_group(patient))))}, so "
            f"a model could be tested on a patient that it has seen (patients split: {split.sum()}). Give all of a "
            "patient's slides one value.",
            "leaking_folds",
        )
    return by_patient.first()


def _fold_of_roles(column: str, members: dict[str, frozenset[str]], ordered_shares: pd.Series[float]) -> Fold:
    if not {"training", "test"} <= members.keys() <= set(ROLES.values()):
        raise InputError(
            f"column '{column}' holds {listed(members)}. Write train, validation or test for each slide; "
            "validation may be left out.",
            "bad_folds",
        )
    if "validation" not in members:
        return folds_testing(ordered_shares, [members["test"]])[0]
    return Fold(**members)

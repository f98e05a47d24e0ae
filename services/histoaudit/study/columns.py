"""Cleans the columns that slide tables and score tables share: patients, cohorts and attributes."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from histoaudit.core.results import INTERNAL
from histoaudit.study.barcodes import patient_of
from histoaudit.study.tables import Table, first_line
from histoaudit.study.text import column_key, folded, is_unknown, listed

ROUNDED_BY_EXCEL = re.compile(r"\d([.,]\d+)?E\+\d\d")


def mapped(values: pd.Series, function: Callable[[str], Any]) -> pd.Series:
    """`function` of each value, called once per distinct one. Text comes back as sorted categories."""
    codes, distinct = pd.factorize(values)
    results = [function(value) for value in distinct]
    if all(isinstance(result, str) for result in results):
        return pd.Series(pd.Categorical(pd.array(results, str))[codes], values.index)
    return pd.Series(np.array(results)[codes], values.index)


def unify_spelling(values: pd.Series) -> pd.Series:
    """Values that differ only in case or spacing all take the spelling that sorts first."""
    chosen = {folded(text): text for text in sorted(values.unique(), reverse=True)}
    return mapped(values, lambda text: chosen[folded(text)])


def attribute_values(values: pd.Series, name: str) -> pd.Series:
    """Placeholders become empty, so that they count as missing and never as a stratum. A site may be called NA."""
    meant = {"NA"} if "site" in column_key(name) else set()
    meant |= {"-"} if "+" in set(values.unique()) else set()
    return unify_spelling(mapped(values, lambda text: "" if is_unknown(text) and text not in meant else text))


def patients_in(table: Table, name: str) -> pd.Series:
    """Two spellings of one patient, or one placeholder for several, would each corrupt the statistics."""
    patients = mapped(table.filled(name), patient_of)
    if (unknown := mapped(patients, is_unknown)).any():
        raise table.refusal(
            unknown, lambda line: f"'{patients[line]}' names no patient. Give each row's patient.", "empty_cell"
        )
    if (rounded := mapped(patients, lambda text: bool(ROUNDED_BY_EXCEL.fullmatch(text)))).any():
        remedy = "a long number that a spreadsheet rounded. Export the column again, as text."
        raise table.refusal(rounded, lambda line: f"the patient '{patients[line]}' is {remedy}", "ambiguous_patient")
    spellings: dict[str, str] = {}
    for patient in patients.unique():
        if (other := spellings.setdefault(folded(patient), patient)) != patient:
            raise table.error(
                first_line(patients == patient),
                f"patients '{patient}' and '{other}' differ only in case, spacing or decimals. "
                "Spell one patient one way, and two patients differently.",
                "ambiguous_patient",
            )
    return patients


def cohorts_in(table: Table, name: str, patients: pd.Series) -> pd.Series:
    typed = table.optional(name)
    if (unclear := mapped(typed, lambda text: bool(text) and is_unknown(text))).any():
        remedy = f"Write '{INTERNAL}' or the name of an external cohort."
        raise table.refusal(unclear, lambda line: f"'{name}' is '{typed[line]}'. {remedy}", "ambiguous_cohort")
    cohorts = mapped(unify_spelling(typed), lambda text: INTERNAL if folded(text) in ("", INTERNAL) else text)
    if (moved := cohorts != cohorts.groupby(patients).transform("first")).any():
        patient = patients[first_line(moved)]
        found = listed(cohorts[patients == patient].unique())
        raise table.error(
            first_line(moved),
            f"patient '{patient}' is in more than one cohort ({found}). Keep each patient in one.",
            "patient_in_two_cohorts",
        )
    return cohorts

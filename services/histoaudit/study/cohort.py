"""The slide table and the region table, checked."""

import os
from pathlib import Path

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.results import INTERNAL
from histoaudit.study.tables import Table, first_line
from histoaudit.study.text import UNKNOWN_WORDS, folded, listed

SLIDE_COLUMNS = ("slide", "patient")
REGION_COLUMNS = ("slide", "x", "y", "width", "height")
USERS_COLUMN = "column:"  # keeps users' column names apart from ours


def locate(typed: str, named_in: Path) -> Path:
    """A path is relative to the file that holds it, and may have been typed on Windows."""
    return Path(os.path.realpath(named_in.parent / os.path.expanduser(typed.replace("\\", "/"))))  # noqa: PTH111


def slides_from(table: Table) -> pd.DataFrame:
    """One row per slide: slide (as typed), path, patient, cohort, mpp, annotation and the user's columns."""
    mpp = table.optional("mpp")
    slides = pd.DataFrame(
        {
            "slide": table.filled("slide"),
            "path": _existing_files(table, "slide"),
            "patient": _patients(table),
            "cohort": _cohorts(table),
            "mpp": table.numbers("mpp", mpp.where(~mpp.map(folded).isin(UNKNOWN_WORDS), "")),
            "annotation": _existing_files(table, "annotation"),
        }
    )
    if (repeated := slides["path"].duplicated()).any():
        line = first_line(repeated)
        raise table.error(line, f"lists '{slides['slide'][line]}' a second time. Remove one row.", "repeated_slide")
    moved = slides["cohort"] != slides.groupby("patient")["cohort"].transform("first")
    if moved.any():
        patient = slides["patient"][first_line(moved)]
        cohorts = listed(slides["cohort"][slides["patient"] == patient].unique())
        raise table.error(
            first_line(moved),
            f"patient '{patient}' is in more than one cohort ({cohorts}). Keep each patient in one.",
            "patient_in_two_cohorts",
        )
    if not (slides["cohort"] == INTERNAL).any():
        raise InputError(
            f"{table.path}: no slide is internal, so there is nothing to train on. Leave 'cohort' empty, or "
            f"write '{INTERNAL}', for the slides to cross-validate.",
            "no_internal_cohort",
        )
    # Sorted, so that the order of the user's rows changes no result.
    return slides.join(table.cells.add_prefix(USERS_COLUMN)).sort_values(["patient", "path"], ignore_index=True)


def regions_from(table: Table, slides: pd.DataFrame) -> pd.DataFrame:
    """One row per region: path, x, y, width, height and the user's columns."""
    typed = table.filled("slide")
    regions = pd.DataFrame({"path": typed.map({name: str(locate(name, table.path)) for name in typed.unique()})})
    for name in REGION_COLUMNS[1:]:
        values = table.filled(name)
        if (ambiguous := values.str.fullmatch(r"[1-9]\d{0,2},\d{3}")).any():
            line = first_line(ambiguous)
            raise table.error(
                line, f"'{name}' is '{values[line]}'. Write it without a thousands separator.", "not_a_number"
            )
        regions[name] = table.numbers(name, values)
    if (empty := (regions["width"] <= 0) | (regions["height"] <= 0)).any():
        raise table.error(first_line(empty), "'width' and 'height' must be above 0.", "empty_region")
    if not regions["path"].isin(slides["path"]).any():
        raise InputError(
            f"{table.path}: none of its slides, such as '{typed.iloc[0]}', is in the slide table. Give the same "
            "files; each path is relative to the table that holds it.",
            "empty_join",
        )
    return regions.join(table.cells.add_prefix(USERS_COLUMN)).reset_index(drop=True)


def _existing_files(table: Table, name: str) -> "pd.Series[str]":
    typed = table.optional(name)
    if (remote := typed.str.contains("://", regex=False)).any():
        raise table.error(first_line(remote), f"'{name}' must be a local file. Download it first.", "remote_file")
    paths = typed.map(lambda text: str(locate(text, table.path)) if text else "")
    absent = paths.map(lambda path: bool(path) and not os.path.isfile(path))  # noqa: PTH113
    if absent.any():
        others = f" {absent.sum() - 1} more are missing too." if absent.sum() > 1 else ""
        raise table.error(
            first_line(absent),
            f"no such file: {paths[first_line(absent)]}. Paths are relative to this table.{others}",
            "missing_file",
        )
    return paths


def _patients(table: Table) -> "pd.Series[str]":
    """Two spellings of one patient, or one placeholder for several, would each corrupt the folds."""
    patients = table.filled("patient")
    keys = patients.map(folded)
    if (unknown := keys.isin(UNKNOWN_WORDS)).any():
        line = first_line(unknown)
        raise table.error(line, f"'{patients[line]}' names no patient. Give each slide's patient.", "empty_cell")
    first = patients.groupby(keys).transform("first")
    if (respelt := patients != first).any():
        line = first_line(respelt)
        raise table.error(
            line,
            f"patients '{patients[line]}' and '{first[line]}' differ only in case, spacing or decimals. "
            "Spell one patient one way, and two patients differently.",
            "ambiguous_patient",
        )
    return patients


def _cohorts(table: Table) -> "pd.Series[str]":
    names = table.optional("cohort")
    return unify_spelling(names).where(~names.map(folded).isin(["", INTERNAL]), INTERNAL)


def unify_spelling(values: "pd.Series[str]") -> "pd.Series[str]":
    """Values that differ only in case or spacing all take the spelling that sorts first."""
    spellings = sorted(values.unique())
    chosen = {folded(text): text for text in reversed(spellings)}
    return values.map({text: chosen[folded(text)] for text in spellings}).astype(str)

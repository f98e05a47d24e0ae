"""The slide table and the region table, checked."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.places import is_remote
from histoaudit.core.results import INTERNAL
from histoaudit.study.barcodes import site_of
from histoaudit.study.columns import cohorts_in, patients_in
from histoaudit.study.confinement import CONFINEMENT
from histoaudit.study.slide_column import ready_made
from histoaudit.study.tables import Table
from histoaudit.study.text import column_key

SLIDE_COLUMNS = ("slide", "patient")
REGION_COLUMNS = ("slide", "x", "y", "width", "height")
MEASURED_NAMES = ("scanner", "ink", "pixel_size", "sharpness", "amount_of_stain", "tissue_area")  # usable as columns
USERS_COLUMN = "column:"  # keeps users' column names apart from ours
FILE_COLUMN = "file:"  # a user's column of files, as whole paths
NO_PLACES = (
    "a folder's tiles have no place on a slide, so no outline, mask or region fits them. Label the whole folder."
)


def users_column(name: str) -> str:
    return USERS_COLUMN + column_key(name)


def locate(typed: str, named_in: Path | str) -> Path:
    """A path is relative to the file that holds it, and may have been typed on Windows."""
    if "\0" in typed:
        raise InputError(f"{named_in}: has a NUL character in a path. Save it again as UTF-8.", "not_utf8")
    if confinement := CONFINEMENT.get():
        return confinement.file(typed, Path(named_in))
    return Path(os.path.realpath(Path(named_in).parent / os.path.expanduser(typed.replace("\\", "/"))))  # noqa: PTH111


def locate_slide(typed: str, named_in: Path | str) -> str:
    if confinement := CONFINEMENT.get():
        return confinement.slide(typed, Path(named_in))
    if "://" in typed:
        return typed.rstrip("/") if is_remote(typed) else typed
    return str(locate(typed, named_in))


def slides_from(table: Table, mask_columns: Iterable[str] = ()) -> pd.DataFrame:
    """One row per slide: slide (as typed), path, ready_made, patient, cohort, mpp, annotation, mark, and the user's."""
    paths = table.filled("slide").map(lambda typed: locate_slide(typed, table.source))
    slides = pd.DataFrame(
        {
            "slide": table.filled("slide"),
            "path": paths,
            "ready_made": ready_made(table, paths),
            "mpp": table.numbers("mpp") if table.has("mpp") else np.nan,
            "annotation": existing_files(table, "annotation"),
            "mark": "",
        }
    ).join(rows_to_filter(table))
    if not (slides["cohort"] == INTERNAL).any():
        raise InputError(
            f"{table.source}: no slide is internal, so there is nothing to train on. Leave 'cohort' empty, or "
            f"write '{INTERNAL}', for the slides to cross-validate.",
            "no_internal_cohort",
        )
    for name in mask_columns:
        slides[FILE_COLUMN + name] = _mask_files(table, name, slides["cohort"] == INTERNAL)
    drawn = (slides.filter(regex=f"^(annotation$|{FILE_COLUMN})") != "").any(axis=1)
    if (placeless := slides["ready_made"] & drawn).any():
        raise table.refusal(placeless, lambda _: NO_PLACES, "tiles_have_no_places")
    # Sorted, so that the order of the user's rows changes no result.
    return slides.sort_values(["patient", "path"], ignore_index=True)


def stated_mpp(row: Mapping[Any, Any]) -> float | None:
    """What a row of `slides_from` gives in place of its file's own pixel size."""
    return None if math.isnan(row["mpp"]) else float(row["mpp"])


def rows_to_filter(table: Table) -> pd.DataFrame:
    """Enough of each row for the cohort rules. A slide that they leave out needs no file."""
    patients = patients_in(table, "patient")
    known = pd.DataFrame({"patient": patients, "cohort": cohorts_in(table, "cohort", patients)}).astype(str)
    rows = known.join(_users_columns(table))
    if not table.has("site") and (sites := rows["patient"].map(site_of)).any():
        rows[users_column("site")] = sites
    return rows


def regions_from(table: Table, slides: pd.DataFrame) -> pd.DataFrame:
    """One row per region: path, x, y, width, height and the user's columns."""
    typed = table.filled("slide")
    regions = pd.DataFrame({"path": typed.map({name: locate_slide(name, table.source) for name in typed.unique()})})
    for name in REGION_COLUMNS[1:]:
        regions[name] = pixels_in(table, name)
    if (empty := (regions["width"] <= 0) | (regions["height"] <= 0)).any():
        raise table.refusal(empty, lambda _: "'width' and 'height' must be above 0.", "empty_region")
    if (placeless := regions["path"].isin(slides["path"][slides["ready_made"]])).any():
        raise table.refusal(placeless, lambda _: NO_PLACES, "tiles_have_no_places")
    if not regions["path"].isin(slides["path"]).any():
        raise InputError(
            f"{table.source}: none of its slides, such as '{typed.iloc[0]}', is in the slide table. Give the same "
            "files; each path is relative to the table that holds it.",
            "empty_join",
        )
    return regions.join(_users_columns(table)).sort_values(["path", *REGION_COLUMNS[1:]], ignore_index=True)


def _mask_files(table: Table, name: str, internal: pd.Series[bool]) -> pd.Series[str]:
    """Only internal slides are masked. All of them must be, or which have a mask might go with the label."""
    if (blank := internal & (table.column(name) == "")).any():
        raise table.refusal(blank, lambda _: f"'{name}' is empty. Every internal slide needs its file.", "empty_cell")
    return existing_files(table, name).where(internal, "")


def _users_columns(table: Table) -> pd.DataFrame:
    return pd.DataFrame({users_column(name): table.column(name) for name in table.cells.columns})


def pixels_in(table: Table, name: str) -> pd.Series[float]:
    typed, values = table.filled(name), table.numbers(name)
    # 12.320 is a decimal only if the column has others that could not be thousands.
    grouped = typed.str.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}")
    if (unclear := values.isna() | (grouped & (not typed[~grouped].str.contains("[.,]").any()))).any():
        raise table.refusal(
            unclear,
            lambda line: f"'{name}' is '{typed[line]}'. Write a number of pixels, with no thousands separator.",
            "not_a_number",
        )
    return values


def existing_files(table: Table, name: str) -> pd.Series[str]:
    typed = table.optional(name)
    if (remote := typed.str.contains("://", regex=False)).any():
        raise table.refusal(remote, lambda _: f"'{name}' must be a local file. Download it first.", "remote_file")
    paths = typed.map(lambda text: str(locate(text, table.source)) if text else "")
    absent = paths.map(lambda path: bool(path) and not os.path.isfile(path))  # noqa: PTH113
    if absent.any():
        raise table.refusal(
            absent, lambda line: f"no such file: {paths[line]}. Paths are relative to this table.", "missing_file"
        )
    return paths

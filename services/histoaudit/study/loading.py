"""Reads a study and everything it names, and refuses it before any long work if it cannot run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.results import INTERNAL
from histoaudit.study.cohort import REGION_COLUMNS, SLIDE_COLUMNS, locate, regions_from, slides_from
from histoaudit.study.imagescope import read_imagescope
from histoaudit.study.labels import NEGATIVE, POSITIVE, class_of, users_column
from histoaudit.study.outlines import Outlines
from histoaudit.study.spec import LabelSpec, StudySpec, read_study_file
from histoaudit.study.tables import Table, read_table
from histoaudit.study.text import UNKNOWN_WORDS, folded, listed

MAX_LABEL_VALUES = 20


@dataclass(frozen=True)
class Study:
    path: Path
    spec: StudySpec
    slides: pd.DataFrame
    regions: pd.DataFrame | None
    outlines: Mapping[str, Outlines]  # by the annotation's path


def load_study(path: Path) -> Study:
    spec = read_study_file(path)
    slide_table = read_table(locate(spec.slides, path), SLIDE_COLUMNS)
    slides = slides_from(slide_table)
    region_table = read_table(locate(spec.regions, path), REGION_COLUMNS) if spec.regions else None
    regions = regions_from(region_table, slides) if region_table else None
    outlines = {}
    if any(task.within or task.label.source == "annotation" for task in spec.tasks.values()):
        slide_table.column("annotation")
        outlines = {name: read_imagescope(Path(name)) for name in slides["annotation"].unique() if name}
    internal = slides[slides["cohort"] == INTERNAL]
    for name, task in spec.tasks.items():
        where = f"{path}, task '{name}'"
        label = task.label
        drawn = [task.within, label.positive, label.negative] if label.source == "annotation" else [task.within]
        for outline_class in filter(None, drawn):
            _require_class(where, outline_class, outlines)
        if label.source == "slides":
            _require_two_classes(where, label, slide_table, internal)
        elif label.source == "regions":
            if region_table is None or regions is None:
                raise InputError(f"{where}: takes its label from regions. Add 'regions: FILE'.", "no_regions")
            _require_two_classes(where, label, region_table, regions[regions["path"].isin(internal["path"])])
        for column in (*task.attributes, *task.explains):
            _require_column(where, column, slide_table, region_table)
    return Study(path, spec, slides, regions, outlines)


def _require_class(where: str, name: str, outlines: Mapping[str, Outlines]) -> None:
    if not any(drawn.find(name) for drawn in outlines.values()):
        found = sorted({found for drawn in outlines.values() for found in drawn.areas})
        raise InputError(
            f"{where}: no annotation has outlines of class '{name}' (found {listed(found)}). Name one of those.",
            "unknown_class",
        )


def _require_two_classes(where: str, label: LabelSpec, table: Table, internal_rows: pd.DataFrame) -> None:
    column = str(label.column)
    known = {folded(value) for value in table.column(column).unique()} - UNKNOWN_WORDS
    values = sorted(internal_rows[users_column(column)].unique())
    found = f"column '{column}' of {table.path}"
    if label.positive is None and not known <= {"0", "1"}:
        raise InputError(f"{where}: {found} holds {listed(values)}. Say which is 'positive'.", "no_positive")
    if label.negative is None and len(known) > MAX_LABEL_VALUES:
        raise InputError(
            f"{where}: {found} holds {len(known)} different values, so it is not a class label. Choose another "
            "column, or name the 'negative' class.",
            "not_a_class",
        )
    classes = {class_of(value, label) for value in values}
    for code, wanted in ((POSITIVE, label.positive or "1"), (NEGATIVE, label.negative or "a second class")):
        if code not in classes:
            raise InputError(
                f"{where}: the internal cohort has one class only, or none: {found} holds {listed(values)} there, "
                f"and not {wanted}. A task needs both classes.",
                "one_class",
            )


def _require_column(where: str, name: str, slides: Table, regions: Table | None) -> None:
    if regions is None or not regions.has(name):
        slides.column(name)
    elif slides.has(name):
        raise InputError(
            f"{where}: '{name}' is a column of both {slides.path} and {regions.path}. Rename one.",
            "ambiguous_column",
        )

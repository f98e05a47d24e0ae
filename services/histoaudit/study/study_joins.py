"""Joins further tables, such as clinical ones, to a study's slide table."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd
from pydantic import model_validator

from histoaudit.core.errors import InputError
from histoaudit.core.schema import Schema
from histoaudit.study.barcodes import LEVELS, barcode_at, level_of
from histoaudit.study.columns import attribute_values
from histoaudit.study.fields import Name, Names
from histoaudit.study.joins import agreed_values
from histoaudit.study.tables import Table, read_table
from histoaudit.study.text import column_key, folded, listed

SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".dcm", ".tif", ".tiff", ".png", ".jpg", ".jpeg")
OWN_COLUMNS = ("slide", "annotation")  # their paths are relative to the slide table


class JoinSpec(Schema):
    table: Name
    on: Name = "patient"  # its own column
    to: Name | None = None  # the slide table's; by default `on` if it has that, or else the patient
    columns: Names = ()

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"table": value} if isinstance(value, str) else value


def joined(slides: Table, path: Path, spec: JoinSpec) -> tuple[Table, list[str]]:
    """The slide table with the other's columns, and what each side lost. No slide is dropped."""
    other = read_table(path, [spec.on, *spec.columns], spec.columns or None)
    to = spec.to or (spec.on if slides.has(spec.on) else "patient")
    level, ours, theirs = _keys(slides, to, other, spec.on)
    if not (matched := ours.isin(theirs) & (attribute_values(slides.column(to), to) != "")).any():
        raise InputError(
            f"{path}: its '{spec.on}' shares no value with '{to}' of {slides.source}; they start '{theirs.iloc[0]}' "
            f"and '{ours.iloc[0]}'. Name columns of the same identifiers with 'on' and 'to'.",
            "empty_join",
        )
    ours = ours.where(matched)  # so that two empty cells or placeholders never match
    unused = theirs[~theirs.isin(ours)]
    notes = [
        f"{spec.table} was joined by {level}: {matched.sum()} slides matched, {(~matched).sum()} have no row there, "
        f"and {len(unused)} of its {len(theirs)} rows have no slide."
    ]
    added = {}
    for name in _new_columns(slides, other, spec.on):
        by_key, disputed = agreed_values(theirs, other.column(name))
        added[name] = ours.map(by_key).astype(str).fillna("")
        if count := ours.isin(disputed).sum():
            notes.append(f"Slides whose rows of {spec.table} disagree on '{name}', taken as missing: {count}.")
        if name == "cohort" and (unknown := ~ours.isin(by_key)).any():  # an empty cohort would mean internal
            raise slides.refusal(unknown, lambda _: f"{path} has no single cohort for it. Give one.", "empty_cell")
    return replace(slides, cells=slides.cells.join(pd.DataFrame(added)), headings=[*slides.headings, *added]), notes


def _new_columns(slides: Table, other: Table, key: str) -> list[str]:
    names = [name for name in other.cells.columns if name != column_key(key)]
    if repeated := [name for name in names if slides.has(name) or name in OWN_COLUMNS]:
        raise InputError(
            f"{other.source}: {listed(repeated)} can only be the slide table's own. Name the others as 'columns'.",
            "ambiguous_column",
        )
    return names


def _keys(slides: Table, to: str, other: Table, on: str) -> tuple[str, pd.Series[str], pd.Series[str]]:
    """What is matched, and each side's keys. TCGA barcodes are matched at the finest level that both sides name."""
    ours, theirs, files = slides.column(to), other.column(on), slides.column("slide").map(_stem)
    if column_key(to) == "slide":
        ours, theirs = _file_keys(slides, other, on)
    if not _level(ours) or not _level(theirs):
        return to, ours.map(folded), theirs.map(folded)
    # A slide's file name says which of its patient's samples it is.
    if column_key(to) == "patient":
        ours = files.where((files.map(level_of) >= ours.map(level_of)) & (_cut(files, 1) == _cut(ours, 1)), ours)
    level = min(_level(ours), _level(theirs))
    return LEVELS[level - 1], _cut(ours, level), _cut(theirs, level)


def _file_keys(slides: Table, other: Table, on: str) -> tuple[pd.Series[str], pd.Series[str]]:
    """File names, and whole paths for a name that several slides have."""
    names = slides.column("slide").map(_stem).map(folded)
    shared = set(names[names.duplicated()])

    def key(typed: str) -> str:
        return PureWindowsPath(typed).as_posix() if folded(_stem(typed)) in shared else _stem(typed)

    typed = other.column(on)
    ours, theirs = slides.column("slide").map(key), typed.map(key)
    unclear = typed.map(_stem).map(folded).isin(shared) & ~theirs.map(folded).isin(ours.map(folded))
    if unclear.any():
        remedy = f"Write its path as {slides.source} does."
        raise other.refusal(
            unclear, lambda line: f"several slides are called '{typed[line]}'. {remedy}", "ambiguous_slide"
        )
    return ours, theirs


def _level(identifiers: pd.Series[str]) -> int:
    """The coarsest of the barcodes' levels. Other identifiers, such as another cohort's, are matched whole."""
    return min(filter(None, map(level_of, identifiers.unique())), default=0)


def _cut(identifiers: pd.Series[str], level: int) -> pd.Series[str]:
    return identifiers.map(lambda text: barcode_at(text, level) if level_of(text) else folded(text))


def _stem(typed: str) -> str:
    """Tables name a slide with or without its folder and its extension."""
    path = PureWindowsPath(typed)
    return path.stem.removesuffix(".ome") if path.suffix.lower() in SLIDE_SUFFIXES else path.name

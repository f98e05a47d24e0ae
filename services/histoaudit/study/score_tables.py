"""Turns anyone's table of scores into the table that an audit takes, counting all that is left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from histoaudit.core.errors import InputError
from histoaudit.core.results import ATTRIBUTE_COLUMN, EXTERNAL_FOLD, INTERNAL, NO_REGION
from histoaudit.study.barcodes import site_of
from histoaudit.study.classes import POSITIVE, UNLABELLED, Classes, choose_classes, truth_classes
from histoaudit.study.columns import attribute_values, cohorts_in, mapped, patients_in, unify_spelling
from histoaudit.study.joins import Clinical
from histoaudit.study.tables import Source, Table, first_line, open_table
from histoaudit.study.text import column_key, folded, is_unknown, listed

STACKING_COLUMNS = ("task", "model")  # as in the scores.parquet of a study


@dataclass(frozen=True)
class Columns:
    """The user's names for each role."""

    patient: str
    label: str
    score: str
    slide: str | None = None
    fold: str | None = None
    cohort: str | None = None
    region: str | None = None
    region_truth: str | None = None
    attributes: Sequence[str] = ()

    @property
    def joinable(self) -> list[str]:
        return [name for name in (self.label, self.fold, self.cohort, *self.attributes) if name]

    @property
    def optional(self) -> list[str]:
        return [*self.joinable, *filter(None, (self.slide, self.region, self.region_truth))]


@dataclass
class ScoreTable:
    scores: pd.DataFrame
    classes: tuple[str, str]
    missing_patients: dict[str, int]
    missing_row_shares: dict[str, float]
    notes: list[str] = field(default_factory=list)


def load_scores(
    main: Source,
    externals: Mapping[str, Source],
    clinical: Clinical | None,
    columns: Columns,
    positive: str | None,
    negative: str | None,
) -> ScoreTable:
    notes: list[str] = []
    parts = [
        _rows(source, cohort, clinical, columns, notes) for cohort, source in {INTERNAL: main, **externals}.items()
    ]
    rows = _stacked(parts)
    del parts
    pa.default_memory_pool().release_unused()  # Arrow would keep the text's memory, which numpy cannot reuse
    name = main if isinstance(main, Path) else "the table"
    if clinical:
        clinical.count_losses(rows["patient"], name)
        notes += dict.fromkeys(clinical.notes)
    _require_one_cohort_each(rows)
    cohorts = sorted(rows["cohort"].unique())
    if INTERNAL not in cohorts:
        raise InputError(
            f"{name}: no row is internal. Leave '{columns.cohort}' empty, or write '{INTERNAL}', for the main cohort.",
            "no_internal_cohort",
        )
    classes = _classes(rows, positive, negative, f"column '{columns.label}' of {name}")
    names = classes.positive, classes.negative_name(rows["label"].unique())
    codes = mapped(rows["label"], classes.of)
    if unlabelled := int((codes == UNLABELLED).sum()):
        values = listed(sorted(rows["label"][codes == UNLABELLED].unique()))
        notes.append(f"Rows whose label is neither class ({values}), left out: {unlabelled}.")
    if columns.region_truth:
        where = f"column '{columns.region_truth}' of {name}"
        rows["truth"] = mapped(
            rows["truth"], truth_classes(classes, rows["truth"].unique(), rows["label"].unique(), where).of
        )
    rows["label"] = codes == POSITIVE
    for attribute in columns.attributes:
        rows[ATTRIBUTE_COLUMN + attribute] = attribute_values(rows[ATTRIBUTE_COLUMN + attribute], attribute)
    return _without_missing(rows[codes != UNLABELLED] if unlabelled else rows, cohorts, names, notes, name)


def _rows(source: Source, cohort: str, clinical: Clinical | None, columns: Columns, notes: list[str]) -> pd.DataFrame:
    is_main = cohort == INTERNAL
    table = open_table(
        source,
        "table" if is_main else f"table of cohort '{cohort}'",
        [columns.patient, columns.score],
        [*columns.optional, *STACKING_COLUMNS],
    )
    patients = patients_in(table, columns.patient)
    for name in set(STACKING_COLUMNS) - set(map(column_key, columns.optional)):
        if table.has(name) and (table.column(name).groupby(patients).nunique() > 1).any():
            raise InputError(
                f"{table.source}: a patient has more than one '{name}' ({listed(table.column(name).unique())}), "
                "whose scores would be mixed. Keep the rows of one.",
                "stacked_scores",
            )
    if (merged := table.column(columns.patient).nunique() - patients.nunique()) > 0:
        notes.append(f"TCGA sample or slide barcodes were cut to their patient's, which merged {merged} of them.")

    def text(name: str | None, needed: bool = True) -> pd.Series:
        if name and not table.has(name) and clinical and clinical.table.has(name) and name in columns.joinable:
            return clinical.values(name, patients, for_all=name == columns.cohort)
        if (
            name
            and column_key(name) == "site"
            and not table.has(name)
            and (sites := mapped(patients, site_of)).ne("").any()
        ):
            return sites
        return (
            mapped(table.column(name), str) if name and (needed or table.has(name)) else mapped(patients, lambda _: "")
        )

    rows = pd.DataFrame({"patient": patients, "score": table.numbers(columns.score), "label": text(columns.label)})
    rows["cohort"] = mapped(patients, lambda _: cohort)
    if is_main and columns.cohort:
        named = Table(table.source, pd.DataFrame({column_key(columns.cohort): text(columns.cohort)}), ())
        rows["cohort"] = cohorts_in(named, columns.cohort, patients)
    rows["slide"] = _slides(patients, text(columns.slide, is_main)) if columns.slide else patients
    rows["fold"] = (
        _folds(table, text(columns.fold), rows, str(columns.fold)) if is_main and columns.fold else np.int32(0)
    )
    if columns.region_truth:
        rows["truth"] = text(columns.region_truth, is_main)
        rows["region"] = _regions(table, text(columns.region, is_main), rows["truth"]) if is_main else NO_REGION
    for name in columns.attributes:
        rows[ATTRIBUTE_COLUMN + name] = text(name, is_main)
    return rows


def _slides(patients: pd.Series, slides: pd.Series) -> pd.Series:
    """Named with their patient, since two patients may each have a slide called 1."""
    codes, pairs = pd.factorize(patients.cat.codes.astype(np.int64) * len(slides.cat.categories) + slides.cat.codes)
    patient, slide = np.divmod(pairs.to_numpy(), len(slides.cat.categories))
    names = patients.cat.categories[patient] + "/" + slides.cat.categories[slide]
    return pd.Series(pd.Categorical(names)[codes], patients.index)


def _regions(table: Table, names: pd.Series, truths: pd.Series) -> np.ndarray:
    """Rows without a truth are left out of the check: nothing says that they make regions of the same size."""
    tested = ~mapped(truths, is_unknown)
    if (nameless := tested & mapped(names, is_unknown)).any():
        raise table.error(first_line(nameless), "has a region truth but no region. Name its region.", "empty_cell")
    return np.where(tested, pd.factorize(names)[0], NO_REGION)


def _folds(table: Table, typed: pd.Series, rows: pd.DataFrame, name: str) -> pd.Series:
    internal = rows["cohort"] == INTERNAL
    if (blank := mapped(typed, is_unknown) & internal & rows["score"].notna()).any():
        raise table.error(
            first_line(blank), f"has a score but no '{name}'. Give each internal score's fold.", "empty_cell"
        )
    return unify_spelling(typed).cat.codes.astype(np.int32).where(internal, EXTERNAL_FOLD)


def _stacked(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """pandas would turn unequal categories back into text, at many times the memory."""
    to_unite = parts[0].select_dtypes("category").columns if len(parts) > 1 else ()
    for name in to_unite:
        categories = sorted({value for part in parts for value in part[name].cat.categories})
        for part in parts:
            part[name] = part[name].cat.set_categories(categories)
    return pd.concat(parts, ignore_index=True)


def _require_one_cohort_each(rows: pd.DataFrame) -> None:
    pairs = rows.groupby(["patient", "cohort"]).size().reset_index(name="rows")
    keys = pairs["patient"].astype(str).map(folded)
    if (twice := keys.duplicated()).any():
        same = pairs[keys == keys[twice].iloc[0]]
        raise InputError(
            f"Patient '{same['patient'].iloc[0]}' is in more than one cohort ({listed(same['cohort'])}). "
            "Keep each patient in one.",
            "patient_in_two_cohorts",
        )


def _classes(rows: pd.DataFrame, positive: str | None, negative: str | None, where: str) -> Classes:
    classes, *others = choose_classes(rows["label"].unique(), positive, negative, where)
    if others:
        found = listed(each.positive for each in (classes, *others))
        raise InputError(
            f"{where} holds {found}. Name the class that the score is for as 'positive'; it goes against the rest.",
            "no_positive",
        )
    classes.require_both(rows["label"][rows["cohort"] == INTERNAL].unique(), where)
    return classes


def _without_missing(
    rows: pd.DataFrame, cohorts: list[str], classes: tuple[str, str], notes: list[str], source: object
) -> ScoreTable:
    absent, internal = rows["score"].isna(), rows["cohort"] == INTERNAL
    if absent[internal].all():
        raise InputError(f"{source}: no labelled internal row has a score. Check the score's column.", "no_scores")
    if absent.any():
        notes.append(f"Labelled rows without a score, left out: {absent.sum()}.")
    lost = absent.groupby([rows["cohort"], rows["patient"]]).all().groupby("cohort").sum()
    missing = {cohort: int(lost.get(cohort, 0)) for cohort in cohorts}  # also those that have no label left
    shares = {str(cohort): float(share) for cohort, share in absent.groupby(rows["cohort"]).mean().items()}
    return ScoreTable(rows[~absent] if absent.any() else rows, classes, missing, shares, notes)

"""Reads a study and everything it names, and refuses it before any long work if it cannot run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from histoaudit.core.errors import InputError, said_of
from histoaudit.core.files import file_sha256
from histoaudit.core.provenance import FilterStep, InputDigest
from histoaudit.core.recipes import Mark
from histoaudit.core.results import INTERNAL
from histoaudit.study.bad_rows import CAUSED_BY_LOST_ROWS, without_bad_rows
from histoaudit.study.classes import choose_classes, truth_classes
from histoaudit.study.cohort import (
    MEASURED_NAMES,
    REGION_COLUMNS,
    SLIDE_COLUMNS,
    locate,
    regions_from,
    rows_to_filter,
    slides_from,
    users_column,
)
from histoaudit.study.columns import attribute_values
from histoaudit.study.filters import apply_filters, column_of
from histoaudit.study.fold_designs import Dealt, deal
from histoaudit.study.outlines import Outlines
from histoaudit.study.problems import Problems
from histoaudit.study.profiles import settled, settled_models
from histoaudit.study.spec import StudySpec, TaskSpec
from histoaudit.study.study_file import read_study_file
from histoaudit.study.study_joins import joined
from histoaudit.study.study_outlines import note_unmapped, outline_notes, read_annotations
from histoaudit.study.tables import Table, read_table
from histoaudit.study.text import column_key, folded, listed


@dataclass(frozen=True)
class Study:
    path: Path
    spec: StudySpec  # every task names its positive class, its folds and its training
    slides: pd.DataFrame
    regions: pd.DataFrame | None
    outlines: Mapping[str, Outlines]  # by the annotation's path
    planted: Mark | None = None
    filtered: tuple[FilterStep, ...] = ()
    inputs: tuple[InputDigest, ...] = ()
    notes: tuple[str, ...] = ()  # what joins lost, the sites that cohorts share, and what was made of the outlines

    def for_task(self, task: TaskSpec) -> Study:
        """The slides that the task's own filters keep, and what those cost."""
        slides, steps = apply_filters(self.slides, task.filters)
        return replace(self, slides=slides, filtered=tuple(steps))

    def label_table(self, task: TaskSpec) -> pd.DataFrame:
        """The regions if the task's labels are theirs, or else the slides."""
        return self.regions if task.label.source == "regions" and self.regions is not None else self.slides

    def deal(self, task: TaskSpec, internal: pd.DataFrame) -> Dealt:
        """The task's folds. `internal` has the slide, label and any region of each labelled internal tile."""
        counts = (
            internal.assign(sequenced=internal["region"] >= 0 if task.region_truth else False)
            .groupby("slide")
            .agg(tiles=("label", "size"), positive_tiles=("label", "sum"), microdissected=("sequenced", "any"))
        )
        assert task.folds is not None
        slides = self.slides.join(counts, on="slide", how="inner")
        return deal(slides, task.folds, task.label.source == "slides", self.spec.seed)


def load_study(path: Path) -> Study:
    problems = Problems()
    study = inspect_study(path, problems)
    problems.raise_any()
    assert study is not None
    return replace(study, inputs=tuple(_digests(study)))


def inspect_study(path: Path, problems: Problems) -> Study | None:
    """As much of the study as can be read: without the rows, annotations and tasks that have problems."""
    with problems.noted():
        return _inspect(path, read_study_file(path), problems)
    return None


def _inspect(path: Path, spec: StudySpec, problems: Problems) -> Study | None:
    table, notes = read_table(locate(spec.slides, path), SLIDE_COLUMNS), []
    for join in spec.join:
        table, joined_notes = joined(table, locate(join.table, path), join)
        notes += joined_notes
    mask_columns = _mask_columns(path, spec, table, problems)

    def read_slides(rows: Table) -> tuple[Table, pd.DataFrame, list[FilterStep]]:
        kept, steps = _filtered(rows, spec, path)
        return kept, slides_from(kept, mask_columns), steps

    if (read := without_bad_rows(table, read_slides, problems)) is None:
        return None
    table, slides, filtered = read
    tables, regions, outlines = {"slides": table}, None, {}
    if spec.regions:
        tables["regions"] = read_table(locate(spec.regions, path), REGION_COLUMNS)
        regions = without_bad_rows(tables["regions"], lambda rows: regions_from(rows, slides), problems)
    if drawn := [name for task in spec.tasks.values() for name in task.outline_classes]:
        table.column("annotation")  # refuses a table without one
        outlines = read_annotations(slides, spec.annotations, problems)
    notes += [*_shared_sites(slides), *outline_notes(outlines)]
    study = Study(path, spec, slides, regions, outlines, filtered=tuple(filtered), notes=tuple(notes))
    tasks = _tasks(study, tables, problems)
    note_unmapped(outlines, drawn, spec.annotations, problems)
    return replace(study, spec=spec.model_copy(update={"tasks": tasks, "models": settled_models(spec)}))


def _shared_sites(slides: pd.DataFrame) -> Iterator[str]:
    if users_column("site") in slides:
        sites, is_internal = attribute_values(slides[users_column("site")], "site"), slides["cohort"] == INTERNAL
        shared = ~is_internal & sites.isin(set(sites[is_internal]) - {""})
        for cohort, rows in slides[shared].groupby("cohort"):
            yield (
                f"Patients of cohort '{cohort}' from sites that the internal cohort has too "
                f"({listed(sites[rows.index].unique())}): {rows['patient'].nunique()}."
            )


def _tasks(study: Study, tables: Mapping[str, Table], problems: Problems) -> dict[str, TaskSpec]:
    tasks: dict[str, TaskSpec] = {}
    is_whole = not problems.found
    for name, task in study.spec.tasks.items():
        try:
            task = settled(task, study.spec)
            _check_names(study, task, tables)
            variants = _with_classes(study.for_task(task), task, tables)
            tasks |= {name if len(variants) == 1 else f"{name}: {each.label.positive}": each for each in variants}
        except InputError as error:
            if is_whole or error.reason not in CAUSED_BY_LOST_ROWS:
                problems.add(f"{study.path}, task '{name}': {error}", error.reason)
    return tasks


def _digests(study: Study) -> Iterator[InputDigest]:
    """The slides' own come from tiling."""
    yield InputDigest(kind="study", name=study.path.name, sha256=file_sha256(study.path))
    for name in filter(None, (study.spec.slides, study.spec.regions, *(join.table for join in study.spec.join))):
        yield InputDigest(kind="table", name=name, sha256=file_sha256(locate(name, study.path)))
    if study.outlines:
        typed = dict(zip(study.slides["annotation"], study.slides[users_column("annotation")], strict=True))
        for path in study.outlines:
            yield InputDigest(kind="annotation", name=typed[path], sha256=file_sha256(Path(path)))


def _filtered(table: Table, spec: StudySpec, path: Path) -> tuple[Table, list[FilterStep]]:
    rows = rows_to_filter(table)
    with said_of(f"{path}, filters"):
        kept, steps = apply_filters(rows, spec.filters)
    if emptied := [step for step in steps if step.cohort == INTERNAL and not step.slides_left]:
        raise InputError(
            f"{path}: the filter '{emptied[0].rule}' leaves no internal slide. Change it.", "no_internal_cohort"
        )
    return replace(table, cells=table.cells.loc[kept.index]), steps


def _mask_columns(path: Path, spec: StudySpec, slides: Table, problems: Problems) -> list[str]:
    for name, task in spec.tasks.items():
        if task.mask_column and not slides.has(task.mask_column):
            problems.add(
                f"{path}, task '{name}': it relies on '{task.mask_column}'. Write 'nuclei', 'TYPE nuclei', or a column "
                f"of mask files in {slides.source} (it has {listed(slides.headings)}).",
                "missing_column",
            )
    named = [
        spec.nuclei.column,
        *(task.mask_column for task in spec.tasks.values() if slides.has(task.mask_column or "")),
    ]
    return list(dict.fromkeys(filter(None, named)))


def _check_names(study: Study, task: TaskSpec, tables: Mapping[str, Table]) -> None:
    label = task.label
    for name in task.outline_classes:
        if not any(each.find(name) for each in study.outlines.values()):
            found = sorted({found for each in study.outlines.values() for found in each.areas})
            raise InputError(
                f"no annotation has outlines of class '{name}' (found {listed(found)}). Name one of those.",
                "unknown_class",
            )
    column = task.relied_on_area and task.relied_on_area["column"]
    if (label.source == "regions" or task.region_truth or column) and "regions" not in tables:
        raise InputError("it needs a table of regions. Add 'regions: FILE'.", "no_regions")
    if task.relied_on_area and column:
        values, wanted = tables["regions"].column(column).unique(), task.relied_on_area["value"]
        if folded(wanted) not in map(folded, values):
            raise InputError(f"no region's {column} is '{wanted}'. Name one of {listed(values)}.", "unknown_class")
    if task.subtypes:
        column_of(study.slides, task.subtypes)
        if label.source != "slides":
            raise InputError("'subtypes' needs a label from slides. Remove it.", "invalid_value")
    assert task.folds is not None
    task.folds.check(study.for_task(task).slides)
    for name in (*task.attributes, *task.explains):
        in_regions = "regions" in tables and tables["regions"].has(name)
        if in_regions and users_column(name) in study.slides:
            sources = " and ".join(str(table.source) for table in tables.values())
            raise InputError(f"'{name}' is a column of both {sources}. Rename one.", "ambiguous_column")
        if not in_regions and users_column(name) not in study.slides and column_key(name) not in MEASURED_NAMES:
            tables["slides"].column(name)  # refuses it, and suggests the nearest


def _with_classes(study: Study, task: TaskSpec, tables: Mapping[str, Table]) -> list[TaskSpec]:
    label = task.label
    variants = [task]
    if label.source != "annotation":
        table, column = tables[label.source], str(label.column)
        rows = study.label_table(task)
        internal = rows["path"].isin(study.slides["path"][study.slides["cohort"] == INTERNAL])
        where = f"column '{column}' of {table.source}"
        variants = []
        for classes in choose_classes(table.column(column).unique(), label.positive, label.negative, where):
            classes.require_both(rows[users_column(column)][internal].unique(), where)
            variants.append(task.model_copy(update={"label": label.model_copy(update={"positive": classes.positive})}))
    if task.region_truth:
        for variant in variants:
            where = f"column '{task.region_truth}' of {tables['regions'].source}"
            labels = tables[label.source].column(label.column).unique() if label.column else ()
            truth_classes(variant.classes, tables["regions"].column(task.region_truth).unique(), labels, where)
    return variants

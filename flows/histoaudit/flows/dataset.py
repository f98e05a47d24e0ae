"""One task's tiles: labelled, counted, and dealt into folds."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError, said_of
from histoaudit.core.paper import TEST_SET_COLUMN
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import (
    ATTRIBUTE_COLUMN,
    EXTERNAL_FOLD,
    FEATURE_SHARE_COLUMN,
    INTERNAL,
    KEPT,
    NO_REGION,
    TaskData,
    TileCount,
)
from histoaudit.core.tile_lists import object_columns
from histoaudit.flows.tiling_step import TiledCohort, TiledSlide, describe_exclusions
from histoaudit.study.classes import NEGATIVE, OUT_OF_SCOPE, POSITIVE, UNLABELLED
from histoaudit.study.cohort import MEASURED_NAMES, users_column
from histoaudit.study.columns import attribute_values
from histoaudit.study.fold_designs import Dealt
from histoaudit.study.folds import Fold
from histoaudit.study.labels import SlideTiles
from histoaudit.study.loading import Study
from histoaudit.study.outlines import OUTSIDE, tile_boxes
from histoaudit.study.sampling import at_most_per_slide, sample_rank
from histoaudit.study.spec import TaskSpec
from histoaudit.study.text import folded, listed

BACKGROUND = "background"
ON_GLASS = "Slides whose outlines all miss the tissue, taken as not annotated"
NO_WHOLE_TILE = "Slides whose positive outlines hold no whole tile"
MAX_SLIDES_NAMED = 100


@dataclass(frozen=True)
class Dataset:
    name: str
    task: TaskSpec
    cohort: TiledCohort
    classes: tuple[str, str]  # positive, negative
    # Every kept tile in the task's scope that some model has not seen, with or without a label, sorted by patient.
    # Its `fold` is the first that tests its patient. Where nothing is trained, all internal patients are in fold 0.
    tiles: pd.DataFrame
    all_labelled: pd.DataFrame  # with those of patients who always train, which must never be scored
    folds: list[Fold]
    missing_patients: Mapping[str, int]  # by cohort
    summary: TaskData
    seed: int

    @property
    def recipe(self) -> TileRecipe:
        assert self.cohort.recipe is not None
        return self.cohort.recipe

    @cached_property
    def labelled(self) -> pd.DataFrame:
        return _labelled(self.tiles)

    def of(self, patients: frozenset[str]) -> pd.DataFrame:
        """The tiles that these patients train or validate with."""
        tiles, most = self.all_labelled[self.all_labelled["patient"].isin(patients)], self.task.training.tiles_per_slide
        return at_most_per_slide(tiles, most, self.seed) if most else tiles

    def sample(self, tiles_per_label: int) -> pd.DataFrame:
        """Held-out internal tiles. A smaller sample is part of a larger one."""
        internal = self.labelled[self.labelled["cohort"] == INTERNAL]
        available = internal.groupby(["patient", "label"])["x"].transform("size")
        stands_for = available / available.clip(upper=tiles_per_label)
        return internal.assign(stands_for=stands_for)[sample_rank(internal, self.seed) < tiles_per_label]


def build_dataset(study: Study, cohort: TiledCohort, name: str, in_folds: bool = True) -> Dataset:
    task, whole_cohort = study.spec.tasks[name], cohort
    study = study.for_task(task)
    paths = set(study.slides["path"])
    cohort = replace(cohort, slides=[slide for slide in cohort.slides if slide.row["path"] in paths])
    if not cohort.slides:
        raise InputError(
            f"{study.path}, task '{name}': none of its slides can be used.{describe_exclusions(cohort.excluded)}",
            "no_tiles",
        )
    classes = task.classes.positive, task.classes.negative_name(_label_rows(study, task)["value"].unique()) or OUTSIDE
    label_names = {
        POSITIVE: classes[0],
        NEGATIVE: classes[1],
        UNLABELLED: "(no label)",
        OUT_OF_SCOPE: f"(not in {task.within})",
    }
    regions = {} if study.regions is None else dict(list(study.regions.groupby("path")))
    parts, empty_regions = [], 0
    listed_slides: dict[str, list[str]] = defaultdict(list)
    counts: Counter[tuple[str, str, str]] = Counter()
    for slide in cohort.slides:
        view = _view(study, slide, regions.get(slide.row["path"]))
        if view.outlines and view.outlines.lie_on_glass(view.boxes, (slide.grid["status"] != BACKGROUND).to_numpy()):
            # Probably shifted, so the tumour would count as outside them.
            view = replace(view, outlines=None)
            listed_slides[ON_GLASS].append(slide.row["slide"])
        labels = view.labels(task)
        if _loses_its_lesion(view, task, labels[slide.grid["status"] == KEPT]):
            listed_slides[NO_WHOLE_TILE].append(slide.row["slide"])
        site = slide.row.get(users_column("site"), "")
        counts.update(
            (site, label_names[label], status)
            for label, status in zip(labels.tolist(), slide.grid["status"], strict=True)
        )
        empty_regions += view.regions_without_tiles() if task.label.source == "regions" or task.region_truth else 0
        parts.append(_kept_tiles(slide, view, labels, task))
    tiles = pd.DataFrame({column: np.concatenate([part[column] for part in parts]) for column in parts[0]})
    for column in tiles.columns[tiles.columns.str.startswith(ATTRIBUTE_COLUMN)]:
        tiles[column] = attribute_values(tiles[column], column).astype(str)
    if task.region_truth:
        tiles["region"] = _with_blocks(tiles)
    labelled = _labelled(tiles)
    internal = labelled[labelled["cohort"] == INTERNAL]
    with said_of(f"{study.path}, task '{name}'"):
        _require_both_classes(cohort, classes, internal)
        dealt = study.deal(task, internal) if in_folds else Dealt.all_tested(internal["patient"].unique())
    tiles = tiles[~tiles["slide"].isin(dealt.unused_slides)]
    summary = TaskData(
        task=name,
        models=[],
        tile_counts=[
            TileCount(site=s, label=label, status=status, tiles=n) for (s, label, status), n in sorted(counts.items())
        ],
        slides_without_labelled_tiles=sorted({slide.row["slide"] for slide in cohort.slides} - set(labelled["slide"])),
        notes=_notes(study, task, empty_regions, dealt)
        + [f"{what}: {listed(names, MAX_SLIDES_NAMED)}." for what, names in listed_slides.items()],
        filters=list(study.filtered),
        split=dealt.summary,
        training_tiles_per_slide=task.training.tiles_per_slide,
    )
    held_out, missing = _held_out(tiles, dealt.folds), _missing_patients(study, task, labelled)
    return Dataset(
        name, task, whole_cohort, classes, held_out, _labelled(tiles), dealt.folds, missing, summary, study.spec.seed
    )


def tiles_in_scope(study: Study, slide: TiledSlide, task: TaskSpec) -> pd.DataFrame:
    """One slide's kept tiles that lie `within` the task's outlines, labelled or not."""
    regions = None if study.regions is None else study.regions[study.regions["path"] == slide.row["path"]]
    view = _view(study, slide, regions if regions is not None and len(regions) else None)
    return pd.DataFrame(_kept_tiles(slide, view, view.labels(task), task))


def _loses_its_lesion(view: SlideTiles, task: TaskSpec, kept_labels: np.ndarray) -> bool:
    is_drawn = task.label.source == "annotation" and view.outlines and view.outlines.find(str(task.label.positive))
    return bool(is_drawn) and POSITIVE not in kept_labels


def _labelled(tiles: pd.DataFrame) -> pd.DataFrame:
    tiles = tiles[tiles["label"] != UNLABELLED]
    return tiles.assign(label=tiles["label"] == POSITIVE)


def _held_out(tiles: pd.DataFrame, folds: list[Fold]) -> pd.DataFrame:
    first_test = {patient: number for number, fold in reversed(list(enumerate(folds))) for patient in fold.test}
    never_tested = {patient for fold in folds for patient in fold.training | fold.validation} - first_test.keys()
    tiles = tiles[~tiles["patient"].isin(never_tested)]
    return tiles.assign(fold=tiles["patient"].map(first_test).fillna(EXTERNAL_FOLD).astype(int))


def _view(study: Study, slide: TiledSlide, regions: pd.DataFrame | None) -> SlideTiles:
    facts = slide.manifest.summary
    outlines = study.outlines.get(slide.row["annotation"])
    if outlines and outlines.miss(facts["width_px"], facts["height_px"]):
        raise InputError(
            f"{slide.row['annotation']}: no outline lies on {slide.row['slide']}. Check that they belong together.",
            "outlines_miss_slide",
        )
    own_columns = () if study.regions is None else study.regions.columns
    measured = {users_column(name): facts["measures"].get(name.replace("_", " "), "") for name in MEASURED_NAMES}
    row = {name: value for name, value in measured.items() if name not in own_columns} | slide.row
    return SlideTiles(row, tile_boxes(slide.grid["x"], slide.grid["y"], facts["side_level0_px"]), outlines, regions)


def _kept_tiles(slide: TiledSlide, view: SlideTiles, labels: np.ndarray, task: TaskSpec) -> dict[str, np.ndarray]:
    keep = (slide.grid["status"] == KEPT).to_numpy() & (labels != OUT_OF_SCOPE)
    per_slide = {name: slide.row[name] for name in ("patient", "slide", "cohort")}
    per_slide |= {
        "slide_sha256": slide.manifest.inputs["slide"],
        "side_level0_px": slide.manifest.summary["side_level0_px"],
        **object_columns(slide.manifest),
    }
    truth = view.truth(task) if task.region_truth else {}
    return {
        **{name: values[keep] for name, values in truth.items()},
        **{name: np.full(keep.sum(), value, object) for name, value in per_slide.items()},
        **{name: slide.grid[name].to_numpy()[keep] for name in slide.grid.columns.drop("status")},
        **{ATTRIBUTE_COLUMN + name: view.attribute(name)[keep] for name in (*task.attributes, *task.explains)},
        **{TEST_SET_COLUMN + name: view.inside(drawn)[keep] for name, drawn in task.test_sets.items()},
        **({FEATURE_SHARE_COLUMN: view.feature_shares(task)[keep]} if task.relied_on_area else {}),
        "label": labels[keep],
    }


def _with_blocks(tiles: pd.DataFrame) -> pd.Series[int]:
    """Tiles outside the regions of truth are grouped into squares of the same size, numbered below zero.

    One region's score is noisier than a slide's, so only such squares are a fair reference for the regions.
    """
    has_truth = tiles["region"] >= 0
    side_tiles = max(1, round(np.sqrt(tiles["region"][has_truth].value_counts().median()))) if has_truth.any() else 1
    side_px = tiles["side_level0_px"].astype(int) * side_tiles
    blocks = tiles.groupby([tiles["slide"], tiles["x"] // side_px, tiles["y"] // side_px]).ngroup()
    return tiles["region"].where(has_truth, NO_REGION - 1 - blocks)


def _require_both_classes(cohort: TiledCohort, classes: tuple[str, str], internal: pd.DataFrame) -> None:
    for label, class_name in zip((True, False), classes, strict=True):
        if not (internal["label"] == label).any():
            raise InputError(
                f"no usable internal tile is '{class_name}', which leaves one class only, or none. A tile "
                "must lie wholly inside an outline or region, so smaller tiles may help."
                + describe_exclusions(cohort.excluded),
                "one_class",
            )


def _label_rows(study: Study, task: TaskSpec) -> pd.DataFrame:
    """The path and the label's value of each row that the label is read from."""
    if task.label.source == "annotation":
        return study.slides[["path"]].assign(value=task.label.positive)
    table = study.label_table(task)
    return table[["path"]].assign(value=table[users_column(str(task.label.column))])


def _missing_patients(study: Study, task: TaskSpec, labelled: pd.DataFrame) -> dict[str, int]:
    """Patients that the study gives a label, but who were left without a tile to score."""
    rows = _label_rows(study, task)
    known = [value for value in rows["value"].unique() if task.classes.of(value) != UNLABELLED]
    expected = study.slides[study.slides["path"].isin(rows["path"][rows["value"].isin(known)])]
    if task.within or task.label.source == "annotation":
        expected = expected[expected["annotation"] != ""]
    lost = expected[~expected["patient"].isin(labelled["patient"].unique())]
    return {name: lost["patient"][lost["cohort"] == name].nunique() for name in sorted(study.slides["cohort"].unique())}


def _notes(study: Study, task: TaskSpec, empty_regions: int, dealt: Dealt) -> list[str]:
    counted: dict[str, int] = defaultdict(int, {"Regions that hold no whole tile": empty_regions})
    counted["Other slides of patients with a microdissected slide, left out"] = len(dealt.unused_slides)
    counted["Tested patients whose model also learned from their site"] = dealt.of_trained_sites
    notes = list(study.notes)
    if task.label.source == "regions" and study.regions is not None:
        counted["Regions of slides that are not in the slide table"] = (
            ~study.regions["path"].isin(study.slides["path"])
        ).sum()
    if task.within or task.label.source == "annotation":
        counted["Slides without an annotation, left out"] = (study.slides["annotation"] == "").sum()
    if task.label.source == "annotation":
        named = set(map(folded, task.outline_classes))
        if others := sorted(
            {name for each in study.outlines.values() for name in each.areas if folded(name) not in named}
        ):
            notes.append(f"Outlines of {listed(others)} are not part of this task, and give no tile a label.")
    else:
        values = _label_rows(study, task)["value"]
        unused = [value for value in sorted(values.unique()) if task.classes.of(value) == UNLABELLED]
        counted[f"Rows whose label is neither class ({listed(unused)}), left out"] = values.isin(unused).sum()
    return notes + [f"{what}: {count}." for what, count in counted.items() if count]

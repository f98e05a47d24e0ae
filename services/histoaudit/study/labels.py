"""Gives each tile of a slide its label and attributes for one task."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from histoaudit.study.classes import NEGATIVE, OUT_OF_SCOPE, POSITIVE, UNLABELLED, Classes
from histoaudit.study.cohort import users_column
from histoaudit.study.outlines import Boxes, Outlines
from histoaudit.study.spec import LabelSpec, TaskSpec
from histoaudit.study.text import folded

Labels = NDArray[np.int8]


@dataclass(frozen=True)
class SlideTiles:
    """One slide's tiles, with all that the study says about that slide."""

    row: Mapping[Any, Any]
    boxes: Boxes
    outlines: Outlines | None
    regions: pd.DataFrame | None

    def labels(self, task: TaskSpec) -> Labels:
        label = task.label
        if label.source == "annotation":
            labels = self._from_outlines(label, task.within)
        else:
            values = self._values(users_column(str(label.column)), from_regions=label.source == "regions")
            labels = _coded(values, task.classes)
        if task.within:
            labels[~self.inside(task.within)] = OUT_OF_SCOPE
        return labels

    def inside(self, drawn: str) -> NDArray[np.bool_]:
        return self.outlines.holds(drawn, self.boxes) if self.outlines else np.zeros(len(self.boxes), bool)

    def attribute(self, name: str) -> NDArray[np.object_]:
        return self._values(users_column(name), from_regions=users_column(name) not in self.row)

    def truth(self, task: TaskSpec) -> dict[str, NDArray[Any]]:
        """Each tile's `truth`, and its `region`: a row of the region table, or -1."""
        column = users_column(str(task.region_truth))
        truth, rows = _coded(self._values(column, from_regions=True), task.truth_classes), np.full(len(self.boxes), -1)
        if self.regions is not None:
            regions, tiles = self._tiles_in_regions()
            known = _coded(self.regions[column].to_numpy(object), task.truth_classes)[regions] != UNLABELLED
            rows[tiles[known]] = self.regions.index[regions[known]]
        return {"truth": truth, "region": np.where(truth == UNLABELLED, -1, rows)}

    def feature_shares(self, task: TaskSpec) -> NDArray[np.float64]:
        """1 where a tile is of the outlines or regions that the task relies on, 0 where not, and NaN if unknown."""
        area = task.relied_on_area
        assert area is not None
        if area["outlines"]:
            drawn = self.outlines
            return np.full(len(self.boxes), drawn.overlaps(self.boxes, area["outlines"]) if drawn else np.nan, float)
        codes = _coded(self._values(users_column(area["column"]), from_regions=True), Classes(area["value"]))
        return np.where(codes == UNLABELLED, np.nan, codes == POSITIVE)

    def regions_without_tiles(self) -> int:
        return 0 if self.regions is None else len(self.regions) - len(np.unique(self._tiles_in_regions()[0]))

    def _from_outlines(self, label: LabelSpec, within: str | None) -> Labels:
        labels = np.full(len(self.boxes), UNLABELLED, np.int8)
        if self.outlines is None:  # not annotated is not the same as benign
            return labels
        positive = str(label.positive)
        if label.negative:
            in_negative = self.outlines.holds(label.negative, self.boxes)
            labels[in_negative & ~self.outlines.overlaps(self.boxes, only=positive)] = NEGATIVE
        else:
            # Under an outline of a class that the task does not name, a tile could be anything.
            scope = self.outlines.find(within) if within else None
            others = Outlines({name: area for name, area in self.outlines.areas.items() if name != scope})
            labels[~others.overlaps(self.boxes)] = NEGATIVE
        in_positive = self.outlines.holds(positive, self.boxes)
        if label.negative:
            in_positive &= ~self.outlines.overlaps(self.boxes, only=label.negative)
        labels[in_positive] = POSITIVE
        return labels

    def _values(self, column: str, from_regions: bool) -> NDArray[np.object_]:
        """A tile takes the value of the regions that wholly hold it, unless they disagree."""
        values = np.full(len(self.boxes), "" if from_regions else self.row[column], object)
        if from_regions and self.regions is not None:
            regions, tiles = self._tiles_in_regions()
            texts = self.regions[column].to_numpy(object)[regions]
            tiles, texts = tiles[texts != ""], texts[texts != ""]
            values[tiles] = texts
            values[[tile for tile, text in zip(tiles, texts, strict=True) if folded(text) != folded(values[tile])]] = ""
        return values

    def _tiles_in_regions(self) -> NDArray[np.intp]:
        assert self.regions is not None
        x, y, width, height = (self.regions[name].to_numpy() for name in ("x", "y", "width", "height"))
        return shapely.STRtree(self.boxes).query(shapely.box(x, y, x + width, y + height), predicate="covers")


def _coded(values: NDArray[np.object_], classes: Classes) -> Labels:
    codes, distinct = pd.factorize(values)
    return np.array([classes.of(value) for value in distinct], np.int8)[codes]

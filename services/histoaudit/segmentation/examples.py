"""Images to train or evaluate a segmenter on: a table of them and their nuclei, or a file of tiles."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from skimage.measure import label

from histoaudit.core.errors import InputError, SlideError, said_of
from histoaudit.core.files import require_file
from histoaudit.core.nuclei import MAX_TYPES, require_fine_enough
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.tables import METADATA_KEY
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.codec import decode
from histoaudit.imaging.mask_images import read_numbers
from histoaudit.imaging.nuclei import Example, Nuclei
from histoaudit.imaging.resolution import pixel_size
from histoaudit.imaging.shapes import Shapes
from histoaudit.imaging.slides import open_slide
from histoaudit.segmentation.segmenters import Segmenter
from histoaudit.study.cohort import existing_files
from histoaudit.study.shape_files import SlideFacts, holds_shapes, read_nuclei
from histoaudit.study.tables import Table, first_line, read_table
from histoaudit.study.text import folded, listed

MAX_EXAMPLE_PIXELS = 5000 * 5000
MAX_PARTS_PER_NUMBER = 2
EVERY_SPLIT = "all"


@dataclass
class ExampleReader:
    """`types` grows as files bring new classes, and names the type numbers of every example read so far."""

    numbered_types: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    slide_mpp: float | None = None
    teacher: Segmenter | None = None
    wants_types: bool = True
    types: list[str] = field(default_factory=list)
    rows_of_other_splits: int = 0
    _met: set[str] = field(default_factory=set)

    def read(self, path: Path, split: str | None, usual_split: str) -> tuple[int, Iterator[Example]]:
        """How many there are, and each in turn."""
        require_file(path)
        if recipe := _recipe_of_tiles(path):
            if recipe.stain != "none":  # which would turn bare stroma into nuclei
                raise InputError(
                    f"{path}: its tiles are normalised. Cut them again with --stain none.", "invalid_value"
                )
            return pq.read_metadata(path).num_rows, self._from_tiles(path, recipe.mpp)
        whole = read_table(path, ["file"])
        table = _only_split(whole, split, usual_split)
        self.rows_of_other_splits += len(whole.cells) - len(table.cells)
        table.filled("file")
        if self.teacher is None:
            table.filled("instances")
        rows = pd.DataFrame({name: existing_files(table, name) for name in ("file", "instances", "types")})
        rows["mpp"] = table.numbers("mpp") if table.has("mpp") else math.nan
        return len(rows), (self._from_files(*row) for row in rows.itertuples(index=False))

    def require_names_used(self) -> None:
        """Once all is read: a list of types, or a renaming, that met nothing is a mistake."""
        if not self.wants_types:
            return
        if self.numbered_types and not self.types:
            raise InputError("Types are named, but no nucleus has one. Add a column 'types'.", "unused_types")
        if unseen := [name for name in self.renamed if folded(name) not in self._met]:
            raise InputError(
                f"No class is called {listed(unseen)} (found {listed(sorted(self._met))}). Correct --rename.",
                "unknown_type",
            )

    def _from_tiles(self, path: Path, mpp: float) -> Iterator[Example]:
        for batch in pq.ParquetFile(path).iter_batches(64, columns=["image"]):
            for image in batch["image"].to_pylist():
                yield self._taught(str(path), decode(image), mpp)

    def _from_files(self, file: str, instances: str, types: str, stated_mpp: float) -> Example:
        with said_of(file), open_slide(Path(file)) as slide:
            mpp = pixel_size(slide, self.slide_mpp if math.isnan(stated_mpp) else stated_mpp)
            facts = SlideFacts(slide.width_px, slide.height_px, slide.objective_power, slide.origin_px)
            if slide.width_px * slide.height_px > MAX_EXAMPLE_PIXELS:
                raise SlideError(f"has over {MAX_EXAMPLE_PIXELS:,} pixels. Crop it, or tile it first.", "too_large")
            require_fine_enough(mpp)
            pixels = slide.read(0, 0, 0, slide.width_px, slide.height_px)
        if not instances:
            return self._taught(file, pixels, mpp)
        if holds_shapes(Path(instances)):
            return Example(file, pixels, mpp, self._from_shapes(Path(instances), facts))
        numbers = _numbers(Path(instances), facts)
        if (parts := label(numbers).max()) > MAX_PARTS_PER_NUMBER * (values := len(np.unique(numbers))):
            raise InputError(
                f"{instances}: has {parts} nuclei but {values} values, as a map of classes does. Give each nucleus "
                "its own number.",
                "bad_mask",
            )
        return Example(
            file,
            pixels,
            mpp,
            Nuclei.of(numbers, self._type_votes(Path(types), facts) if types and self.wants_types else None),
        )

    def _taught(self, name: str, pixels: RGB, mpp: float) -> Example:
        if self.teacher is None:
            raise InputError(
                f"{name}: its tiles have no nuclei marked. To train on them, name a --teacher.", "no_masks"
            )
        require_fine_enough(mpp)
        found = self.teacher.segment(pixels, mpp).resized((len(pixels), pixels.shape[1]))
        return Example(
            name, pixels, mpp, Nuclei(found.instances, self._numbers_of(("", *self.teacher.types))[found.type_of])
        )

    def _from_shapes(self, path: Path, facts: SlideFacts) -> Nuclei:
        named = read_nuclei(path, facts, self.numbered_types if self.wants_types else None)
        shapes = Shapes(named.areas, self._numbers_of(named.names))
        return shapes.painted((0, 0, facts.width_px, facts.height_px), (facts.height_px, facts.width_px))

    def _type_votes(self, path: Path, facts: SlideFacts) -> np.ndarray:
        numbers = _numbers(path, facts)
        if numbers.max() > len(self.numbered_types):
            raise InputError(
                f"{path}: has type {numbers.max()}, and {len(self.numbered_types)} types are named. Name types 1, 2, "
                "... in order with --types.",
                "unnamed_types",
            )
        return np.asarray(self._numbers_of(("", *self.numbered_types))[numbers])

    def _numbers_of(self, names: Sequence[str]) -> np.ndarray:
        renamed = {folded(old): new for old, new in self.renamed.items()}
        numbers = {"": 0}
        self._met |= set(map(folded, filter(None, set(names))))
        for name in dict.fromkeys(filter(None, names)):
            known, new = [folded(each) for each in self.types], renamed.get(folded(name), name)
            if folded(new) not in known:
                self.types.append(new)
            numbers[name] = 1 + [*known, folded(new)].index(folded(new))
        if len(self.types) > MAX_TYPES:
            raise InputError(f"The nuclei have over {MAX_TYPES} classes. Merge some with --rename.", "too_large")
        return np.array([numbers[name] for name in names], np.uint8)


def _recipe_of_tiles(path: Path) -> TileRecipe | None:
    """None unless the file is from `histoaudit tile`."""
    try:
        return TileRecipe.model_validate(json.loads(pq.read_schema(path).metadata[METADATA_KEY])["recipe"])
    except pa.ArrowException, OSError, KeyError, TypeError, ValueError:
        return None


def _only_split(table: Table, split: str | None, usual: str) -> Table:
    wanted = folded(split or usual)
    if wanted == EVERY_SPLIT or not (split or table.has("split")):
        return table
    splits = table.filled("split")
    if not (chosen := splits.map(folded) == wanted).any():
        raise table.error(
            first_line(~chosen),
            f"no row's split is '{wanted}' (found {listed(splits.unique())}). "
            f"Name one of those, or '{EVERY_SPLIT}', with --split.",
            "empty_split",
        )
    return Table(table.source, table.cells[chosen], table.headings)


def _numbers(path: Path, facts: SlideFacts) -> np.ndarray:
    numbers = read_numbers(path)
    if numbers.shape != (facts.height_px, facts.width_px) or numbers.min() < 0:
        raise InputError(
            f"{path}: is {numbers.shape[1]} x {numbers.shape[0]} px and its image {facts.width_px} x "
            f"{facts.height_px} px. They must be equal, and no number negative.",
            "bad_mask",
        )
    return numbers

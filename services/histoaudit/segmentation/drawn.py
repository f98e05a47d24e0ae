"""What a user drew on one slide, as a table to store: shapes, or a mask that spans the slide."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import type_number
from histoaudit.imaging.codec import decode, encode
from histoaudit.imaging.mask_images import read_mask
from histoaudit.imaging.nuclei import Nuclei, Shape
from histoaudit.imaging.shapes import Box, Shapes
from histoaudit.study.shape_files import SlideFacts, holds_shapes, read_feature, read_nuclei

PROPORTION_TOLERANCE = 0.01


@dataclass(frozen=True)
class SlideMask:
    levels: NDArray[np.uint8]
    width_px: int  # of the slide
    height_px: int

    def painted(self, box: Box, shape: Shape) -> Nuclei:
        """The mask's pixel under the centre of each pixel of `box`. All of it counts as one instance."""
        columns, rows = (
            (np.linspace(box[axis], box[axis + 2], 2 * count + 1)[1::2] * own / side).astype(int).clip(max=own - 1)
            for axis, count, own, side in zip(
                (0, 1), shape[::-1], self.levels.shape[::-1], (self.width_px, self.height_px), strict=True
            )
        )
        return Nuclei.of(self.levels[np.ix_(rows, columns)])


def drawn_table(path: Path, slide: SlideFacts, numbered_types: Sequence[str] | None) -> pd.DataFrame:
    """`numbered_types` names the type numbers of nuclei. None says that the file holds some other feature."""
    if holds_shapes(path):
        shapes = read_feature(path, slide) if numbered_types is None else read_nuclei(path, slide, numbered_types)
        return pd.DataFrame({"wkb": shapely.to_wkb(shapes.areas), "type": pd.Series(shapes.names, dtype=str)})
    height, width = (mask := read_mask(path)).shape
    if abs(height - width * slide.height_px / slide.width_px) > 1 + PROPORTION_TOLERANCE * height:
        raise InputError(
            f"{path}: is {width} x {height} px, which is not the shape of its slide ({slide.width_px} x "
            f"{slide.height_px} px). A mask must span the whole slide, at any scale.",
            "mask_misses_slide",
        )
    image = encode(mask.astype(np.uint8), "png")
    return pd.DataFrame({"image": [image], "width_px": slide.width_px, "height_px": slide.height_px})


def drawing_from(table: pd.DataFrame, types: Sequence[str]) -> Shapes | SlideMask:
    if "image" in table:
        return SlideMask(decode(table["image"].iloc[0]), *table[["width_px", "height_px"]].iloc[0])
    numbers = {name: type_number(name, types) if name else 0 for name in table["type"].unique()}
    return Shapes(
        np.asarray(shapely.from_wkb(table["wkb"].to_numpy(object))), table["type"].map(numbers).to_numpy(np.uint8)
    )

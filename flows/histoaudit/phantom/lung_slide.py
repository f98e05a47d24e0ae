"""Lays out one slide of the paper-like cohort: a tumour beside benign tissue, in blocks of one subtype each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histoaudit.imaging.arrays import RGB
from histoaudit.phantom.lung_tissue import SUBTYPES, Nucleus, paint_lung
from histoaudit.phantom.slide import filled, ring_around
from histoaudit.phantom.tissue import Field, Staining

TILE_PX = 32
BLOCK_PX = 2 * TILE_PX  # the side of a microdissected region
# Rows and columns of blocks, and the columns that are tumour. A border of glass, one block wide, lies around them.
LAYOUTS = {"section": (2, 4, 2), "tumour only": (2, 2, 2), "no tumour": (2, 3, 0), "microdissected": (5, 7, 5)}
SECOND_SUBTYPE_CHANCE = 0.6


@dataclass(frozen=True)
class Block:
    x: int
    y: int
    subtype: str

    @property
    def ring(self) -> Field:
        return np.array(
            [(self.x + BLOCK_PX * x, self.y + BLOCK_PX * y) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))], float
        )


@dataclass(frozen=True)
class LungSlide:
    pixels: RGB
    outlines: list[Field]
    nuclei: list[Nucleus]
    tumour: list[Block]
    regions: list[Block]  # those of the tumour's blocks that were microdissected


def make_lung_slide(
    layout: str, dominant: str, metastatic: bool, regions: int, staining: Staining, rng: np.random.Generator
) -> LungSlide:
    """A region's subtype is drawn without regard to its slide, so only whole slides link subtype to mutation."""
    rows, columns, tumour_columns = LAYOUTS[layout]
    subtypes = np.full((rows, columns), dominant, "U20")
    subtypes[:, tumour_columns:] = _any_subtypes(rows * (columns - tumour_columns), rng).reshape(rows, -1)
    cells = rng.permutation(np.argwhere(np.ones((rows, tumour_columns))))
    others = regions or (len(cells) > 0 and rng.random() < SECOND_SUBTYPE_CHANCE)
    subtypes[tuple(cells[: int(others)].T)] = _any_subtypes(int(others), rng)
    blocks = [Block((x + 1) * BLOCK_PX, (y + 1) * BLOCK_PX, str(subtypes[y, x])) for y, x in cells.tolist()]
    size_px = np.array([columns + 2, rows + 2]) * BLOCK_PX
    section = _around(columns, rows, 0.14, rng)
    outlines = [_around(tumour_columns, rows, 0.2, rng)] if tumour_columns else []
    tumour = filled(outlines[0], size_px) if outlines else np.zeros(size_px[::-1], bool)
    by_pixel = np.pad(subtypes, 1, mode="edge").repeat(BLOCK_PX, 0).repeat(BLOCK_PX, 1)
    pixels, nuclei = paint_lung(filled(section, size_px), tumour, by_pixel, metastatic, staining, rng)
    return LungSlide(pixels, outlines, nuclei, blocks, blocks[:regions])


def _any_subtypes(count: int, rng: np.random.Generator) -> NDArray[np.str_]:
    return rng.choice(SUBTYPES, count, p=[0.5 if name == "solid" else 0.1 for name in SUBTYPES])


def _around(columns: int, rows: int, margin_blocks: float, rng: np.random.Generator) -> Field:
    """A wavy, rounded outline that wholly holds this many blocks."""
    radii = columns / 2 + margin_blocks, rows / 2 + margin_blocks
    squareness = 9 * max(rows, columns)
    return ring_around((1 + columns / 2, 1 + rows / 2), radii, squareness, 0.05 / max(rows, columns), rng, BLOCK_PX)

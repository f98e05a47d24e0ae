"""Lays out one phantom slide: a piece of tissue on glass, with a tumour that has a benign pocket."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.phantom.tissue import Field, Pattern, Staining, paint

TILE_PX = 64
COLUMNS, ROWS = 6, 4
SIZE_PX = np.array([COLUMNS, ROWS]) * TILE_PX
RING_VERTICES = 72


@dataclass(frozen=True)
class PhantomSlide:
    pixels: RGB
    outline: Field  # rows of (x, y)
    hole: Field


def make_slide(pattern: Pattern, staining: Staining, rng: np.random.Generator, atypia: float = 1.0) -> PhantomSlide:
    """Tissue covers five columns of three tiles. The tumour holds the first two, and its edge crosses the third."""
    section = ring_around((2.45, 1.45), (2.95, 1.85), 6, 0.02, rng)
    outline = ring_around((1.05, 1.5), (1.45, 1.95), 6, 0.02, rng)
    hole = ring_around((float(rng.choice([0.5, 1.5])), float(rng.choice([0.5, 1.5, 2.5]))), (0.3, 0.3), 2, 0.08, rng)
    mirrored = rng.random(2) < 0.5
    section, outline, hole = (np.where(mirrored, SIZE_PX - ring, ring) for ring in (section, outline, hole))
    pixels = paint(filled(section), filled(outline) & ~filled(hole), pattern, atypia, staining, rng)
    return PhantomSlide(pixels, outline, hole)


def ring_around(
    centre_tiles: tuple[float, float],
    radii_tiles: tuple[float, float],
    squareness: float,
    wobble: float,
    rng: np.random.Generator,
    tile_px: int = TILE_PX,
) -> Field:
    """A superellipse with a wavy edge."""
    angles = np.linspace(0, 2 * np.pi, RING_VERTICES, endpoint=False)
    directions = np.c_[np.cos(angles), np.sin(angles)]
    reach = 1 / np.linalg.norm(directions, ord=squareness, axis=1)
    reach *= 1 + wobble * sum(np.sin(waves * angles + rng.uniform(0, 2 * np.pi)) for waves in (3, 7))
    return np.asarray((centre_tiles + directions * reach[:, None] * radii_tiles) * tile_px)


def filled(ring: Field, size_px: NDArray[np.int_] = SIZE_PX) -> Mask:
    image = Image.new("1", tuple(size_px.tolist()))
    ImageDraw.Draw(image).polygon(ring.ravel().tolist(), fill=1)
    return np.asarray(image)

"""Measures how a slide was stained and scanned, from its tiles before they are normalised."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histoaudit.core.recipes import BACKGROUND_GREY, TileRecipe
from histoaudit.imaging import macenko
from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.compiled import compiled
from histoaudit.imaging.filters import grey_levels, tissue_mask
from histoaudit.imaging.slides import Slide
from histoaudit.tiling.grid import Grid

SLIDE_SAMPLE_PIXELS = 200_000
DETAIL_PX = 128
JPEG_BLOCK_PX = 8
MIN_GLASS_PIXELS = 50
GLASS_SPREAD_LEVELS = 6
INKED_SHARE = 0.001
FINGERPRINT_PX = 96
MAX_OVERVIEW_PIXELS = 4096**2


@dataclass(frozen=True)
class TileSurvey:
    pixels: RGB  # a sparse sample
    ink_share: float
    sharpness: float | None  # None for a rejected tile
    blockiness: float | None


def survey_tile(tile: RGB, ink: Mask | None, kept: bool, grid: Grid) -> TileSurvey:
    stride = _stride(len(tile), grid)
    pixels = tile[::stride, ::stride].reshape(-1, 3).copy()
    if ink is not None:
        pixels = pixels[~ink[::stride, ::stride].ravel()]
    return TileSurvey(pixels, 0.0 if ink is None else float(ink.mean()), *(_detail(tile) if kept else (None, None)))


def survey_glass(colour: RGB, size_px: int, grid: Grid) -> TileSurvey:
    """For a tile that was not read. It weighs as much as one that was."""
    return TileSurvey(colour[None].repeat(len(range(0, size_px, _stride(size_px, grid))) ** 2, 0), 0.0, None, None)


def _stride(size_px: int, grid: Grid) -> int:
    return max(1, int(size_px * (grid.columns * grid.rows / SLIDE_SAMPLE_PIXELS) ** 0.5)) | 1


def _detail(tile: RGB) -> tuple[float, float]:
    """Fine against coarse contrast, and steps on JPEG's block edges against those between. Both are log ratios."""
    grey = grey_levels(tile[:DETAIL_PX, :DETAIL_PX])
    fine, coarse, steps = _differences(np.concatenate([grey, grey.T], axis=1))
    on_edges = steps[JPEG_BLOCK_PX - 1 :: JPEG_BLOCK_PX].mean()
    return float(np.log((fine + 0.1) / (coarse + 0.1))), float(np.log((on_edges + 0.1) / (steps.mean() + 0.1)))


@compiled
def _differences(grey: NDArray[np.uint8]) -> tuple[float, float, NDArray[np.float64]]:
    """Mean absolute differences down the columns: the second, that over four rows, and the first after each row."""
    rows, columns = grey.shape
    fine, coarse, steps = 0, 0, np.zeros(rows - 1)
    for y in range(rows - 1):
        step = 0
        for x in range(columns):
            step += int(abs(np.int32(grey[y + 1, x]) - np.int32(grey[y, x])))
        for x in range(columns if y + 2 < rows else 0):
            fine += int(abs(np.int32(grey[y + 2, x]) - 2 * np.int32(grey[y + 1, x]) + np.int32(grey[y, x])))
        for x in range(columns if y + 4 < rows else 0):
            coarse += int(abs(np.int32(grey[y + 4, x]) - np.int32(grey[y, x])))
        steps[y] = step / columns
    return fine / ((rows - 2) * columns), coarse / ((rows - 4) * columns), steps


@dataclass
class SlideSurvey:
    tiles: list[TileSurvey] = field(default_factory=list)

    def measures(self, slide: Slide, grid: Grid, recipe: TileRecipe) -> dict[str, str]:
        """By NAME or NAME:PART, as text. What could not be measured is empty."""
        kept = [tile for tile in self.tiles if tile.sharpness is not None]
        if not kept:
            return {}
        tissue = np.concatenate([tile.pixels for tile in kept])
        numbers = {
            "pixel size": round(grid.slide_mpp, 3),
            "compression:blocks": np.mean([tile.blockiness or 0 for tile in kept]),
            **_background(np.concatenate([tile.pixels for tile in self.tiles])),
            **_stain_hues(tissue),
            "amount of stain": macenko.DENSITY[tissue[tissue_mask(tissue)]].mean()
            if tissue_mask(tissue).any()
            else None,
            "sharpness": np.median([tile.sharpness or 0 for tile in kept]),
            "tissue area": len(kept) * (recipe.size_px * recipe.mpp / 1000) ** 2,
        }
        inked = sum(tile.ink_share for tile in self.tiles) >= INKED_SHARE * len(kept)
        return {
            "scanner": slide.scanner,
            "compression:format": slide.compression,
            "ink": "inked" if inked else "clean",
            **{name: "" if value is None else f"{value:.5g}" for name, value in numbers.items()},
        }


def _background(pixels: RGB) -> dict[str, float | None]:
    names = [f"background colour:{part}" for part in ("brightness", "red", "blue")]
    grey = grey_levels(pixels)
    if np.count_nonzero(grey >= BACKGROUND_GREY) < MIN_GLASS_PIXELS:
        return dict.fromkeys(names)
    # Near the brightest level only, since pale tissue and blurred edges reach above the background's threshold.
    floor = max(np.quantile(grey[grey >= BACKGROUND_GREY], 0.75) - GLASS_SPREAD_LEVELS, BACKGROUND_GREY)
    red, green, blue = np.median(pixels[grey >= floor], axis=0).round().tolist()
    return dict(zip(names, (green, red - green, blue - green), strict=True))


def _stain_hues(pixels: RGB) -> dict[str, float | None]:
    """The stains' directions, which do not change with how much of each the tissue takes up."""
    names = [f"stain hue:{stain} {channel}" for stain in ("haematoxylin", "eosin") for channel in ("red", "blue")]
    try:
        directions = macenko.fit(pixels).directions
    except macenko.StainFitError:
        return dict.fromkeys(names)
    return dict(zip(names, directions[[0, 2]].T.ravel().tolist(), strict=True))


def fingerprint(slide: Slide, thumbnail: RGB) -> bytes:
    """A small grey picture of the tissue, cropped to it, from which copies of a slide are recognised."""
    downsample = slide.downsamples[-1]
    width, height = int(slide.width_px / downsample), int(slide.height_px / downsample)
    # The whole slide if that is cheap: the thumbnail lacks the strip beyond the last whole tile.
    cheap = max(width, height) >= 2 * FINGERPRINT_PX and width * height <= MAX_OVERVIEW_PIXELS
    grey = grey_levels(slide.read(0, 0, len(slide.downsamples) - 1, width, height) if cheap else thumbnail)
    tissue = grey < BACKGROUND_GREY
    (left, right), (top, bottom) = (_middle_of(tissue.sum(axis=axis) + 1e-6) for axis in (0, 1))
    picture = Image.fromarray(grey).resize((FINGERPRINT_PX,) * 2, Image.Resampling.HAMMING, (left, top, right, bottom))
    return picture.tobytes()


def _middle_of(profile: np.ndarray) -> tuple[float, float]:
    """The span that holds all but the outermost tissue, so that a speck of dust does not move it."""
    start, end = np.interp(
        np.array([0.01, 0.99]) * profile.sum(), np.r_[0, profile.cumsum()], np.arange(len(profile) + 1)
    )
    return float(start), float(end)

"""Builds real tissue and real glass into pyramidal Aperio slides of any size, and keeps them under out/.

A slide is a mosaic of square blocks. Each distinct block is coded once, so even a huge slide is written in seconds.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import tifffile
from PIL import Image
from scipy import ndimage

from histoaudit.core.files import atomic_write

ROOT = Path(__file__).parents[2]
DATA, CACHE = ROOT.parent / "shared" / "data", ROOT / "out" / "speed" / "slides"
SMALL_TILES, USUAL_TILES = 16, 1000  # of tissue, 256 um a side; the usual slide is 16 x 12 mm
TILE_UM = 256
TISSUE_SHARE = 1 / 3
STEP = 4  # between levels; a block is STEP x STEP stored tiles, and so one stored tile of the next level
TISSUE_BLOCKS, GLASS_BLOCKS = 24, 4
GLASS_REGION = (0, 0), 0, (480, 480)  # of CMU-1-Small-Region.svs
QUALITY = 70

# By whether it is held aside and by the slide's pixel size: a folder of fields, and their pixel size.
TISSUE = {
    (False, 0.5): ("nuclei/consep/images", 0.25),
    (False, 0.25): ("nuclei/consep/images", 0.25),
    (True, 0.5): ("breast/images", 0.5),
    (True, 0.25): ("nuclei/monuseg/images", 0.25),
}


@dataclass(frozen=True)
class Format:
    title: str
    mpp: float
    stored_px: int
    encode: Callable[[np.ndarray], bytes]
    tags: dict


_RGB = functools.partial(imagecodecs.jpeg8_encode, level=QUALITY, outcolorspace="RGB", subsampling="444")
_RGB_TAGS = {"compression": "jpeg", "compressionargs": {"outcolorspace": "RGB"}, "subsampling": (1, 1)}
_YCBCR = functools.partial(imagecodecs.jpeg8_encode, level=QUALITY, subsampling="420")
_JPEG2000 = functools.partial(imagecodecs.jpeg2k_encode, level=36, codecformat="j2k", reversible=False)  # in dB
FORMATS = {
    "jpeg": Format("240 px RGB JPEG", 0.5, 240, _RGB, _RGB_TAGS),
    "ycbcr": Format("256 px YCbCr JPEG", 0.5, 256, _YCBCR, {"compression": "jpeg"}),
    "jpeg2000": Format("256 px JPEG 2000", 0.5, 256, _JPEG2000, {"compression": "aperio_jp2000_rgb"}),
    "40x": Format("240 px RGB JPEG at 40x", 0.25, 240, _RGB, _RGB_TAGS),
}


def slide(kind="jpeg", tiles=USUAL_TILES, *, held_aside, seed=0, tissue_share=TISSUE_SHARE) -> Path:
    """A slide with about `tiles` tiles of tissue. Figures are reported on the tissue held aside: never tune on it."""
    path = CACHE / f"{'held' if held_aside else 'tuning'}_{kind}_{tiles}_{tissue_share:.2f}_{seed}.svs"
    if not path.exists():
        form = FORMATS[kind]
        block_um = STEP * form.stored_px * form.mpp
        layout = _layout(tiles * (TILE_UM / block_um) ** 2, tissue_share, np.random.default_rng(seed))
        with atomic_write(path) as file:
            _write(file, form, layout, *_blocks(kind, held_aside))
    return path


def _layout(tissue_blocks, tissue_share, rng):
    """Each block's number: ragged pieces of tissue with holes, and glass around them."""
    rows = max(1, round((tissue_blocks / tissue_share * 3 / 4) ** 0.5))
    shape = rows, max(1, round(tissue_blocks / tissue_share / rows))
    relief = ndimage.gaussian_filter(rng.normal(size=shape), rows / 12)
    is_tissue = relief >= np.quantile(relief, 1 - tissue_share)
    glass = TISSUE_BLOCKS + rng.integers(GLASS_BLOCKS, size=shape)
    return np.where(is_tissue, rng.integers(TISSUE_BLOCKS, size=shape), glass)


@functools.cache
def _blocks(kind, held_aside):
    """For each block: its coded tiles on level 0, its coded tile on level 1, and its pixels on level 2."""
    form = FORMATS[kind]
    side, stored = STEP * form.stored_px, form.stored_px
    folder, field_mpp = TISSUE[held_aside, form.mpp]
    fields = (
        np.asarray(Image.open(path).convert("RGB").reduce(round(form.mpp / field_mpp)))
        for path in itertools.cycle(sorted((DATA / folder).iterdir()))
    )
    with openslide.OpenSlide(DATA / "slides" / "CMU-1-Small-Region.svs") as skin:
        glass = np.asarray(skin.read_region(*GLASS_REGION).convert("RGB"))
    blocks = [_mosaic(fields, side, round(0.5 / form.mpp)) for _ in range(TISSUE_BLOCKS)]
    blocks += [_squared(np.rot90(glass, turns), side) for turns in range(GLASS_BLOCKS)]

    def coded(pixels):
        return bytes(form.encode(np.ascontiguousarray(pixels)))

    return (
        [[[coded(tile) for tile in np.hsplit(row, STEP)] for row in np.vsplit(block, STEP)] for block in blocks],
        [coded(Image.fromarray(block).reduce(side // stored)) for block in blocks],
        np.array([Image.fromarray(block).reduce(STEP**2) for block in blocks]),
    )


def _mosaic(fields, side, zoom):
    """Fields are about 250 um wide, so a block takes four at 20x and one at 40x."""
    across = 2 // zoom
    return np.vstack(
        [np.hstack([_squared(next(fields), side // across) for _ in range(across)]) for _ in range(across)]
    )


def _squared(pixels, side):
    return np.pad(pixels, [(0, max(0, side - each)) for each in pixels.shape[:2]] + [(0, 0)], "symmetric")[:side, :side]


def _write(file, form, layout, level0, level1, level2):
    stored, (rows, columns) = form.stored_px, layout.shape
    # As a scanner's, the sides are no multiples of STEP, so that the downsamples are not quite whole.
    height, width = rows * STEP * stored - 3, columns * STEP * stored - 5
    overview = np.vstack([np.hstack(level2[row]) for row in layout])
    levels = (
        (tile for row in layout for y in range(STEP) for block in row for tile in level0[block][y]),
        (level1[block] for block in layout.flat),
        (
            bytes(form.encode(_squared(overview[y : y + stored, x : x + stored], stored).copy()))
            for y in range(0, height // STEP**2, stored)
            for x in range(0, width // STEP**2, stored)
        ),
    )
    with tifffile.TiffWriter(file, bigtiff=True) as tiff:
        for level, tiles in enumerate(levels):
            tiff.write(
                tiles,
                shape=(height // STEP**level, width // STEP**level, 3),
                dtype=np.uint8,
                tile=(stored, stored),
                photometric="rgb",
                description=f"Aperio Image Library (histoaudit benchmark)|MPP = {form.mpp}|Title = SYNTHETIC",
                metadata=None,
                **form.tags,
            )

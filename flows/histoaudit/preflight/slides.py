"""Opens each slide and looks at a few small patches, which costs the same however large the slide is."""

import hashlib
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from histoaudit.core.errors import InputError, SlideError
from histoaudit.core.places import is_remote
from histoaudit.core.recipes import TileShape
from histoaudit.core.slide_files import find_slide
from histoaudit.core.stages import Manifest
from histoaudit.imaging.filters import tissue_mask
from histoaudit.imaging.resolution import pixel_size
from histoaudit.imaging.slides import Slide, open_slide, read_header
from histoaudit.study.cohort import stated_mpp
from histoaudit.study.outlines import Outlines
from histoaudit.tiling.grid import Grid, plan_grid

PATCH_PX = 32
PATCHES_IN_OUTLINES = 64  # at most; the first that shows tissue settles it
MIN_TISSUE_IN_OUTLINES = 0.1
ENDS_BYTES = 1 << 16


@dataclass(frozen=True)
class Glimpse:
    grid: Grid | None = None  # None if the slide cannot be used
    tissue_tiles: float = 0
    likeness: str = ""  # equal for copies of one file
    error: InputError | None = None


def glimpse(row: Mapping[Any, Any], shape: TileShape, outlines: Outlines | None, patches: int) -> Glimpse:
    """A remote slide's pixels would have to be downloaded, so only its header is checked."""
    path, rng = row["path"], np.random.default_rng(zlib.crc32(row["slide"].encode()))
    try:
        with nullcontext(read_header(path)) if is_remote(path) else open_slide(path) as slide:
            mpp = pixel_size(slide, stated_mpp(row))
            grid = plan_grid(slide, mpp, shape.size_px, shape.mpp)
            tiles, misses = (
                float(grid.columns * grid.rows),
                bool(outlines and outlines.miss(slide.width_px, slide.height_px)),
            )
            if slide.tile_files:
                tiles = len(slide.tile_files) * (slide.tile_file_px // grid.side_level0_px) ** 2
            elif isinstance(slide, Slide) and not is_remote(path):
                slide.skip_damage_search()
                points = rng.random((patches, 2)) * (slide.width_px, slide.height_px)
                tiles *= np.mean([share >= 0.5 for share in _tissue_shares(slide, points)])
                misses = misses or bool(outlines and outlines.areas and not _on_tissue(slide, outlines, rng))
    except SlideError as error:
        return Glimpse(error=SlideError(f"{path}: {error} A run would leave this slide out.", error.reason))
    return Glimpse(grid, tiles, _likeness(path), _outlines_miss(row) if misses else None)


def glimpse_of_features(row: Mapping[Any, Any], file: Manifest | None, outlines: Outlines | None) -> Glimpse:
    if file is None:  # the model's problem is known already
        return Glimpse()
    facts = file.summary
    grid = Grid(facts["slide_mpp"] or math.nan, facts["side_level0_px"], facts["columns"], facts["rows"], 0, 1)
    misses = outlines and outlines.miss(facts["width_px"], facts["height_px"])
    return Glimpse(grid, facts["tiles"], facts["features_sha256"], _outlines_miss(row) if misses else None)


def _outlines_miss(row: Mapping[Any, Any]) -> InputError:
    message = f"{row['annotation']}: its outlines miss the tissue of {row['slide']}. Check that they belong together."
    return InputError(message, "outlines_miss_slide")


def _tissue_shares(slide: Slide, points: np.ndarray) -> Iterator[float]:
    side = min(PATCH_PX, slide.width_px, slide.height_px)
    for x, y in (points - side / 2).clip(0, (slide.width_px - side, slide.height_px - side)).astype(int).tolist():
        yield float(tissue_mask(slide.read(x, y, 0, side, side)).mean())


def _on_tissue(slide: Slide, outlines: Outlines, rng: np.random.Generator) -> bool:
    parts = shapely.get_parts(list(outlines.areas.values()))
    sizes = shapely.area(parts)
    chosen = parts[rng.choice(len(parts), 4 * PATCHES_IN_OUTLINES, p=sizes / sizes.sum())]
    bounds = shapely.bounds(chosen)
    points = rng.uniform(bounds[:, :2], bounds[:, 2:])
    inside = np.any([shapely.contains_xy(area, points) for area in outlines.areas.values()], axis=0)
    candidates = np.vstack([points[inside][:PATCHES_IN_OUTLINES], shapely.get_coordinates(chosen[0])[:1]])
    candidates = candidates[((candidates >= 0) & (candidates <= (slide.width_px, slide.height_px))).all(axis=1)]
    return any(share >= MIN_TISSUE_IN_OUTLINES for share in _tissue_shares(slide, candidates))


def _likeness(address: str) -> str:
    """The size, start, middle and end of the slide's largest file. Two scans never agree in all of those."""
    if is_remote(address) or (files := find_slide(address)).kind == "tiles":
        return ""
    size, path = max((part.size_bytes, part.address) for part in files.parts)
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        for offset in (0, size // 2, max(0, size - ENDS_BYTES)):
            file.seek(offset)
            digest.update(file.read(ENDS_BYTES))
    return f"{size}:{digest.hexdigest()}"

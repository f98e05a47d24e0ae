"""Segments a slide of any size a block at a time, so that no nucleus is split or doubled at a seam.

Each block is read with a halo that is wider than a nucleus, and offers every nucleus that touches its own part.
A nucleus on a seam is so seen whole from both sides, and the second sighting is dropped.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np
import shapely

from histoaudit.core.parallel import map_ahead
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.imaging.filters import tissue_mask
from histoaudit.imaging.resolution import level_for
from histoaudit.imaging.shapes import Areas, Box, Shapes, outlined
from histoaudit.imaging.slides import Slide
from histoaudit.segmentation.segmenters import Segmenter

BLOCK_UM = 512.0
HALO_UM = 32.0
MIN_TISSUE_UM2 = 4.0
SAME_NUCLEUS_SHARE = 0.3  # of the smaller of two shapes


def segment_slide(
    slide: Slide,
    slide_mpp: float,
    segmenter: Segmenter,
    pool: Executor,
    ahead: int,
    on_progress: OnProgress = ignore_progress,
    block_um: float = BLOCK_UM,
) -> Iterator[Shapes]:
    """Each block's nuclei, in level-0 pixels."""
    level = level_for(slide, segmenter.mpp / slide_mpp)
    downsample = slide.downsamples[level]
    mpp, halo_px = slide_mpp * downsample, HALO_UM / slide_mpp
    across, down = (_edges(side, block_um / slide_mpp) for side in (slide.width_px, slide.height_px))
    blocks = [(left, top, right, bottom) for top, bottom in down for left, right in across]

    def nuclei_touching(block: Box) -> Shapes:
        x, y = (max(0, round(round((start - halo_px) / downsample) * downsample)) for start in block[:2])
        width = max(1, int((min(block[2] + halo_px, slide.width_px) - x) / downsample))
        height = max(1, int((min(block[3] + halo_px, slide.height_px) - y) / downsample))
        pixels = slide.read(x, y, level, width, height)
        if np.count_nonzero(tissue_mask(pixels)) * mpp**2 < MIN_TISSUE_UM2:
            return Shapes(np.empty(0, object), np.empty(0, np.uint8))
        found = outlined(segmenter.segment(pixels, mpp), (x, y, x + width * downsample, y + height * downsample))
        return found.where(shapely.intersects(found.areas, shapely.box(*block)))

    # A block's earlier neighbours are the one before it and three in the row above.
    recent: deque[Areas] = deque([np.empty(0, object)], maxlen=len(across) + 1)
    for done, (block, found) in enumerate(zip(blocks, map_ahead(pool, nuclei_touching, blocks, ahead), strict=True)):
        on_progress(done, len(blocks))
        new = _without(found, np.concatenate([recent[-1], *itertools.islice(recent, 3)]))
        interior = shapely.box(*np.add(block, (halo_px, halo_px, -halo_px, -halo_px)))
        recent.append(new.areas[~shapely.contains(interior, shapely.envelope(new.areas))])
        yield new


def _edges(side_px: int, most_px: float) -> list[tuple[float, float]]:
    return list(itertools.pairwise(np.linspace(0, side_px, math.ceil(side_px / most_px) + 1).tolist()))


def _without(found: Shapes, earlier: Areas) -> Shapes:
    ours, theirs = shapely.STRtree(earlier).query(found.areas, "intersects")
    shared = shapely.area(shapely.intersection(found.areas[ours], earlier[theirs]))
    smaller = np.minimum(shapely.area(found.areas[ours]), shapely.area(earlier[theirs]))
    return found.where(~np.isin(np.arange(len(found)), ours[shared > SAME_NUCLEUS_SHARE * smaller]))

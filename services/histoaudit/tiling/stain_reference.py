"""Measures the stains of the user's reference tile or slide."""

import itertools

import numpy as np

from histoaudit.core.errors import SlideError
from histoaudit.core.recipes import StainReference
from histoaudit.imaging import filters, macenko
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.reference import to_reference
from histoaudit.imaging.slides import Slide

PATCH_PX = 512
MAX_WHOLE_PIXELS = 2048**2
MAX_PATCHES = 64
MAX_PATCHES_TRIED = 4096


def fit_reference(slide: Slide) -> StainReference:
    """A tile is fitted whole. A slide is fitted on the pooled pixels of tissue patches from all over it."""
    if slide.width_px * slide.height_px <= MAX_WHOLE_PIXELS:
        patches = [slide.read(0, 0, 0, slide.width_px, slide.height_px)]
    else:
        patches = _tissue_patches(slide)
    try:
        return to_reference(macenko.fit(np.array(patches, np.uint8)))
    except macenko.StainFitError:
        raise SlideError(
            "does not show two stains, so it cannot be the reference. Choose well-stained H&E tissue.",
            "bad_reference",
        ) from None


def _tissue_patches(slide: Slide) -> list[RGB]:
    columns, rows = slide.width_px // PATCH_PX, slide.height_px // PATCH_PX
    order = np.random.default_rng(0).permutation(columns * rows)[:MAX_PATCHES_TRIED].tolist()
    patches = (slide.read(i % columns * PATCH_PX, i // columns * PATCH_PX, 0, PATCH_PX, PATCH_PX) for i in order)
    return list(itertools.islice((patch for patch in patches if not filters.rejection(patch)), MAX_PATCHES))

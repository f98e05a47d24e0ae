"""A slide's pixel size, and which of its levels to read."""

from histoaudit.core.errors import SlideError
from histoaudit.imaging.slides import SlideHeader

MPP_TOLERANCE = 0.02
PLAUSIBLE_MPP = (0.08, 64.0)
HOW_TO_GIVE_MPP = "Give the true microns per pixel in the 'mpp' column of the slide table, or with --slide-mpp."


def pixel_size(slide: SlideHeader, override: float | None) -> float:
    if override is not None:
        mpp = override
    elif slide.stated_mpp is None:
        raise SlideError(f"states no pixel size. {HOW_TO_GIVE_MPP}", "no_pixel_size")
    else:
        mpp, down = slide.stated_mpp
        if abs(down / mpp - 1) > MPP_TOLERANCE:
            raise SlideError(f"has oblong pixels of {mpp:g} by {down:g} um. Resample it.", "bad_pixel_size")
    if not PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]:
        raise SlideError(f"has an implausible pixel size of {mpp:g} um. {HOW_TO_GIVE_MPP}", "bad_pixel_size")
    return mpp


def level_for(slide: SlideHeader, reduction: float) -> int:
    """The coarsest level that is still as fine as level 0 reduced by this factor."""
    fine_enough = [factor for factor in slide.downsamples if factor <= reduction * (1 + MPP_TOLERANCE)]
    return slide.downsamples.index(max(fine_enough, default=slide.downsamples[0]))

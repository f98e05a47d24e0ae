"""Outlines drawn over thumbnails, so that a person can see whether they fit."""

from collections.abc import Iterable, Iterator

import numpy as np

from histoaudit.core.errors import SlideError
from histoaudit.core.places import is_remote
from histoaudit.imaging.pyramid import Pyramid
from histoaudit.imaging.slides import open_slide
from histoaudit.preflight.slides import Glimpse
from histoaudit.report.check_page import SIDE_PX, OutlinedSlide
from histoaudit.study.loading import Study

MAX_PICTURES, MAX_REMOTE_PICTURES = 60, 4  # a remote slide has to be downloaded
MAX_PIXELS_READ = 200_000_000


def outlined_slides(study: Study, glimpses_by_cut: Iterable[list[Glimpse]]) -> Iterator[OutlinedSlide]:
    """Those whose outlines miss come first, and then a seeded sample of the others."""
    usable = [[each for each in of_slide if each.grid] for of_slide in zip(*glimpses_by_cut, strict=True)]
    slides = study.slides.assign(
        usable=list(map(bool, usable)), misses=[any(each.error for each in of_slide) for of_slide in usable]
    )
    slides = slides[slides["usable"] & slides["annotation"].isin(study.outlines)]
    slides = slides.sample(frac=1, random_state=np.random.default_rng(study.spec.seed))
    chosen = slides.sort_values("misses", ascending=False, kind="stable").head(MAX_PICTURES)
    remote = chosen["path"].map(is_remote).astype(bool)
    for row in chosen[~remote | (remote.cumsum() <= MAX_REMOTE_PICTURES)].to_dict("records"):
        try:
            with open_slide(row["path"]) as slide:
                if slide.width_px * slide.height_px / max(slide.downsamples) ** 2 > MAX_PIXELS_READ:
                    continue
                slide.skip_damage_search()
                overview, _ = Pyramid(slide).overview(2 * SIDE_PX)
        except SlideError:
            continue  # tiling will name the damage
        size_px = slide.width_px, slide.height_px
        yield OutlinedSlide(row["slide"], overview, size_px, study.outlines[row["annotation"]], row["misses"])

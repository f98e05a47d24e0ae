"""Renders check.html: one file, with no script and no outside request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import shapely
from PIL import Image

from histoaudit.core.preflight import Preflight
from histoaudit.report.figures import data_uri
from histoaudit.report.page import templates
from histoaudit.study.outlines import Outlines

SIDE_PX = 400
OUTLINE_COLOURS = ("#000000", "#009e73", "#0072b2", "#e69f00", "#56b4e9", "#d55e00")


@dataclass(frozen=True)
class OutlinedSlide:
    name: str
    overview: Image.Image
    size_px: tuple[int, int]  # of level 0
    outlines: Outlines
    misses: bool

    def tissue(self) -> str:
        return data_uri(self.overview, "jpeg")

    def view_box(self) -> str:
        """Wide enough to show outlines that lie beyond the slide."""
        left, top, right, bottom = shapely.total_bounds(
            [shapely.box(0, 0, *self.size_px), *self.outlines.areas.values()]
        )
        return f"{left:.0f} {top:.0f} {right - left:.0f} {bottom - top:.0f}"

    def paths(self) -> Iterator[tuple[str, str]]:
        """Each class with its SVG path, no finer than can be seen."""
        for name, area in self.outlines.areas.items():
            rings = shapely.get_rings(shapely.get_parts(area.simplify(max(self.size_px) / SIDE_PX / 4)))
            yield name, "".join("M" + " ".join(f"{x:.0f},{y:.0f}" for x, y, *_ in ring.coords) + "Z" for ring in rings)


def render_check(result: Preflight, slides: Sequence[OutlinedSlide]) -> str:
    classes = sorted({name for slide in slides for name in slide.outlines.areas})
    colours = {name: OUTLINE_COLOURS[number % len(OUTLINE_COLOURS)] for number, name in enumerate(classes)}
    return templates().get_template("check.html").render(result=result, slides=slides, colours=colours)

"""Matplotlib, set up so that users' text stays text and the same figure gives the same bytes."""

import io
import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from histoaudit.report.display_items import Drawn
from histoaudit.report.figures import NEGATIVE_RGB, POSITIVE_RGB, UNSURE_RGB

NEGATIVE, UNSURE, POSITIVE = (f"#{bytes(rgb).hex()}" for rgb in (NEGATIVE_RGB, UNSURE_RGB, POSITIVE_RGB))
SCORE_COLOURS = LinearSegmentedColormap.from_list("score", [NEGATIVE, UNSURE, POSITIVE])
# Okabe and Ito's colours. Each also has a shape of its own, for print in grey.
SERIES = (("#0072b2", "o"), ("#e69f00", "s"), ("#009e73", "^"), ("#cc79a7", "D"))
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "histoaudit",
    "text.parse_math": False,
}
PNG_DPI = 200
MAX_CELL_CHARACTERS = 60
ROW_IN, CHARACTER_IN = 0.26, 0.075


def draw(paint: Callable[[Figure], object], width_in: float, height_in: float) -> Drawn:
    with matplotlib.rc_context(STYLE):
        figure = Figure((width_in, height_in), layout="constrained")
        paint(figure)
        svg, png = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=PNG_DPI)
        figure.savefig(svg, format="svg", dpi=PNG_DPI, metadata={"Date": None})
    return Drawn(svg.getvalue(), png.getvalue())


def draw_table(title: str, caption: str, cells: pd.DataFrame) -> Drawn:
    rows = [[_shortened(str(value)) for value in row] for row in [cells.columns, *cells.to_numpy()]]
    edges = np.cumsum([0, *(CHARACTER_IN * (max(map(len, column)) + 3) for column in zip(*rows, strict=True))])
    width_in = max(edges[-1], 6.0)
    above, below = (
        textwrap.wrap(text, int(width_in / CHARACTER_IN / size)) for text, size in ((title, 1), (caption, 0.8))
    )
    lines = len(above) + len(rows) + 0.65 * len(below)

    def paint(figure: Figure) -> None:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.1, width_in + 0.1), ylim=(lines, -1))
        axes.set_axis_off()
        for line, text in enumerate(above):
            axes.text(0, line, text, weight="bold", va="center")
        for line, row in enumerate(rows, start=len(above)):
            for left, text in zip(edges, row, strict=False):
                axes.text(left, line, text, va="center")
        axes.text(0, len(above) + len(rows) - 0.2, "\n".join(below), va="top", size=8, color="0.3", linespacing=1.4)
        axes.hlines(len(above) - 0.5 + np.array([0, 1, len(rows)]), 0, width_in, "black", linewidth=0.7)

    return draw(paint, width_in + 0.2, ROW_IN * (lines + 1))


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= MAX_CELL_CHARACTERS else text[: MAX_CELL_CHARACTERS - 1] + "…"

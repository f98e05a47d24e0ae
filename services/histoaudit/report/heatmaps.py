"""A scored slide as a picture and as QuPath GeoJSON. Both carry the model's verdict."""

import io
import textwrap
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.special import expit

from histoaudit.core.predictions import NOT_LOCALISING, ScoredSlide
from histoaudit.report.drawing import SCORE_COLOURS, draw
from histoaudit.report.figures import NEGATIVE_RGB, POSITIVE_RGB
from histoaudit.report.page import VERDICTS
from histoaudit.study.outlines import tile_boxes
from histoaudit.study.qupath import Feature, geojson_parts

WIDTH_IN = 8
CAPTION_CHARACTERS = 120


def heatmap_png(slide: ScoredSlide) -> bytes:
    audit, (rows, columns) = slide.model.audit, slide.grid_shape
    margins = np.full(slide.grid_shape, np.nan)  # so that a colour always tells the call
    cells = tuple(slide.tiles[axis] // slide.side_level0_px for axis in "yx")
    margins[cells] = slide.tiles["score"] - slide.threshold_logit
    tissue, extent = Image.open(io.BytesIO(slide.thumbnail)), (0, columns, rows, 0)
    caption = [f"{slide.model.name}: {VERDICTS[audit.verdict]}. {audit.reason}", slide.model.scope, slide.beyond_scope]
    caption += [NOT_LOCALISING] * (not slide.model.localises)

    def paint(figure: Figure) -> None:
        plain, scored = figure.subplots(1, 2)
        plain.imshow(tissue, extent=extent)
        scored.imshow(tissue.convert("L"), cmap="gray", vmin=0, vmax=255, extent=extent)
        heat = scored.imshow(
            expit(margins), cmap=SCORE_COLOURS, vmin=0, vmax=1, alpha=0.75, extent=extent, interpolation="nearest"
        )
        bar = figure.colorbar(
            heat, ax=scored, shrink=0.6, label=textwrap.shorten(f"Probability of {audit.positive}", 50)
        )
        bar.set_ticks([0, 0.5, 1], labels=["0", f"{expit(slide.threshold_logit):.3g}", "1"])
        bar.ax.axhline(0.5, color="black")
        for panel in (plain, scored):
            panel.set_axis_off()
        figure.suptitle("\n".join(textwrap.fill(line, CAPTION_CHARACTERS) for line in caption if line), fontsize=9)

    return draw(paint, WIDTH_IN, 1.3 + min(2, max(0.5, rows / columns)) * WIDTH_IN * 0.43).png


def heatmap_geojson(slide: ScoredSlide) -> Iterator[bytes]:
    audit, tiles = slide.model.audit, slide.tiles
    caveats = [VERDICTS[audit.verdict].lower()] * (audit.verdict != "trustworthy")
    caveats += ["not shown to localise"] * (not slide.model.localises)
    suffix = f" (model {'; '.join(caveats)})" * bool(caveats)
    classes = {True: (audit.positive + suffix, POSITIVE_RGB), False: (audit.negative + suffix, NEGATIVE_RGB)}
    features = (
        Feature(box, *classes[score >= slide.threshold_logit], {"probability": float(expit(score)), "logit": score})
        for box, score in zip(
            tile_boxes(tiles["x"], tiles["y"], slide.side_level0_px), tiles["score"].tolist(), strict=True
        )
    )
    return geojson_parts(features, "tile", slide.origin_px)

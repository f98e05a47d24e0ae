"""A scored slide as a picture and as QuPath GeoJSON. Both carry the model's verdict."""

import io
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.special import expit

from histoaudit.core.predictions import NOT_LOCALISING, ScoredSlide
from histoaudit.report.figures import NEGATIVE_RGB, POSITIVE_RGB, colours_of
from histoaudit.report.page import VERDICTS
from histoaudit.study.outlines import tile_boxes
from histoaudit.study.qupath import Feature, geojson_parts

PANEL_PX, TALLEST_PANEL_PX, MARGIN_PX = 680, 1360, 20
SCALE_WIDTH_PX, BAR_WIDTH_PX, BAR_HEIGHT_PX = 180, 24, 300
FONT_FILE, FONT_PX = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 22
CAPTION_CHARACTERS = 120
HEAT_OPACITY = 0.75


def heatmap_png(slide: ScoredSlide) -> bytes:
    """Drawn with Pillow, since a Matplotlib figure takes as long as scoring dozens of tiles."""
    audit, font = slide.model.audit, ImageFont.truetype(FONT_FILE, FONT_PX)
    lines = [f"{slide.model.name}: {VERDICTS[audit.verdict]}. {audit.reason}", slide.model.scope, slide.beyond_scope]
    if not slide.model.localises:
        lines.append(NOT_LOCALISING)
    caption = _text("\n".join(textwrap.fill(line, CAPTION_CHARACTERS) for line in lines if line), font)
    parts = [*_panels(slide), _scale(slide, font)]
    width, height = sum(each.width + MARGIN_PX for each in parts) + MARGIN_PX, max(each.height for each in parts)
    left, top = MARGIN_PX, caption.height + 2 * MARGIN_PX
    picture = Image.new("RGB", (max(width, caption.width + 2 * MARGIN_PX), top + height + MARGIN_PX), "white")
    picture.paste(caption, (MARGIN_PX, MARGIN_PX))
    for part in parts:
        picture.paste(part, (left, top + (height - part.height) // 2))
        left += part.width + MARGIN_PX
    picture.save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def _panels(slide: ScoredSlide) -> tuple[Image.Image, Image.Image]:
    """The tissue, and the scores over it in grey. A colour always tells the call."""
    rows, columns = slide.grid_shape
    cell_px = min(PANEL_PX / columns, TALLEST_PANEL_PX / rows)
    size = math.ceil(columns * cell_px), math.ceil(rows * cell_px)
    tissue = Image.open(io.BytesIO(slide.thumbnail)).convert("RGB").resize(size, Image.Resampling.BILINEAR)
    colours = colours_of(expit(slide.tiles["score"].to_numpy() - slide.threshold_logit))
    cells = np.zeros((rows, columns, 4), np.uint8)
    cells[tuple(slide.tiles[axis] // slide.side_level0_px for axis in "yx")] = np.insert(
        colours, 3, 255 * HEAT_OPACITY, 1
    )
    heat = Image.fromarray(cells).resize(size, Image.Resampling.NEAREST)
    return tissue, Image.alpha_composite(tissue.convert("L").convert("RGBA"), heat)


def _scale(slide: ScoredSlide, font: ImageFont.FreeTypeFont) -> Image.Image:
    label = _text(textwrap.shorten(f"Probability of {slide.model.audit.positive}", 50), font).rotate(90, expand=True)
    scale = Image.new("RGB", (SCALE_WIDTH_PX, max(BAR_HEIGHT_PX + 2 * FONT_PX, label.height)), "white")
    top, pen = (scale.height - BAR_HEIGHT_PX) // 2, ImageDraw.Draw(scale)
    shares = np.linspace(1, 0, BAR_HEIGHT_PX)[:, None].repeat(BAR_WIDTH_PX, axis=1)
    scale.paste(Image.fromarray(colours_of(shares)), (0, top))
    scale.paste(label, (SCALE_WIDTH_PX - label.width, (scale.height - label.height) // 2))
    for place, tick in enumerate(("1", f"{expit(slide.threshold_logit):.3g}", "0")):
        y = top + place * BAR_HEIGHT_PX // 2
        pen.line((0, y, BAR_WIDTH_PX + 4, y), "black", 2)
        pen.text((BAR_WIDTH_PX + 8, y), tick, "black", font, "lm")
    return scale


def _text(text: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    *_, width, height = ImageDraw.Draw(Image.new("RGB", (0, 0))).textbbox((0, 0), text, font)
    ImageDraw.Draw(image := Image.new("RGB", (int(width), int(height)), "white")).text((0, 0), text, "black", font)
    return image


def heatmap_geojson(slide: ScoredSlide) -> Iterator[bytes]:
    audit, tiles = slide.model.audit, slide.tiles
    caveats = [VERDICTS[audit.verdict].lower()] if audit.verdict != "trustworthy" else []
    if not slide.model.localises:
        caveats.append("not shown to localise")
    suffix = f" (model {'; '.join(caveats)})" if caveats else ""
    classes = {True: (audit.positive + suffix, POSITIVE_RGB), False: (audit.negative + suffix, NEGATIVE_RGB)}
    features = (
        Feature(box, *classes[score >= slide.threshold_logit], {"probability": float(expit(score)), "logit": score})
        for box, score in zip(
            tile_boxes(tiles["x"], tiles["y"], slide.side_level0_px), tiles["score"].tolist(), strict=True
        )
    )
    return geojson_parts(features, "tile", slide.origin_px)

"""The picture that a lab cuts by: the tumour's outline and numbered regions over the slide."""

import io
from collections.abc import Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageFont
from shapely.geometry.base import BaseGeometry

MAP_SIDE_PX = 2400
REGION_RGB = (0, 90, 200)
BAR_LENGTHS_UM = (10, 20, 50, 100, 200, 500, 1000, 2000, 5000)


def cutting_map(
    name: str,
    overview: Image.Image,
    reduction: int,
    slide_mpp: float,
    tumour: BaseGeometry,
    regions: Sequence[BaseGeometry],
) -> bytes:
    """A JPEG. Shapes are in level-0 pixels, and `reduction` of those make one pixel of the overview."""
    enlargement = MAP_SIDE_PX / max(overview.size)
    width, height = (max(1, round(side * enlargement)) for side in overview.size)
    scale = enlargement / reduction
    picture = overview.resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(picture)
    for ring in shapely.get_rings(shapely.get_parts(tumour)):
        draw.line((shapely.get_coordinates(ring) * scale).ravel().tolist(), "black", 5, "curve")
    for number, region in enumerate(regions, start=1):
        left, top, right, bottom = np.multiply(region.bounds, scale).tolist()
        draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), outline="white", width=9)
        draw.rectangle((left, top, right, bottom), outline=REGION_RGB, width=5)
        font = ImageFont.load_default(float(np.clip((right - left) / 2, 20, 64)))
        centre = (left + right) / 2, (top + bottom) / 2
        draw.text(centre, str(number), REGION_RGB, font, "mm", stroke_width=4, stroke_fill="white")
    buffer = io.BytesIO()
    _captioned(picture, name, slide_mpp / scale).save(buffer, "jpeg", quality=90, subsampling=0)
    return buffer.getvalue()


def _captioned(picture: Image.Image, name: str, mpp: float) -> Image.Image:
    length_um = max((each for each in BAR_LENGTHS_UM if each / mpp <= picture.width / 5), default=BAR_LENGTHS_UM[0])
    sheet = Image.new("RGB", (max(picture.width, MAP_SIDE_PX // 2), picture.height + 150), "white")
    sheet.paste(picture)
    draw, end, y = ImageDraw.Draw(sheet), 30 + length_um / mpp, picture.height + 45
    draw.line((30, y, end, y), "black", 10)
    draw.text((end + 20, y), f"{length_um / 1000:g} mm", "black", ImageFont.load_default(44), "lm")
    draw.text((30, y + 60), name, "black", ImageFont.load_default(36), "lm")
    return sheet

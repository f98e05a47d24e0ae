"""A heatmap's colour tells the model's call, wherever its threshold lies."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
from PIL import Image

from histoaudit.core.predictions import ScoredSlide
from histoaudit.imaging.codec import encode
from histoaudit.report.figures import SlideExhibit
from histoaudit.report.heatmaps import heatmap_png

SCORE, THRESHOLD = -2.0, -5.0  # under one half, yet called positive
WHITE = encode(np.full((8, 8, 3), 255, np.uint8), "png")


def test_the_reports_heatmap_is_orange_above_the_threshold():
    exhibit = SlideExhibit("a", WHITE, (1, 1), ([0], [0]), np.array([SCORE]), np.array([1]))

    red, _, blue, _ = Image.open(io.BytesIO(base64.b64decode(exhibit.heat(THRESHOLD).split(",")[1]))).getpixel((0, 0))

    assert red > blue + 100


def test_a_predictions_heatmap_is_orange_above_the_threshold():
    audit = SimpleNamespace(verdict="inconclusive", reason="", positive="tumour", threshold=THRESHOLD)
    model = SimpleNamespace(scope="Any tissue.", name="m", audit=audit, localises=True)
    slide = ScoredSlide(model, pd.DataFrame({"x": [0], "y": [0], "score": [SCORE]}), SCORE, 8, (1, 1), WHITE)

    picture = Image.open(io.BytesIO(heatmap_png(slide)))

    red, _, blue = picture.getpixel((picture.width * 2 // 3, picture.height // 2))
    assert red > blue + 100

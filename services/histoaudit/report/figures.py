"""The report's pictures, as data URIs."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import morphological_gradient
from scipy.special import expit

from histoaudit.core.nuclei import type_colour

# Blue to orange through white, which every common kind of colour vision tells apart.
NEGATIVE_RGB, UNSURE_RGB, POSITIVE_RGB = (0, 114, 178), (247, 247, 247), (213, 94, 0)
SCORE_RGB = (NEGATIVE_RGB, UNSURE_RGB, POSITIVE_RGB)
ATTENTION_RGB = (UNSURE_RGB, (90, 180, 140), (0, 70, 50))  # of neither class
SALIENT_RGB = (255, 214, 0)
OUTLINE_FILTER_PX = 4
SHOWN_TILE_PX = 256
SHOWN_SLIDE_PX = 640


def colours_of(shares: NDArray[Any], stops: Sequence[Sequence[int]] = SCORE_RGB) -> NDArray[np.uint8]:
    return np.stack([np.interp(shares, [0, 0.5, 1], each) for each in np.transpose(stops)], axis=-1).astype(np.uint8)


@dataclass(frozen=True)
class SlideExhibit:
    name: str
    thumbnail: bytes  # covers exactly the tile grid
    grid_shape: tuple[int, int]
    cells: tuple[NDArray[Any], NDArray[Any]]  # each tile's row and column
    scores: NDArray[Any]
    labels: NDArray[Any]  # 1, 0, or negative for none
    attention: NDArray[Any] | None = None

    def tissue(self) -> str:
        image = _open(self.thumbnail)
        image.thumbnail((SHOWN_SLIDE_PX, SHOWN_SLIDE_PX))
        return data_uri(image, "jpeg")

    def heat(self, threshold_logit: float) -> str:
        return self._overlay(expit(self.scores - threshold_logit), np.ones(len(self.scores), bool))

    def truth(self) -> str:
        return self._overlay(self.labels.astype(float), self.labels >= 0)

    def attended(self) -> str:
        assert self.attention is not None
        return self._overlay(self.attention / self.attention.max(), np.ones(len(self.scores), bool), ATTENTION_RGB)

    def _overlay(
        self, shares: NDArray[Any], shown: NDArray[np.bool_], stops: Sequence[Sequence[int]] = SCORE_RGB
    ) -> str:
        """One pixel per tile, which the page stretches over the tissue."""
        pixels = np.zeros((*self.grid_shape, 4), np.uint8)
        pixels[self.cells] = np.column_stack([colours_of(shares, stops), 255 * shown])
        return data_uri(Image.fromarray(pixels), "png")


@dataclass(frozen=True)
class TileExhibit:
    tile: bytes
    saliency: bytes
    nuclei: tuple[bytes, bytes] | None  # instance numbers, and type numbers
    is_positive: bool
    called_positive: bool
    score: float

    @property
    def probability(self) -> float:
        return float(expit(self.score))

    def plain(self) -> str:
        return data_uri(self.picture(), "jpeg")

    def with_saliency(self) -> str:
        return data_uri(self.salient(), "jpeg")

    def with_nuclei(self) -> str:
        return data_uri(self.outlined(self.picture()), "jpeg")

    def picture(self) -> Image.Image:
        return _enlarged(self.tile)

    def salient(self) -> Image.Image:
        dimmed = _enlarged(self.tile).convert("L").point(lambda level: level * 2 // 5).convert("RGB")
        dimmed.paste(SALIENT_RGB, mask=_enlarged(self.saliency))
        return dimmed

    def outlined(self, picture: Image.Image) -> Image.Image:
        assert self.nuclei is not None
        instances, types = (np.asarray(_enlarged(each, Image.Resampling.NEAREST)) for each in self.nuclei)
        edges = (instances > 0) & (morphological_gradient(instances, OUTLINE_FILTER_PX) > 0)
        pixels = np.array(picture)
        pixels[edges] = np.array([type_colour(number) for number in range(256)])[types[edges]]
        return Image.fromarray(pixels)


@dataclass(frozen=True)
class Exhibits:
    slides: list[SlideExhibit]
    tiles: list[TileExhibit]


def _open(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded))


def _enlarged(encoded: bytes, resampling: Image.Resampling = Image.Resampling.BICUBIC) -> Image.Image:
    image = _open(encoded)
    side_px = int(np.clip(image.width, SHOWN_TILE_PX, 2 * SHOWN_TILE_PX))
    return image.resize((side_px, side_px), resampling)


def data_uri(image: Image.Image, encoding: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, encoding, quality=85, subsampling=0)
    return f"data:image/{encoding};base64,{base64.b64encode(buffer.getvalue()).decode()}"

"""Encodes and decodes stored images."""

from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

JPEG_QUALITY = 90
PNG_LEVEL = 1  # tissue hardly compresses better at higher levels, and takes several times longer
PNG_SIGNATURE = b"\x89PNG"


def encode(pixels: NDArray[Any], encoding: str) -> bytes:
    pixels = np.ascontiguousarray(pixels)
    if encoding == "png":
        return bytes(imagecodecs.png_encode(pixels, level=PNG_LEVEL))
    return bytes(imagecodecs.jpeg8_encode(pixels, level=JPEG_QUALITY, subsampling="420"))


def decode(data: bytes) -> NDArray[Any]:
    return imagecodecs.png_decode(data) if data.startswith(PNG_SIGNATURE) else imagecodecs.jpeg8_decode(data)

"""Opens whole-slide files and plain images behind one interface."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import openslide
from PIL import Image, UnidentifiedImageError

from histoaudit.core.errors import SlideError
from histoaudit.imaging.aperio import AperioJpegLevels
from histoaudit.imaging.arrays import RGB

MAX_PLAIN_IMAGE_PIXELS = 80_000_000
MAX_SLIDE_SIDE_PX = 2_000_000
SCANNER_PROPERTIES = (
    "openslide.vendor",
    "aperio.ScanScope ID",
    "tiff.Model",
    "leica.device-model",
    "philips.DICOM_DEVICE_SERIAL_NUMBER",
    "dicom.ManufacturerModelName",
    "dicom.DeviceSerialNumber",
)
APERIO_COMPRESSION = re.compile(r"\S+ Q=\d+")
PLAIN_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
PLAIN_MODES = ("RGB", "RGBA", "P", "PA", "L", "LA", "CMYK", "YCbCr")


class Slide(Protocol):
    width_px: int
    height_px: int
    origin_px: tuple[int, int]  # the corner of the scanned area, which QuPath counts from
    downsamples: tuple[float, ...]
    stated_mpp: tuple[float, float] | None  # across and down
    objective_power: float | None
    scanner: str
    compression: str

    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        """Pixels of one level, with unscanned areas white. Safe to call from several threads."""


@contextmanager
def open_slide(path: Path) -> Iterator[Slide]:
    with ExitStack() as stack:
        with _as_slide_error():
            if openslide.OpenSlide.detect_format(path) is None:
                slide: Slide = PlainImage(path)
            else:
                slide = stack.enter_context(closing(WholeSlide(path)))
        if max(slide.width_px, slide.height_px) > MAX_SLIDE_SIDE_PX:
            raise SlideError(f"is over the limit of {MAX_SLIDE_SIDE_PX:,} px a side. Crop it.", "too_large")
        yield slide


class WholeSlide:
    def __init__(self, path: Path) -> None:
        self._handle = openslide.OpenSlide(path)
        properties = self._handle.properties
        self.width_px, self.height_px = self._handle.dimensions
        self.downsamples = self._handle.level_downsamples
        left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.origin_px = left, top
        across, down = (_number(properties.get(f"openslide.mpp-{axis}")) for axis in "xy")
        self.stated_mpp = (across, down or across) if across else None
        self.objective_power = _number(properties.get(openslide.PROPERTY_NAME_OBJECTIVE_POWER))
        self.scanner = " ".join(properties[name] for name in SCANNER_PROPERTIES if name in properties)
        stated = APERIO_COMPRESSION.search(properties.get(openslide.PROPERTY_NAME_COMMENT, ""))
        self.compression = stated[0] if stated else "not stated"
        is_aperio = properties.get(openslide.PROPERTY_NAME_VENDOR) == "aperio"
        self._direct = AperioJpegLevels(path, self._handle.level_dimensions) if is_aperio else None

    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        with _as_slide_error():
            x, y = x_level0 / self.downsamples[level], y_level0 / self.downsamples[level]
            # Between pixels OpenSlide interpolates, so only it can give the same result.
            if self._direct and self._direct.has(level) and x.is_integer() and y.is_integer():
                return self._direct.read(level, int(x), int(y), width_px, height_px)
            return _on_white(self._handle.read_region((x_level0, y_level0), level, (width_px, height_px)))

    def close(self) -> None:
        self._handle.close()
        if self._direct:
            self._direct.close()


class PlainImage:
    """A PNG, JPEG or flat TIFF. Its dpi is a print setting, so it never states a pixel size."""

    def __init__(self, path: Path) -> None:
        self.origin_px = 0, 0
        self.downsamples: tuple[float, ...] = (1.0,)
        self.stated_mpp: tuple[float, float] | None = None
        self.objective_power: float | None = None
        with Image.open(path, formats=PLAIN_FORMATS) as image:
            self.width_px, self.height_px = image.size
            if self.width_px * self.height_px > MAX_PLAIN_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if image.mode not in PLAIN_MODES:
                raise SlideError(f"has {image.mode} pixels. Save it as 8-bit RGB.", "unreadable_slide")
            self.scanner = "plain image"
            steps = getattr(image, "quantization", {}).get(0)
            self.compression = f"JPEG, mean step {np.mean(steps):.0f}" if steps else str(image.format)
            self._pixels = _on_white(image)

    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        return self._pixels[y_level0 : y_level0 + height_px, x_level0 : x_level0 + width_px]


def _on_white(image: Image.Image) -> RGB:
    if not image.has_transparency_data:
        return np.array(image.convert("RGB"))
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(with_alpha, mask=with_alpha)
    return np.array(white)


def _number(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if math.isfinite(value) and value > 0 else None


@contextmanager
def _as_slide_error() -> Iterator[None]:
    """Messages here name no file: the caller knows which slide it asked for."""
    try:
        yield
    except Image.DecompressionBombError:
        raise SlideError(
            f"is a plain image of over {MAX_PLAIN_IMAGE_PIXELS:,} pixels. Save it as a tiled TIFF.",
            "too_large",
        ) from None
    except UnidentifiedImageError:
        raise SlideError(
            "is not a slide that OpenSlide reads, nor a PNG, JPEG or TIFF image. It may be cut short: "
            "copy it again, or convert it.",
            "unreadable_slide",
        ) from None
    except (openslide.OpenSlideError, OSError, ValueError, RuntimeError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SlideError(f"cannot be read ({cause}). Copy or scan it again.", "unreadable_slide") from None

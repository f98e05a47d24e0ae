"""The formats that OpenSlide reads."""

import functools
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openslide
import tifffile
from defusedxml import ElementTree
from numpy.typing import NDArray

from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.damage import as_slide_error, check_jpeg2000, check_jpegs_within
from histoaudit.imaging.header import Slide, not_brightfield, on_white, positive_number, require_within_limits
from histoaudit.imaging.tiff_levels import TiffLevel, pages_of

# Headers also hold names, dates and barcodes, so no text is kept from one but these and the compression.
SCANNER_PROPERTIES = (
    "openslide.vendor",
    "aperio.ScanScope ID",
    "tiff.Model",
    "leica.device-model",
    "philips.DICOM_DEVICE_SERIAL_NUMBER",
    "dicom.ManufacturerModelName",
    "dicom.DeviceSerialNumber",
)
LIGHT_PROPERTIES = (
    "mirax.GENERAL.SLIDE_TYPE",
    "dicom.OpticalPathSequence[0].IlluminationTypeCodeSequence[0].CodeMeaning",
)
APERIO_COMPRESSION = re.compile(r"\b(JPEG|J2K)[\w/]{0,8} Q=\d{1,3}")
PAGES_ARE_LEVELS = ("aperio", "generic-tiff", "philips")
NDPI_FILTER_SET_TAG = 65434
DARK_FIELD_LEVEL = 64
GLANCE_PX = 1024
PIXEL_DATA_HEADER_BYTES = 12


class WholeSlide(Slide):
    """`tiff` is the same file, if it is a TIFF. `files` are all of the slide's."""

    def __init__(self, handle: openslide.OpenSlide, tiff: tifffile.TiffFile | None, files: Sequence[Path]) -> None:
        self._handle, self._tiff, self._files, self._is_checked = handle, tiff, files, False
        self._lock = threading.Lock()
        properties = handle.properties
        self._vendor = properties[openslide.PROPERTY_NAME_VENDOR]
        self.width_px, self.height_px = handle.dimensions
        self.downsamples = handle.level_downsamples
        for level in range(handle.level_count):
            width, height = (
                int(properties.get(f"openslide.level[{level}].tile-{side}", 0)) for side in ("width", "height")
            )
            require_within_limits(self.width_px, self.height_px, width * height)
        left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.origin_px = left, top
        across, down = (positive_number(properties.get(f"openslide.mpp-{axis}")) for axis in "xy")
        self.stated_mpp = (across, down or across) if across else None
        self.objective_power = positive_number(properties.get(openslide.PROPERTY_NAME_OBJECTIVE_POWER))
        self.scanner = " ".join(properties[name] for name in SCANNER_PROPERTIES if name in properties)
        stated = APERIO_COMPRESSION.search(properties.get(openslide.PROPERTY_NAME_COMMENT, ""))
        self.compression = stated[0] if stated else "not stated"
        self.has_colour_profile = "openslide.icc-size" in properties
        self._require_brightfield()

    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        return self._read(x_level0, y_level0, level, (width_px, height_px), may_shift=False)

    def read_unblended(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        return self._read(x_level0, y_level0, level, (width_px, height_px), may_shift=True)

    def _read(self, x_level0: int, y_level0: int, level: int, size_px: tuple[int, int], may_shift: bool) -> RGB:
        with as_slide_error():
            x, y = x_level0 / self.downsamples[level], y_level0 / self.downsamples[level]
            with self._lock:
                self._check_whole()
                stored = self._stored_levels.get(level)
            # Between pixels OpenSlide interpolates, so only it can give the same result.
            if stored and stored.equals_openslide and (may_shift or (x.is_integer() and y.is_integer())):
                return stored.read(round(x), round(y), *size_px)
            if stored:
                stored.check(int(x), int(y), size_px[0] + 1, size_px[1] + 1)
            return on_white(self._handle.read_region((x_level0, y_level0), level, size_px))

    def skip_damage_search(self) -> None:
        self._is_checked = True

    def stored_tiles(self, level: int) -> NDArray[np.int64]:
        with as_slide_error(), self._lock:
            stored = self._stored_levels.get(level)
        return stored.stored_tiles(self.downsamples[level]) if stored else super().stored_tiles(level)

    @functools.cached_property
    def _stored_levels(self) -> dict[int, TiffLevel]:
        if self._tiff is None or self._vendor not in PAGES_ARE_LEVELS:
            return {}
        by_size = {(page.imagewidth, page.imagelength): page for page in pages_of(self._tiff)[::-1] if page.is_tiled}
        sizes = enumerate(self._handle.level_dimensions)
        return {level: TiffLevel(by_size[size], tags_overrule_jfif=True) for level, size in sizes if size in by_size}

    def _check_whole(self) -> None:
        """Once, at the first read, for the formats in which only OpenSlide knows the tiles that a region needs."""
        if self._is_checked:
            return
        if self._tiff is None:
            for path in self._files:
                if self._vendor == "dicom":
                    _check_dicom_level(path)
                else:
                    check_jpegs_within(path)
        elif self._vendor not in (*PAGES_ARE_LEVELS, "hamamatsu"):
            for page in _pages_of_tissue(self._vendor, pages_of(self._tiff)):
                if page.is_tiled:
                    TiffLevel(page, tags_overrule_jfif=True).check(0, 0, page.imagewidth, page.imagelength)
        self._is_checked = True

    def _require_brightfield(self) -> None:
        if any("fluoresc" in self._handle.properties.get(name, "").lower() for name in LIGHT_PROPERTIES):
            raise not_brightfield("is a fluorescence scan")
        first = self._tiff.pages.first if self._tiff else None
        if first and self._vendor == "generic-tiff" and first.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
            raise not_brightfield("has grey pages, as the channels of a fluorescence scan are")
        # The tag's meaning is not published, so the pixels must agree with it.
        if first and (filter_set := first.tags.valueof(NDPI_FILTER_SET_TAG)) and self._is_dark():
            raise not_brightfield(f"is a fluorescence scan, through the filter '{filter_set}'")

    def _is_dark(self) -> bool:
        width, height = (min(side, GLANCE_PX) for side in self._handle.level_dimensions[-1])
        return bool(np.median(self.read(0, 0, len(self.downsamples) - 1, width, height)) < DARK_FIELD_LEVEL)


def require_leica_objective(xml: str) -> None:
    """Without one, OpenSlide 4.0 ends the whole process."""
    for image in ElementTree.fromstring(xml).iterfind("{*}collection/{*}image"):
        if not image.findtext("{*}scanSettings/{*}objectiveSettings/{*}objective"):
            raise ValueError("its Leica header names no objective")


def _pages_of_tissue(vendor: str, pages: list[tifffile.TiffPage]) -> list[tifffile.TiffPage]:
    """Without the label and the photograph of the whole glass, which show the patient's name."""
    if vendor == "ventana":
        return [page for page in pages if "level=" in page.description]
    if vendor != "leica":
        return pages
    numbers = [
        int(level.get("ifd", "0"))
        for glass in ElementTree.fromstring(pages[0].description).iterfind("{*}collection")
        for image in glass.iterfind("{*}image")
        if any(view.get(side) != glass.get(side) for view in image.iterfind("{*}view") for side in ("sizeX", "sizeY"))
        for level in image.iterfind("{*}pixels/{*}dimension")
    ]
    return [pages[number] for number in numbers]


def _check_dicom_level(path: Path) -> None:
    import pydicom
    from pydicom.encaps import generate_frames
    from pydicom.uid import JPEG2000TransferSyntaxes

    with path.open("rb") as file:
        header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["ImageType", "NumberOfFrames"])
        if {"LABEL", "OVERVIEW"} & set(header.get("ImageType", ())):
            return
        check_jpegs_within(path)
        if header.file_meta.TransferSyntaxUID in JPEG2000TransferSyntaxes:
            file.seek(PIXEL_DATA_HEADER_BYTES, os.SEEK_CUR)
            for frame in generate_frames(file, number_of_frames=header.get("NumberOfFrames", 1)):
                check_jpeg2000(frame)

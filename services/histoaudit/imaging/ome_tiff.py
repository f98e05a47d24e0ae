"""OME-TIFF, flat or pyramidal, as Bio-Formats and QuPath write it."""

import math
import re
from xml.etree.ElementTree import Element

import numpy as np
import tifffile
from defusedxml import ElementTree
from numpy.typing import NDArray

from histoaudit.core.errors import SlideError
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.damage import as_slide_error
from histoaudit.imaging.header import Slide, not_brightfield, positive_number
from histoaudit.imaging.tiff_levels import COLORSPACES, TiffLevel, reduced_pages, require_readable

MAX_XML_CHARACTERS = 32 << 20
UM_PER_UNIT = {
    "m": 1e6,
    "cm": 1e4,
    "mm": 1e3,
    "µm": 1,
    "μm": 1,
    "um": 1,
    "nm": 1e-3,
    "Å": 1e-4,
    "pm": 1e-6,
    "in": 25400,
}
NOT_A_SCAN = re.compile(r"label|macro|overview|thumbnail", re.IGNORECASE)
PHOTOGRAPH = re.compile(r"(label|macro)( image)?", re.IGNORECASE)  # shows the patient's name
SAME_SHARE = 0.02


class OmeTiff(Slide):
    def __init__(self, tiff: tifffile.TiffFile) -> None:
        if len(xml := tiff.pages.first.description) > MAX_XML_CHARACTERS:
            raise SlideError(f"has over {MAX_XML_CHARACTERS >> 20} MiB of metadata, the limit.", "too_large")
        root = ElementTree.fromstring(xml, forbid_dtd=True)
        pixels = _only_scan(root)
        page = tiff.pages[_page_number(root, pixels)].aspage()
        _require_colour(pixels, page)
        self.width_px, self.height_px = page.imagewidth, page.imagelength
        if (self.width_px, self.height_px) != _size_px(pixels):
            raise ValueError("its metadata describe an image of another size")
        pages = sorted([page, *reduced_pages(page)], key=lambda each: -each.imagewidth)
        for each in pages:
            require_readable(each)
        self._levels = [TiffLevel(each) for each in pages]
        self.downsamples = tuple(self._downsample(*level.size_px) for level in self._levels)
        across, down = (_mpp(pixels, axis) for axis in "XY")
        self.stated_mpp = (across, down or across) if across else None
        objectives = {each.get("NominalMagnification") for each in root.iterfind("{*}Instrument/{*}Objective")}
        self.objective_power = positive_number(objectives.pop()) if len(objectives) == 1 else None
        microscope = root.find("{*}Instrument/{*}Microscope")
        made_by = [] if microscope is None else map(microscope.get, ("Manufacturer", "Model", "SerialNumber"))
        self.scanner = " ".join(["OME-TIFF", *filter(None, made_by)])
        self.compression = tifffile.COMPRESSION(page.compression).name
        self.has_colour_profile = "InterColorProfile" in page.tags

    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        x, y = (round(place / self.downsamples[level]) for place in (x_level0, y_level0))
        with as_slide_error():
            return self._levels[level].read(x, y, width_px, height_px)

    def stored_tiles(self, level: int) -> NDArray[np.int64]:
        return self._levels[level].stored_tiles(self.downsamples[level])

    def _downsample(self, width_px: int, height_px: int) -> float:
        """A whole factor, if that explains the level's size but for rounding."""
        ratio = (self.width_px + self.height_px) / (width_px + height_px)
        for whole in (2 ** round(math.log2(ratio)), round(ratio)):
            if abs(self.width_px / whole - width_px) < 1 and abs(self.height_px / whole - height_px) < 1:
                return float(whole)
        return ratio


def _only_scan(root: Element) -> Element:
    images = [image for image in root.findall("{*}Image") if not PHOTOGRAPH.fullmatch(image.get("Name", ""))]
    if not images and root.find("{*}Image") is not None:
        raise SlideError("holds only a photograph of the label or the glass. Export the scan.", "not_a_slide")
    scans = [image for image in images if not NOT_A_SCAN.search(image.get("Name", ""))] or images
    described = [pixels for image in scans for pixels in image.iterfind("{*}Pixels")]
    if not described:
        raise _in_several_files()
    largest = max(described, key=lambda pixels: math.prod(_size_px(pixels)))
    if others := [each for each in described if each is not largest and _is_another_scan(each, largest)]:
        raise SlideError(f"holds {len(others) + 1} scans. Export each to a file of its own.", "several_images")
    return largest


def _is_another_scan(pixels: Element, largest: Element) -> bool:
    """Not a photograph of the glass, nor the same scan at a lower resolution."""
    (width, height), (full_width, full_height) = _size_px(pixels), _size_px(largest)
    reduced = 2 * width <= full_width + 1 and abs(height - width * full_height / full_width) <= 2
    mpp, full_mpp = _mpp(pixels, "X"), _mpp(largest, "X")
    as_fine = mpp / full_mpp < 2 + SAME_SHARE if mpp and full_mpp else mpp == full_mpp
    return as_fine and not reduced


def _page_number(root: Element, pixels: Element) -> int:
    stored = pixels.find("{*}TiffData")
    if stored is None:
        return 0
    if root.get("UUID") and (stored.findtext("{*}UUID") or root.get("UUID")) != root.get("UUID"):
        raise _in_several_files()
    return int(stored.get("IFD", "0"))


def _require_colour(pixels: Element, page: tifffile.TiffPage) -> None:
    if (kind := pixels.get("Type")) != "uint8":
        raise not_brightfield(f"has {kind} pixels", "If it is H&E, export it as 8-bit RGB.")
    channels = int(pixels.get("SizeC", "1"))
    with_alpha = page.samplesperpixel == 4 and tifffile.EXTRASAMPLE.UNASSALPHA in page.extrasamples
    if channels != page.samplesperpixel or not (channels == 3 or with_alpha) or page.photometric not in COLORSPACES:
        raise not_brightfield(
            f"has {channels} separate channel{'s' * (channels > 1)}, as fluorescence has, not RGB pixels",
            "If it is H&E, export it as RGB (raw2ometiff --rgb).",
        )
    if (planes := int(pixels.get("SizeZ", "1")) * int(pixels.get("SizeT", "1"))) > 1:
        raise SlideError(f"has {planes} focal planes or time points. Export the one to use.", "several_images")


def _size_px(pixels: Element) -> tuple[int, int]:
    return int(pixels.get("SizeX", "0")), int(pixels.get("SizeY", "0"))


def _mpp(pixels: Element, axis: str) -> float | None:
    """A size in 'pixel' or 'reference frame' is none."""
    size = positive_number(pixels.get(f"PhysicalSize{axis}"))
    um_per_unit = UM_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"))
    return size * um_per_unit if size and um_per_unit else None


def _in_several_files() -> SlideError:
    return SlideError("is one part of an OME-TIFF of several files. Export it as one file.", "unreadable_slide")

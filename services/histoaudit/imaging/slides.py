"""Opens any slide: a whole-slide file, a plain image or a folder of tiles, on this machine or on S3."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import openslide
import tifffile
from PIL import Image

from histoaudit.core.errors import SlideError
from histoaudit.core.places import Address
from histoaudit.core.slide_copies import LocalCopy
from histoaudit.core.slide_files import DICOM_MAGIC, Kind, find_slide
from histoaudit.imaging.damage import as_slide_error
from histoaudit.imaging.header import Slide, SlideHeader, require_within_limits
from histoaudit.imaging.ome_tiff import OmeTiff
from histoaudit.imaging.plain_images import PLAIN_FORMATS, PlainImage, TileFolder
from histoaudit.imaging.tiff_levels import pages_of, reduced_pages, require_readable
from histoaudit.imaging.whole_slide import WholeSlide, require_leica_objective

__all__ = ["Slide", "SlideHeader", "open_copy", "open_slide", "read_header"]

TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextmanager
def open_slide(address: Address) -> Iterator[Slide]:
    """A remote slide is on the temporary disk until the block ends."""
    with closing(LocalCopy(find_slide(address))) as copy, open_copy(copy) as slide:
        yield slide


@contextmanager
def open_copy(copy: LocalCopy) -> Iterator[Slide]:
    with ExitStack() as stack:
        yield _open(copy.files.kind, copy.paths(), stack)


def read_header(address: Address) -> SlideHeader:
    """Reads no pixels, and of a remote slide only its header where the format allows."""
    with closing(LocalCopy(files := find_slide(address))) as copy, ExitStack() as stack:
        if copy.is_remote and (files.kind != "file" or len(files.parts) == 1):
            try:
                return _open(files.kind, copy.header_paths(_touch_header), stack)
            except SlideError as error:
                if error.reason != "unreadable_slide":  # which the holes may have caused
                    raise
        return _open(files.kind, copy.paths(), stack)


def _open(kind: Kind, paths: Sequence[Path], stack: ExitStack) -> Slide:
    with as_slide_error():
        slide = TileFolder(paths) if kind == "tiles" else _open_files(kind, paths, stack)
    require_within_limits(slide.width_px, slide.height_px)
    return slide


def _open_files(kind: Kind, paths: Sequence[Path], stack: ExitStack) -> Slide:
    with (path := paths[0]).open("rb") as file:
        is_tiff = kind != "dicom" and file.read(4) in TIFF_MAGICS  # a DICOM file may be a TIFF as well
    tiff = stack.enter_context(tifffile.TiffFile(path)) if is_tiff else None
    if tiff and tiff.pages.first.is_ome:  # OpenSlide would see neither its pyramid nor its pixel size
        return OmeTiff(tiff)
    if tiff and not tiff.is_ndpi:
        require_readable(tiff.pages.first)
    if (vendor := openslide.OpenSlide.detect_format(path)) is None:
        if tiff:
            _require_whole(tiff)  # or a slide that OpenSlide gave up on would be said to lack a pixel size
        return PlainImage(path)
    if tiff and vendor == "leica":
        require_leica_objective(tiff.pages.first.description)
    return WholeSlide(stack.enter_context(openslide.OpenSlide(path)), tiff, paths)


def _require_whole(tiff: tifffile.TiffFile) -> None:
    page = tiff.pages.first
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > tiff.filehandle.size:
        raise ValueError("it is cut short")


def _touch_header(file: BinaryIO) -> None:
    start = file.read(DICOM_MAGIC.stop)
    file.seek(0)
    with as_slide_error():
        if start[DICOM_MAGIC] == b"DICM":
            import pydicom

            pydicom.dcmread(file, stop_before_pixels=True)
        elif start[:4] in TIFF_MAGICS:
            _touch_tiff(file)
        else:
            with suppress(Image.DecompressionBombError):
                Image.open(file, formats=PLAIN_FORMATS)


def _touch_tiff(file: BinaryIO) -> None:
    with tifffile.TiffFile(file) as tiff:
        for page in [each for full in pages_of(tiff) for each in (full, *reduced_pages(full))]:
            for tag in page.tags:
                tag.value  # noqa: B018  (values are read when first asked for)
            file.seek(page.dataoffsets[0])
            file.read(1)  # and what follows it: OpenSlide looks at the start of a level's pixels

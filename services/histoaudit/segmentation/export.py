"""Segments an image or a slide straight into files of the user's."""

from collections import Counter
from collections.abc import Generator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histoaudit.core.errors import InputError
from histoaudit.core.files import atomic_write, write_atomically
from histoaudit.core.nuclei import require_fine_enough
from histoaudit.core.places import Address, is_remote, stem_of
from histoaudit.core.progress import OnProgress
from histoaudit.imaging.codec import encode
from histoaudit.imaging.header import MAX_PIXELS_AT_ONCE
from histoaudit.imaging.resolution import pixel_size
from histoaudit.imaging.shapes import paint
from histoaudit.imaging.slides import open_slide
from histoaudit.segmentation.segmenters import Segmenter
from histoaudit.segmentation.whole_slide import segment_slide
from histoaudit.study.qupath import Feature, nucleus_features, write_geojson

MAX_PNG_NUCLEI = np.iinfo(np.uint16).max
MAX_LINE_BYTES = 1 << 20
FIRST_NUCLEUS = b'"objectType": "detection", "measurements": {"instance": 1}'


@dataclass(frozen=True)
class SegmentedFile:
    image: Address
    outlines: Path
    instances: Path | None  # None where a 16-bit PNG cannot hold the image or its nuclei
    nuclei_by_type: Counter[str]  # untyped ones count under ""


def require_replaceable(path: Address, folder: Path) -> None:
    """QuPath's annotations and true masks are often named just as these outputs are."""
    geojson, png = _outputs(path, folder)
    ours = False
    if geojson.is_file():
        with geojson.open("rb") as file:
            _, first = file.readline(MAX_LINE_BYTES), file.readline(MAX_LINE_BYTES)
        ours = first == b"]}\n" or FIRST_NUCLEUS in first
    is_the_image = png.exists() and not is_remote(path) and png.samefile(path)
    if is_the_image or (not ours and (geojson.exists() or png.exists())):
        taken = png if png.exists() else geojson
        raise InputError(
            f"{taken}: is another file, and nuclei would be written over it. Choose another --out.", "bad_output"
        )


def _outputs(path: Address, folder: Path) -> tuple[Path, Path]:
    return folder / f"{stem_of(path)}.geojson", folder / f"{stem_of(path)}.png"


def export_nuclei(
    path: Address,
    folder: Path,
    slide_mpp: float | None,
    segmenter: Segmenter,
    pool: Executor,
    threads: int,
    on_progress: OnProgress,
) -> SegmentedFile:
    geojson, png = _outputs(path, folder)
    counts: Counter[str] = Counter()

    def features() -> Generator[Feature]:
        for found in segment_slide(slide, mpp, segmenter, pool, threads, on_progress):
            first, numbers = counts.total() + 1, found.types.tolist()
            counts.update(("", *segmenter.types)[number] for number in numbers)
            if instances is not None:
                paint(instances, (0, 0, slide.width_px, slide.height_px), found.areas, first)
            yield from nucleus_features(found.areas, numbers, segmenter.types, first)

    try:
        with open_slide(path) as slide:
            if slide.tile_files:
                raise InputError("is a folder. Name the images in it, such as FOLDER/*.png.", "not_a_slide")
            require_fine_enough(mpp := pixel_size(slide, slide_mpp))
            fits = slide.width_px * slide.height_px <= MAX_PIXELS_AT_ONCE
            instances = np.zeros((slide.height_px, slide.width_px), np.int32) if fits else None
            with atomic_write(geojson) as file, closing(features()) as nuclei:  # before the slide is closed
                write_geojson(file, nuclei, origin_px=slide.origin_px)
    except InputError as error:
        raise type(error)(f"{path}: {error}", error.reason) from None
    if instances is None or counts.total() > MAX_PNG_NUCLEI:
        png.unlink(missing_ok=True)  # an earlier run's
        return SegmentedFile(path, geojson, None, counts)
    write_atomically(png, encode(instances.astype(np.uint16), "png"))
    return SegmentedFile(path, geojson, png, counts)

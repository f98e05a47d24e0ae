"""Writes phantoms as scanners and ImageScope would."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from histoaudit.core.errors import InputError
from histoaudit.core.files import make_output_folder
from histoaudit.imaging.arrays import RGB

STORED_TILE_PX = 240
JPEG_QUALITY = 92
LEVEL_DOWNSAMPLE = 4
STUDY_HEADER = "# SYNTHETIC: a phantom cohort made by histoaudit. It holds no real patient.\n"

Rings = Sequence[NDArray[np.float64]]  # each is rows of (x, y) in level-0 pixels


def start_cohort(folder: Path, study_text: str) -> Path:
    """Writes the study file and makes the folder for slides. Only another phantom cohort may be overwritten."""
    study = folder / "study.yaml"
    make_output_folder(folder)
    if any(folder.iterdir()) and not (study.is_file() and study.read_bytes().startswith(STUDY_HEADER.encode())):
        raise InputError(f"{folder}: holds files that are not a phantom cohort. Choose another folder.", "bad_output")
    study.write_text(STUDY_HEADER + study_text, encoding="utf-8")
    make_output_folder(folder / "slides")
    return study


def resnet18_from(weights: Path | None) -> str | dict[str, str]:
    """Its entry in a study file. No weights have seen patients who are only now made up."""
    return {"name": "resnet18", "weights": str(weights.absolute()), "trained_on": "none"} if weights else "resnet18"


def write_svs(path: Path, pixels: RGB, mpp: float, levels: int = 2) -> None:
    """A pyramid of RGB JPEG tiles under an Aperio header, which says that the slide is synthetic."""
    height, width = pixels.shape[:2]
    header = f"Aperio Image Library (histoaudit phantom)\n{width}x{height} JPEG/RGB Q={JPEG_QUALITY}"
    with tifffile.TiffWriter(path) as tiff:
        for level in range(levels):
            tiff.write(
                np.asarray(Image.fromarray(pixels).reduce(LEVEL_DOWNSAMPLE**level)),
                tile=(STORED_TILE_PX, STORED_TILE_PX),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": JPEG_QUALITY, "outcolorspace": "RGB"},
                subsampling=(1, 1),
                description=f"{header}|AppMag = {10 / mpp:g}|MPP = {mpp:g}|Title = SYNTHETIC",
                metadata=None,
            )


def write_imagescope(path: Path, layers: Mapping[str, tuple[Rings, Rings]], mpp: float) -> None:
    """Each layer has its outlines, then its holes."""
    root = Element("Annotations", MicronsPerPixel=f"{mpp:f}")
    for layer, (name, (outlines, holes)) in enumerate(layers.items(), start=1):
        regions = SubElement(SubElement(root, "Annotation", Id=str(layer), Name=name, Type="4"), "Regions")
        for number, ring in enumerate([*outlines, *holes], start=1):
            is_hole = str(int(number > len(outlines)))
            vertices = SubElement(
                SubElement(regions, "Region", Id=str(number), Type="0", NegativeROA=is_hole), "Vertices"
            )
            for x, y in ring:
                SubElement(vertices, "Vertex", X=f"{x:.1f}", Y=f"{y:.1f}", Z="0")
    indent(root)
    ElementTree(root).write(path, encoding="utf-8")

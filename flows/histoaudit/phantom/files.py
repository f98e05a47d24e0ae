"""Writes phantoms as scanners and ImageScope would."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from histoaudit.imaging.arrays import RGB

STORED_TILE_PX = 240
JPEG_QUALITY = 92
LEVEL_DOWNSAMPLE = 4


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


def write_imagescope(
    path: Path,
    name: str,
    outlines: Sequence[NDArray[np.float64]],
    holes: Sequence[NDArray[np.float64]],
    mpp: float,
) -> None:
    """One layer. Rings are rows of (x, y) in level-0 pixels."""
    root = Element("Annotations", MicronsPerPixel=f"{mpp:f}")
    regions = SubElement(SubElement(root, "Annotation", Id="1", Name=name, Type="4"), "Regions")
    for number, ring in enumerate([*outlines, *holes], start=1):
        region = SubElement(regions, "Region", Id=str(number), Type="0", NegativeROA=str(int(number > len(outlines))))
        vertices = SubElement(region, "Vertices")
        for x, y in ring:
            SubElement(vertices, "Vertex", X=f"{x:.1f}", Y=f"{y:.1f}", Z="0")
    indent(root)
    ElementTree(root).write(path, encoding="utf-8")

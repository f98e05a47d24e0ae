"""One slide's features, as TRIDENT, CLAM or STAMP wrote them."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from histoaudit.core.errors import InputError, said_of
from histoaudit.core.study_result import FeatureKind
from histoaudit.imaging.codec import encode
from histoaudit.imaging.resolution import HOW_TO_GIVE_MPP, PLAUSIBLE_MPP

MAX_VALUES = 1 << 29
MAX_COORDINATE_PX = 1 << 31
MAX_GRID_CELLS = 1 << 24
MAP_PX, TILE_GREY = 640, 200


@dataclass(frozen=True)
class FeatureFile:
    features: NDArray[np.floating]  # (tiles, width)
    corners_level0: NDArray[np.int64]  # each tile's x and y
    side_level0_px: int
    tool: str
    encoder: str  # empty where the file does not say
    tile_size: str  # likewise; it is the same for slides of any magnification
    slide_px: tuple[int, int] = (0, 0)  # width and height; as far as the tiles reach, if the slide is unknown

    @property
    def grid_shape(self) -> tuple[int, int]:
        """Rows and columns that hold the slide and every tile's corner."""
        columns, rows = (
            np.maximum(np.subtract(self.slide_px, 1), self.corners_level0.max(axis=0)) // self.side_level0_px + 1
        )
        return int(rows), int(columns)

    def tile_map(self) -> bytes:
        """In place of a thumbnail: grey where there is a tile."""
        cells = np.full((*self.grid_shape, 3), 255, np.uint8)
        cells[tuple((self.corners_level0 // self.side_level0_px).T[::-1])] = TILE_GREY
        zoom = max(1, MAP_PX // max(self.grid_shape))
        return encode(cells.repeat(zoom, axis=0).repeat(zoom, axis=1), "png")

    @property
    def kind(self) -> FeatureKind:
        return FeatureKind(tool=self.tool, encoder=self.encoder, width=self.features.shape[1], tile_size=self.tile_size)


def read_feature_file(
    path: Path, slide_mpp: float | None, tile_level0_px: int | None, slide_px: tuple[int, int] | None = None
) -> FeatureFile:
    """Only STAMP's files need the slide's pixel size, and only CLAM's the size of a tile."""
    try:
        with said_of(str(path)), h5py.File(path, "r") as file:
            read = _stamp(file, slide_mpp) if "feats" in file else _trident_or_clam(file, tile_level0_px)
            _check(read)
            return _on_slide(read, slide_px)
    except OSError, KeyError, TypeError, ValueError, OverflowError, RuntimeError:
        raise InputError(
            f"{path}: is not a whole HDF5 file of tile features. Name the .h5 files that TRIDENT, CLAM (h5_files) or "
            "STAMP wrote; their .pt files hold no coordinates.",
            "unreadable_features",
        ) from None


def _trident_or_clam(file: h5py.File, tile_level0_px: int | None) -> FeatureFile:
    """Both give corners in level-0 pixels. TRIDENT also notes the tile's size, unless CLAM chose the tiles."""
    features, corners = _matrix(file, "features"), _matrix(file, "coords")
    if corners.dtype.kind == "f" and (corners % 1).any():
        raise InputError("its coordinates are not whole pixels, and it states no other unit.", "unknown_unit")
    attributes = file["coords"].attrs
    stated = attributes.get("patch_size_level0")
    if stated is None and tile_level0_px is None:
        raise InputError(
            "does not state its tiles' size, as CLAM's files never do. Add 'tile_level0_px' to the model: CLAM's "
            "patch_size times the downsample of its patch_level.",
            "no_tile_size",
        )
    side = round(float(stated or tile_level0_px or 0))
    encoder = _text(file["features"].attrs.get("encoder", ""))
    side_px, power = (float(attributes.get(name, 0)) for name in ("patch_size", "target_magnification"))
    size = f"{side_px:g} px at {power:g}x" if side_px and power else ""
    return FeatureFile(features, _pixels(corners), side, "CLAM" if stated is None else "TRIDENT", encoder, size)


def _stamp(file: h5py.File, mpp: float | None) -> FeatureFile:
    attributes = file.attrs
    if _text(attributes.get("feat_type", "tile")) != "tile":
        raise InputError("holds one vector for a slide or patient. Name the tiles' features.", "not_tile_features")
    side_um = attributes.get("tile_size_um")
    if side_um is None and _text(attributes.get("unit", "")) == "um":  # before STAMP 2.1
        side_um = attributes["tile_size"]
    if side_um is None:
        raise InputError("states no unit for its coordinates. Extract it again with STAMP 2 or later.", "unknown_unit")
    if mpp is None or not PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]:
        raise InputError(
            f"has places in microns, and its slide has no plausible pixel size. {HOW_TO_GIVE_MPP}", "no_pixel_size"
        )
    features, corners_um = _matrix(file, "feats"), _matrix(file, "coords")
    corners = _pixels(corners_um.astype(float) / mpp)
    encoder, size = _text(attributes.get("extractor", "")), f"{float(side_um):g} µm"
    return FeatureFile(features, corners, round(float(side_um) / mpp), "STAMP", encoder, size)


def _matrix(file: h5py.File, name: str) -> NDArray[Any]:
    if not isinstance(link := file.get(name, getlink=True), h5py.HardLink | None):
        raise InputError(f"its '{name}' is a link ({type(link).__name__}). Store the values in it.", "linked_features")
    data = file[name]
    if not isinstance(data, h5py.Dataset) or data.ndim != 2 or data.dtype.kind not in "fiu":
        raise InputError(f"its '{name}' is not numbers with a row for each tile.", "not_tile_features")
    if data.is_virtual or data.external:
        raise InputError(f"its '{name}' lies in other files. Store the values in it.", "linked_features")
    if math.prod(data.shape) > MAX_VALUES:
        raise InputError(f"its '{name}' has over {MAX_VALUES:,} values. Check that it is one slide's.", "too_large")
    values: NDArray[Any] = data[:]
    if not np.isfinite(values).all():
        raise InputError(f"its '{name}' holds values that are not finite. Extract it again.", "not_a_number")
    return values if name == "coords" or values.dtype == np.float16 else values.astype(np.float32)


def _pixels(corners: NDArray[Any]) -> NDArray[np.int64]:
    if ((corners < 0) | (corners >= MAX_COORDINATE_PX)).any():
        raise InputError("has coordinates that lie on no slide. Extract it again.", "bad_coordinates")
    return corners.round().astype(np.int64)


def _text(value: Any) -> str:
    return (value.decode() if isinstance(value, bytes) else str(value))[:200]


def _check(read: FeatureFile) -> None:
    if read.corners_level0.shape != (len(read.features), 2) or not 1 <= read.side_level0_px < MAX_COORDINATE_PX:
        raise InputError("lacks an x, a y or a size for some tiles. Extract it again.", "bad_coordinates")
    if not read.features.size:
        raise InputError("holds no features. Extract it again, or remove the slide's row.", "no_tiles")
    if len(np.unique(read.corners_level0, axis=0)) < len(read.features):
        raise InputError("has several tiles in one place. Check that it is one slide's.", "bad_coordinates")


def _on_slide(read: FeatureFile, slide_px: tuple[int, int] | None) -> FeatureFile:
    side, (right, bottom) = read.side_level0_px, read.corners_level0.max(axis=0).tolist()
    width, height = slide_px or (right + side, bottom + side)
    read = replace(read, slide_px=(width, height))
    # STAMP pads a slide to whole blocks of tiles, so a corner may lie a little past the edge.
    if right > width + side or bottom > height + side or math.prod(read.grid_shape) > MAX_GRID_CELLS:
        raise InputError(
            f"its tiles of {side} px reach {right}, {bottom}, which does not fit a slide of {width} x {height} px. "
            "Check that they belong together, and the slide's 'mpp'.",
            "bad_coordinates",
        )
    return read

"""Macenko stain normalisation (Macenko et al., ISBI 2009).

The pixels become three planes of optical density, by table. Every later pass is plain arithmetic on those planes,
which the compiler turns into vector instructions: no logarithm, exponential or arctangent is called for a pixel.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histoaudit.imaging.arrays import RGB, Floats
from histoaudit.imaging.compiled import compiled
from histoaudit.imaging.quantiles import from_top

WHITE = 240
MIN_DENSITY = 0.15  # a pixel is stained if all three channels are at least this dense
EXTREME_SHARE = 0.01
MIN_STAINED_PIXELS = 50
MIN_STAINED_SHARE = 0.01
MIN_STAIN_ANGLE_DEGREES = 5.0  # noise alone spreads one stain over several degrees
MIN_CONCENTRATION = 0.02

DENSITY = -np.log((np.arange(256) + 1) / WHITE)
SINGLE_DENSITY = DENSITY.astype(np.float32)
UNSTAINED = -3  # below any angle's order

Matrix = NDArray[np.floating[Any]]


class StainFitError(ValueError):
    """The pixels do not show two stains. The message is the reason code."""


@dataclass(frozen=True)
class Stains:
    directions: Matrix  # (3, 2): red, green, blue by haematoxylin, eosin
    max_concentration: Matrix  # (2,)

    def packed(self) -> bytes:
        return np.vstack([self.directions, self.max_concentration]).astype("<f2").tobytes()

    @classmethod
    def unpacked(cls, data: bytes) -> Stains:
        rows = np.frombuffer(data, "<f2").reshape(4, 2).astype(float)
        return cls(rows[:3], rows[3])


def fit(pixels: RGB) -> Stains:
    return _fit(*_planes(pixels))


def normalise(tile: RGB, target: Stains) -> RGB:
    return fit_and_normalise(tile, target)[1]


def fit_and_normalise(tile: RGB, target: Stains) -> tuple[Stains, RGB]:
    densities, spare = _planes(tile)
    own = _fit(densities, spare)
    return own, _remixed(densities, own, target).reshape(tile.shape)


def restained(tile: RGB, source: Stains, target: Stains) -> RGB:
    return _remixed(_planes(tile)[0], source, target).reshape(tile.shape)


def haematoxylin(tile: RGB, stains: Stains) -> Floats:
    """Concentration of haematoxylin at each pixel."""
    return np.array(_concentrations(*_planes(tile), stains.directions)[0]).reshape(tile.shape[:2])


def _planes(pixels: RGB) -> tuple[Floats, Floats]:
    """A row of densities for each channel, and two spare rows.

    They are one allocation: glibc would hand several back to the system after each tile, and that doubles the time.
    """
    rows = np.empty((5, pixels.size // 3), np.float32)
    _look_up(np.ascontiguousarray(pixels).reshape(-1), rows[:3])
    return rows[:3], rows[3:]


def _fit(densities: Floats, spare: Floats) -> Stains:
    directions = _stain_directions(densities, spare)
    if abs(directions[:, 0] @ directions[:, 1]) > np.cos(np.radians(MIN_STAIN_ANGLE_DEGREES)):
        raise StainFitError("stain_fit_failed")
    strongest = [_upper_quantile(values, values.size) for values in _concentrations(densities, spare, directions)]
    if min(strongest) < MIN_CONCENTRATION:
        raise StainFitError("stain_fit_failed")
    return Stains(directions, np.array(strongest))


def _concentrations(densities: Floats, out: Floats, directions: Matrix) -> Floats:
    _project(densities, _single(_unmixing(directions)), out)
    return out


def _remixed(densities: Floats, source: Stains, target: Stains) -> NDArray[np.uint8]:
    rescaled = target.directions * (target.max_concentration / source.max_concentration)
    return _mixed_levels(densities, _single(rescaled @ _unmixing(source.directions)))


def _stain_directions(densities: Floats, spare: Floats) -> Matrix:
    count, sums, products = _stained_moments(densities)
    if count < max(MIN_STAINED_PIXELS, MIN_STAINED_SHARE * densities.shape[1]):
        raise StainFitError("no_stain")
    plane = np.linalg.eigh(np.array(products) - np.outer(sums, sums) / count)[1][:, 1:]
    plane *= np.where(plane.sum(axis=0) < 0, -1, 1)  # an eigenvector's sign is arbitrary
    _order_angles(densities, _single(plane.T), spare)
    falling, rising = (_upper_quantile(order, count) for order in spare)
    vectors = plane @ np.array([_direction_of(-falling), _direction_of(rising)]).T
    vectors /= np.linalg.norm(vectors, axis=0)
    return np.asarray(vectors if vectors[0, 0] > vectors[0, 1] else vectors[:, ::-1])  # haematoxylin absorbs more red


def _direction_of(order: float) -> tuple[float, float]:
    """The inverse of the rising order of `_order_angles`."""
    minor = 1 - abs(order)
    return minor, math.copysign(1 - abs(minor), order)


def _unmixing(directions: Matrix) -> Matrix:
    """From densities to concentrations, by least squares."""
    return np.linalg.solve(directions.T @ directions, directions.T)


def _single(matrix: Matrix) -> Floats:
    return np.ascontiguousarray(matrix, np.float32)


def _upper_quantile(values: Floats, count: int) -> float:
    """Of the `count` largest values."""
    return from_top(values, EXTREME_SHARE * (count - 1))


@compiled
def _look_up(flat: NDArray[np.uint8], densities: Floats) -> None:
    for i in range(densities.shape[1]):
        for channel in range(3):
            densities[channel, i] = SINGLE_DENSITY[flat[3 * i + channel]]


@compiled
def _is_stained(densities: Floats, i: int) -> bool:
    return bool(min(densities[0, i], densities[1, i], densities[2, i]) >= np.float32(MIN_DENSITY))


@compiled
def _weighted(weights: Floats, row: int, densities: Floats, i: int) -> np.float32:
    red, green, blue = densities[0, i], densities[1, i], densities[2, i]
    return np.float32(weights[row, 0] * red + weights[row, 1] * green + weights[row, 2] * blue)


@compiled
def _stained_moments(densities: Floats) -> tuple[int, tuple[float, ...], tuple[tuple[float, ...], ...]]:
    """Their count, the sum of each channel, and the sum of the products of each pair."""
    count = 0
    r = g = b = rr = rg = rb = gg = gb = bb = 0.0
    for i in range(densities.shape[1]):
        stained = _is_stained(densities, i)
        weight = np.float64(stained)
        red, green, blue = weight * densities[0, i], weight * densities[1, i], weight * densities[2, i]
        count, r, g, b = count + stained, r + red, g + green, b + blue
        rr, rg, rb = rr + red * red, rg + red * green, rb + red * blue
        gg, gb, bb = gg + green * green, gb + green * blue, bb + blue * blue
    return count, (r, g, b), ((rr, rg, rb), (rg, gg, gb), (rb, gb, bb))


@compiled
def _order_angles(densities: Floats, plane: Floats, orders: Floats) -> None:
    """Two rows of numbers in -2..2, which fall and rise with the angle of each stained pixel in the plane."""
    for i in range(orders.shape[1]):
        minor, major = _weighted(plane, 0, densities, i), _weighted(plane, 1, densities, i)
        order = np.copysign(np.float32(1) - minor / (abs(minor) + abs(major) + np.float32(1e-30)), major)
        stained = _is_stained(densities, i)
        orders[0, i] = -order if stained else np.float32(UNSTAINED)
        orders[1, i] = order if stained else np.float32(UNSTAINED)


@compiled
def _project(densities: Floats, weights: Floats, out: Floats) -> None:
    for i in range(out.shape[1]):
        out[0, i], out[1, i] = _weighted(weights, 0, densities, i), _weighted(weights, 1, densities, i)


@compiled
def _mixed_levels(densities: Floats, mixing: Floats) -> NDArray[np.uint8]:
    flat = np.empty(densities.size, np.uint8)
    for i in range(densities.shape[1]):
        red, green = _level(_weighted(mixing, 0, densities, i)), _level(_weighted(mixing, 1, densities, i))
        flat[3 * i], flat[3 * i + 1], flat[3 * i + 2] = red, green, _level(_weighted(mixing, 2, densities, i))
    return flat


@compiled
def _level(density: np.float32) -> np.uint8:
    """WHITE * exp(-density), to 0.002 of a level: the series for a sixteenth of it, squared four times."""
    single = np.float32
    x = min(max(density, single(-0.1)), single(6)) * single(-1 / 16)  # beyond these lie 255 and 0
    share = single(1) + x * (single(1) + x * (single(1 / 2) + x * (single(1 / 6) + x * single(1 / 24))))
    for _ in range(4):
        share *= share
    return np.uint8(np.int32(min(single(WHITE) * share, single(255))))

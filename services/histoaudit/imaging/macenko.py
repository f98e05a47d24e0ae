"""Macenko stain normalisation (Macenko et al., ISBI 2009).

Optical density is a function of one byte, and every later step is linear in it. So each pass over the pixels
is three table look-ups per output, and no logarithm, exponential or arctangent is taken per pixel.
"""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from histoaudit.imaging.arrays import RGB, Floats

WHITE = 240
MIN_DENSITY = 0.15  # a pixel is stained if all three channels are at least this dense
EXTREME_SHARE = 0.01
MIN_STAINED_PIXELS = 50
MIN_STAINED_SHARE = 0.01
MIN_STAIN_ANGLE_DEGREES = 5.0  # noise alone spreads one stain over several degrees
MIN_CONCENTRATION = 0.02

DENSITY = -np.log((np.arange(256) + 1) / WHITE)
PALEST_STAINED_LEVEL = int(np.flatnonzero(DENSITY >= MIN_DENSITY)[-1])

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
    def unpacked(cls, data: bytes) -> "Stains":
        rows = np.frombuffer(data, "<f2").reshape(4, 2).astype(float)
        return cls(rows[:3], rows[3])


def fit(pixels: RGB) -> Stains:
    flat = np.ascontiguousarray(pixels).reshape(-1)
    directions = _stain_directions(flat)
    if abs(directions[:, 0] @ directions[:, 1]) > np.cos(np.radians(MIN_STAIN_ANGLE_DEGREES)):
        raise StainFitError("stain_fit_failed")
    concentrations = (_weighted_density(flat, table) for table in _tables(np.linalg.pinv(directions)))
    strongest = np.array([_quantile(values, 1 - EXTREME_SHARE) for values in concentrations])
    if strongest.min() < MIN_CONCENTRATION:
        raise StainFitError("stain_fit_failed")
    return Stains(directions, strongest)


def normalise(tile: RGB, target: Stains) -> RGB:
    return restained(tile, fit(tile), target)


def restained(tile: RGB, source: Stains, target: Stains) -> RGB:
    rescaled = target.directions * (target.max_concentration / source.max_concentration)
    density_map = rescaled @ np.linalg.pinv(source.directions)
    # exp(-sum) is a product of one factor per input channel. Doubles, since single factors can be huge.
    factors = np.exp(np.clip(-density_map[:, :, None] * DENSITY, -230, 230))
    factors[:, 0] *= WHITE
    return _multiply_tables(np.ascontiguousarray(tile).reshape(-1), factors).reshape(tile.shape)


def haematoxylin(tile: RGB, stains: Stains) -> Floats:
    """Concentration of haematoxylin at each pixel."""
    table = _tables(np.linalg.pinv(stains.directions))[0]
    return _weighted_density(np.ascontiguousarray(tile).reshape(-1), table).reshape(tile.shape[:2])


def _stain_directions(flat: NDArray[np.uint8]) -> Matrix:
    stained = _stained_pixels(flat)
    if stained.size < max(3 * MIN_STAINED_PIXELS, MIN_STAINED_SHARE * flat.size):
        raise StainFitError("no_stain")
    plane = np.linalg.eigh(_covariance(stained, DENSITY))[1][:, 1:]
    plane *= np.where(plane.sum(axis=0) < 0, -1, 1)  # an eigenvector's sign is arbitrary
    minor, major = (_weighted_density(stained, table) for table in _tables(plane.T))
    order = _angle_order(minor, major)
    ends = [_quantile(order, share) for share in (EXTREME_SHARE, 1 - EXTREME_SHARE)]
    vectors = plane @ np.array([_direction_of(end) for end in ends]).T
    vectors /= np.linalg.norm(vectors, axis=0)
    return np.asarray(vectors if vectors[0, 0] > vectors[0, 1] else vectors[:, ::-1])  # haematoxylin absorbs more red


def _direction_of(order: float) -> tuple[float, float]:
    """The inverse of `_angle_order`."""
    minor = 1 - abs(order)
    return minor, float(np.copysign(1 - abs(minor), order))


def _tables(weights: Matrix) -> Floats:
    """For each row of weights, what each channel's byte adds to the weighted density."""
    return (weights[:, :, None] * DENSITY).astype(np.float32)


def _quantile(values: Floats, share: float) -> float:
    """numpy's linear quantile, by one partition in place instead of a sort."""
    position = share * (values.size - 1)
    below = int(position)
    values.partition(below)
    return float(values[below] + (position - below) * (values[below + 1 :].min() - values[below]))


@numba.njit(nogil=True, cache=True)
def _stained_pixels(flat: NDArray[np.uint8]) -> NDArray[np.uint8]:
    kept = np.empty(flat.size, np.uint8)
    end = 0
    for i in range(0, flat.size, 3):
        red, green, blue = flat[i], flat[i + 1], flat[i + 2]
        kept[end], kept[end + 1], kept[end + 2] = red, green, blue
        end += 3 * (max(red, green, blue) <= PALEST_STAINED_LEVEL)
    return kept[:end]


@numba.njit(nogil=True, cache=True)
def _covariance(flat: NDArray[np.uint8], density: Matrix) -> Matrix:
    r = g = b = rr = rg = rb = gg = gb = bb = 0.0
    for i in range(0, flat.size, 3):
        red, green, blue = density[flat[i]], density[flat[i + 1]], density[flat[i + 2]]
        r, g, b = r + red, g + green, b + blue
        rr, rg, rb = rr + red * red, rg + red * green, rb + red * blue
        gg, gb, bb = gg + green * green, gb + green * blue, bb + blue * blue
    count = flat.size // 3
    mean = np.array([r, g, b]) / count
    return np.asarray(np.array([[rr, rg, rb], [rg, gg, gb], [rb, gb, bb]]) / count - np.outer(mean, mean))


@numba.njit(nogil=True, cache=True)
def _weighted_density(flat: NDArray[np.uint8], table: Floats) -> Floats:
    values = np.empty(flat.size // 3, np.float32)
    for i in range(values.size):
        values[i] = table[0, flat[3 * i]] + table[1, flat[3 * i + 1]] + table[2, flat[3 * i + 2]]
    return values


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _angle_order(minor: Floats, major: Floats) -> Floats:
    """A number in -2..2 that sorts as arctan2(major, minor) does."""
    order = np.empty_like(minor)
    for i in range(order.size):
        length = abs(minor[i]) + abs(major[i]) + np.float32(1e-30)
        order[i] = np.copysign(np.float32(1) - minor[i] / length, major[i])
    return order


@numba.njit(nogil=True, cache=True)
def _multiply_tables(flat: NDArray[np.uint8], factors: Matrix) -> NDArray[np.uint8]:
    result = np.empty(flat.size, np.uint8)
    for i in range(0, flat.size, 3):
        red, green, blue = flat[i], flat[i + 1], flat[i + 2]
        for channel in range(3):
            level = factors[channel, 0, red] * factors[channel, 1, green] * factors[channel, 2, blue]
            result[i + channel] = np.uint8(min(level, 255.0))
    return result

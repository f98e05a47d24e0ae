"""Paints H&E-like tissue. Tumour differs from benign tissue in its nuclei, and in nothing else."""

from dataclasses import astuple, dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from histoaudit.imaging.arrays import RGB, Mask

MPP = 1.0
GLASS = 243
NUCLEUS_SPACING_PX = 15
GLAND_SPACING_PX = 40
SENSOR_NOISE_LEVELS = 1.5
TYPICAL_STAINS = np.array([[0.62, 0.74, 0.30], [0.12, 0.92, 0.36]])

Pattern = Literal["glandular", "solid"]
Field = NDArray[np.float64]


@dataclass(frozen=True)
class Staining:
    """Optical density per unit of each stain, in red, green and blue."""

    haematoxylin: Field
    eosin: Field

    @classmethod
    def of_a_site(cls, rng: np.random.Generator) -> Staining:
        return cls(*(TYPICAL_STAINS + rng.normal(0, 0.035, (2, 3))))

    def on_a_slide(self, rng: np.random.Generator) -> Staining:
        return Staining(*((np.array(astuple(self)) + rng.normal(0, 0.015, (2, 3))) * rng.uniform(0.85, 1.15, (2, 1))))


@dataclass(frozen=True)
class NuclearLook:
    radius_px: float
    elongation: float
    lobes: float  # how far the outline departs from an ellipse
    clumping: float  # of the chromatin


BENIGN = NuclearLook(radius_px=3.0, elongation=1.15, lobes=0.02, clumping=0.05)
MALIGNANT = NuclearLook(radius_px=4.2, elongation=1.5, lobes=0.12, clumping=0.22)


def paint(
    tissue: Mask, tumour: Mask, pattern: Pattern, atypia: float, staining: Staining, rng: np.random.Generator
) -> RGB:
    """`atypia` runs from 0, where tumour nuclei look benign, to 1."""
    shape = tissue.shape
    grain, patches, fibres = (texture(shape, smoothing_px, rng) for smoothing_px in ((1.2, 1.2), (7, 7), (0.8, 9)))
    eosin = 0.42 + 0.09 * grain + 0.06 * patches + 0.07 * fibres
    haematoxylin = 0.16 + 0.025 * texture(shape, (2, 2), rng)
    cells = tissue & ~_lumens(shape, rng) if pattern == "glandular" else tissue
    nuclei, chromatin = _nuclei(cells, tumour, atypia, rng)
    haematoxylin = np.where(nuclei, chromatin, haematoxylin * cells)
    return photograph(haematoxylin, np.where(nuclei, 0.15, eosin * cells), staining, rng)


def photograph(haematoxylin: Field, eosin: Field, staining: Staining, rng: np.random.Generator) -> RGB:
    """What a scanner sees of these amounts of each stain."""
    density = haematoxylin.clip(0)[..., None] * staining.haematoxylin + eosin.clip(0)[..., None] * staining.eosin
    light = ndimage.gaussian_filter(GLASS * np.exp(-density), (0.55, 0.55, 0))
    return np.asarray((light + rng.normal(0, SENSOR_NOISE_LEVELS, light.shape)).clip(0, 255), np.uint8)


def texture(shape: tuple[int, ...], smoothing_px: tuple[float, float], rng: np.random.Generator) -> Field:
    """Noise of unit variance, smoothed across and along a random direction."""
    frequency = np.fft.fftfreq(shape[0])[:, None] + 1j * np.fft.rfftfreq(shape[1])
    turned = 2 * np.pi * frequency * np.exp(1j * rng.uniform(0, np.pi))
    gain = np.exp(-((turned.real * smoothing_px[0]) ** 2 + (turned.imag * smoothing_px[1]) ** 2) / 2)
    noise = np.fft.irfft2(np.fft.rfft2(rng.standard_normal(shape)) * gain, shape)
    return np.asarray(noise / noise.std())


def scattered(shape: tuple[int, ...], spacing_px: int, jitter: float, rng: np.random.Generator) -> Field:
    """Points on a jittered brick lattice, as (y, x) rows."""
    y, x = np.mgrid[-1 : shape[0] // spacing_px + 1, -1 : shape[1] // spacing_px + 1].reshape(2, -1)
    lattice = np.c_[y, x + y % 2 / 2] + rng.uniform(0, 1, 2)
    return np.asarray((lattice + rng.uniform(-jitter, jitter, lattice.shape)) * spacing_px)


def blob(
    shape: tuple[int, ...], centre: Field, look: NuclearLook, rng: np.random.Generator
) -> tuple[NDArray[np.intp], ...]:
    """The pixels of one lobed ellipse."""
    radius = look.radius_px * rng.uniform(0.85, 1.15)
    stretch = np.sqrt(rng.uniform(1, look.elongation**2))
    reach = int(2 * radius) + 1
    y, x = np.indices((2 * reach + 1,) * 2) + centre.astype(int)[:, None, None] - reach
    turned = ((y - centre[0]) + 1j * (x - centre[1])) * np.exp(1j * rng.uniform(0, np.pi))
    unit = turned.real / np.sqrt(stretch) + 1j * turned.imag * np.sqrt(stretch)
    edge = radius * (1 + look.lobes * np.cos(3 * np.angle(unit) + rng.uniform(0, 2 * np.pi)))
    inside = (np.abs(unit) <= edge) & (y >= 0) & (y < shape[0]) & (x >= 0) & (x < shape[1])
    return y[inside], x[inside]


def _lumens(shape: tuple[int, ...], rng: np.random.Generator) -> Mask:
    lumens = np.zeros(shape, bool)
    for centre in scattered(shape, GLAND_SPACING_PX, 0.15, rng):
        lumens[blob(shape, centre, NuclearLook(9.5, 1.6, 0.1, 0), rng)] = True
    return lumens


def _nuclei(cells: Mask, tumour: Mask, atypia: float, rng: np.random.Generator) -> tuple[Mask, Field]:
    nuclei, chromatin = np.zeros(cells.shape, bool), np.zeros(cells.shape)
    atypical = NuclearLook(*((1 - atypia) * np.array(astuple(BENIGN)) + atypia * np.array(astuple(MALIGNANT))))
    grain = texture(cells.shape, (0.9, 0.9), rng)
    for centre in scattered(cells.shape, NUCLEUS_SPACING_PX, 0.28, rng):
        y, x = centre.astype(int)
        if 0 <= y < cells.shape[0] and 0 <= x < cells.shape[1] and cells[y, x]:
            look = atypical if tumour[y, x] else BENIGN
            pixels = blob(cells.shape, centre, look, rng)
            nuclei[pixels] = True
            chromatin[pixels] = rng.uniform(1.0, 1.3) + look.clumping * grain[pixels]
    return nuclei, chromatin

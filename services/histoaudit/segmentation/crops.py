"""Training crops for the light network: turned, rescaled and restained at random."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from histoaudit.imaging import macenko
from histoaudit.imaging.arrays import RGB, Floats
from histoaudit.imaging.nuclei import Example, TypeNumbers, resampled
from histoaudit.segmentation.hover_maps import offsets_of

ZOOMS, MAX_STRETCH = (0.87, 1.33), 1.1  # tumour nuclei elsewhere are more often larger than smaller
DARKENED_SHARE, MAX_DARKENING = 0.4, 2.4  # thick, overstained sections are common
STAIN_SD = 0.2  # of the logarithm of each stain's strength
HUE_SD = 0.04
NORMALISED_SHARE = 0.3  # users may bring tiles that are normalised already
BLURRED_SHARE, MAX_BLUR_UM = 0.3, 0.5


class Batch(NamedTuple):
    pixels: RGB
    known: NDArray[np.bool_]  # False beyond the image's edge
    nuclear: NDArray[np.bool_]
    offsets: Floats
    types: TypeNumbers


class Crops:
    def __init__(self, examples: Sequence[Example], mpp: float, size_px: int, reference: macenko.Stains) -> None:
        self._examples, self._mpp, self._size_px = examples, mpp, size_px
        self._images = [_versions(resampled(each.pixels, each.mpp, mpp), reference) for each in examples]
        self._numbers = [Image.fromarray(each.nuclei.instances) for each in examples]
        areas = np.array([versions[0].width * versions[0].height for versions in self._images])
        self._chances = areas / areas.sum()
        stains = np.column_stack([reference.directions, np.cross(*reference.directions.T)])
        self._to_density, self._to_stains = stains, np.linalg.inv(stains)

    def batch(self, size: int, rng: np.random.Generator) -> Batch:
        crops = [self._crop(number, rng) for number in rng.choice(len(self._examples), size, p=self._chances)]
        return Batch(*map(np.stack, zip(*crops, strict=True)))

    def _crop(self, number: int, rng: np.random.Generator) -> Batch:
        versions, numbers = self._images[number], self._numbers[number]
        image = versions[-1] if rng.random() < NORMALISED_SHARE else versions[0]
        placement, size = self._placement(image, rng), (self._size_px, self._size_px)
        crop = image.transform(
            size, Image.Transform.AFFINE, tuple(placement.flat), Image.Resampling.BILINEAR, 1, "white"
        )
        if rng.random() < BLURRED_SHARE:
            crop = crop.filter(ImageFilter.GaussianBlur(rng.uniform(0, MAX_BLUR_UM / self._mpp)))
        placement *= np.divide(numbers.size, image.size)[:, None]
        instances = np.array(numbers.transform(size, Image.Transform.AFFINE, tuple(placement.flat), fillcolor=-1))
        known = instances >= 0
        instances *= known
        types = self._examples[number].nuclei.type_of[instances]
        return Batch(self._restained(np.asarray(crop), rng), known, instances > 0, offsets_of(instances), types)

    def _placement(self, image: Image.Image, rng: np.random.Generator) -> NDArray[np.float64]:
        """The affine map from the crop's pixels to the image's."""
        angle = rng.uniform(0, 2 * math.pi)
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = turn * [rng.choice((-1, 1)), 1] * MAX_STRETCH ** rng.uniform(-1, 1, 2) / rng.uniform(*ZOOMS)
        margin = np.minimum(self._size_px / 3, np.divide(image.size, 2))
        centre = rng.uniform(margin, image.size - margin)
        return np.column_stack([linear, centre - linear.sum(axis=1) * self._size_px / 2])

    def _restained(self, pixels: RGB, rng: np.random.Generator) -> RGB:
        strengths = np.diag(np.exp(rng.normal(0, STAIN_SD, 3)))
        mixing = self._to_density @ strengths @ self._to_stains + rng.normal(0, HUE_SD, (3, 3))
        mixing *= rng.uniform(1, MAX_DARKENING) if rng.random() < DARKENED_SHARE else 1
        density = macenko.DENSITY.astype(np.float32)[pixels] @ mixing.T.astype(np.float32)
        return np.asarray((macenko.WHITE * np.exp(-density)).clip(0, 255), np.uint8)


def _versions(pixels: RGB, reference: macenko.Stains) -> list[Image.Image]:
    """The image, then its normalised copy if it has enough stain for one."""
    versions = [pixels]
    with contextlib.suppress(macenko.StainFitError):
        versions.append(macenko.normalise(pixels, reference))
    return [Image.fromarray(each) for each in versions]

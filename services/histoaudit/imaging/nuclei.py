"""Nuclei as arrays: which pixels each one holds, and its type."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histoaudit.imaging.arrays import RGB, Mask

Instances = NDArray[np.int32]  # (height, width); 0 is no nucleus
TypeNumbers = NDArray[np.uint8]  # 0 is no type; n is the nth of a list of names
Shape = tuple[int, int]  # height, width

UNTYPED = 255


@dataclass(frozen=True)
class Nuclei:
    """Instances are numbered from 1 without gaps, and `type_of[n]` is the type of instance n."""

    instances: Instances
    type_of: TypeNumbers

    @classmethod
    def of(cls, numbers: NDArray[np.integer], type_votes: TypeNumbers | None = None) -> Nuclei:
        """From any numbering. A nucleus takes the type that most of its typed pixels have."""
        inside = numbers > 0
        found, renumbered = np.unique(numbers[inside], return_inverse=True)
        instances = np.zeros(numbers.shape, np.int32)
        instances[inside] = renumbered + 1
        votes = np.zeros((len(found) + 1, 1 if type_votes is None else int(type_votes.max(initial=0)) + 1), np.int32)
        if type_votes is not None:
            np.add.at(votes, (renumbered + 1, type_votes[inside]), 1)
            votes[:, 0] = 0
        return cls(instances, votes.argmax(axis=1).astype(np.uint8))

    def __len__(self) -> int:
        return len(self.type_of) - 1

    @property
    def type_map(self) -> TypeNumbers:
        """Each pixel's type number: 0 outside nuclei, and UNTYPED in a nucleus that has none."""
        stored = np.where(self.type_of, self.type_of, np.uint8(UNTYPED))
        stored[0] = 0
        return stored[self.instances]

    def resized(self, shape: Shape) -> Nuclei:
        """By nearest neighbour. A nucleus that is left without a pixel is gone."""
        if shape == self.instances.shape:
            return self
        numbers = np.asarray(Image.fromarray(self.instances).resize(shape[::-1], Image.Resampling.NEAREST))
        return Nuclei.of(numbers, self.type_of[numbers])


@dataclass(frozen=True)
class Example:
    name: str
    pixels: RGB
    mpp: float
    nuclei: Nuclei  # on the same pixels


def of_type(type_map: TypeNumbers, number: int) -> Mask:
    """Type 0 stands for all nuclei."""
    return np.asarray(type_map == number if number else type_map > 0)


def shape_at(shape: tuple[int, ...], mpp: float, new_mpp: float) -> Shape:
    return max(1, round(shape[0] * mpp / new_mpp)), max(1, round(shape[1] * mpp / new_mpp))


def resampled(pixels: RGB, mpp: float, new_mpp: float) -> RGB:
    height, width = shape_at(pixels.shape, mpp, new_mpp)
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))

"""A closed product as a scorer: it knows the images that the product has scored, and notes down the others."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from histoaudit.core.pack_files import PackRow
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.codec import encode

NAME_CHARACTERS = 20


def image_name(pixels: RGB) -> str:
    """Made from the pixels alone, so it tells neither the patient nor the edit. Its letter keeps it text in Excel."""
    return "t" + hashlib.sha256(pixels.tobytes()).hexdigest()[:NAME_CHARACTERS]


class ClosedScorer:
    device = torch.device("cpu")
    is_thread_safe = gives_logits = False

    def __init__(self, logits: Mapping[str, float]) -> None:
        self._logits = logits
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (a shard's edits need not fit in memory)
        self.unscored: dict[str, int] = {}  # each one's length in the file

    def score(self, pixels: RGB | Tensor) -> Tensor:
        """NaN for an image that is yet to be scored."""
        tiles = np.asarray(pixels)
        names = [image_name(tile) for tile in tiles]
        for name, tile in zip(names, tiles, strict=True):
            if name not in self._logits and name not in self.unscored:
                self.unscored[name] = self._file.write(encode(tile, "png"))
        return torch.tensor([self._logits.get(name, torch.nan) for name in names])

    def unscored_rows(self) -> Iterator[PackRow]:
        with self._file as file:
            file.seek(0)
            yield from ({"x": 0, "y": 0, "image": file.read(length)} for length in self.unscored.values())

"""The three segmenters behind one interface. Only the two networks load torch."""

from typing import Protocol

from histoaudit.core.recipes import DEFAULT_REFERENCE
from histoaudit.core.settings import Settings
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.nuclei import Nuclei
from histoaudit.imaging.reference import to_stains
from histoaudit.segmentation.watershed import WatershedSegmenter


class Segmenter(Protocol):
    @property
    def mpp(self) -> float:
        """Finer pixels are of no use to it."""

    @property
    def types(self) -> tuple[str, ...]:
        """The names of type numbers 1, 2, ...; none if it is untyped."""

    def segment(self, pixels: RGB, mpp: float) -> Nuclei:
        """On a grid of its own that spans the image; `Nuclei.resized` maps them back. Safe on several threads."""


def open_segmenter(weights: bytes | None, settings: Settings) -> Segmenter:
    """`weights` are a segmenter's file, with its card. None is the watershed."""
    if weights is None:
        return WatershedSegmenter(to_stains(DEFAULT_REFERENCE))
    from histoaudit.models.segmenter_files import load_segmenter
    from histoaudit.segmentation.neural import NeuralSegmenter

    network, card = load_segmenter(weights)
    return NeuralSegmenter(network, card.mpp, card.outputs, settings.device, settings.threads)

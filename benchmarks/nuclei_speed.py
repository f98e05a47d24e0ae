"""The three segmenters on the same real tissue, from pixels at 20x to instances at 20x, on one thread."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from histoaudit.core.nuclei import PANNUKE_TYPES
from histoaudit.core.settings import Settings
from histoaudit.models.hovernet import HoverNet
from histoaudit.segmentation.neural import NeuralSegmenter
from histoaudit.segmentation.segmenters import Segmenter, open_segmenter

FIELDS = Path(__file__).parents[2] / "shared" / "data" / "breast" / "images"
SIDE_PX = 410  # exactly 5 x 5 of HoVer-Net's windows, so that none of its work is wasted
MPP, TURNS = 0.5, 5


def timed(segmenter: Segmenter, pixels: np.ndarray, turns: int) -> tuple[float, int]:
    segmenter.segment(pixels[:80, :80], MPP)  # warms up
    seconds = []
    for _ in range(turns):
        started = time.process_time()
        found = segmenter.segment(pixels, MPP).resized(pixels.shape[:2])
        seconds.append(time.process_time() - started)
    return statistics.median(seconds), len(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a trained light segmenter, whose post-processing has nuclei to split")
    parser.add_argument("--image", type=Path, default=min(FIELDS.glob("*.jpg"), default=None), help="H&E at 20x")
    arguments, settings = parser.parse_args(), Settings(threads=1, device="cpu")
    pixels = np.array(Image.open(arguments.image))[:SIDE_PX, :SIDE_PX]
    hovernet = NeuralSegmenter(HoverNet("fast", len(PANNUKE_TYPES)), 0.25, PANNUKE_TYPES, settings.device, 1)
    with threadpool_limits(1):
        slowest, _ = timed(hovernet, pixels, 1)
        print("| Segmenter | CPU seconds | Nuclei | Times faster |\n|---|---|---|---|")
        print(f"| HoVer-Net, fast mode, random weights | {slowest:.2f} | | 1 |")
        for name, weights in (("Light", arguments.model.read_bytes()), ("Watershed", None)):
            seconds, count = timed(open_segmenter(weights, settings), pixels, TURNS)
            print(f"| {name} | {seconds:.3f} | {count} | {slowest / seconds:.0f} |")


if __name__ == "__main__":
    main()

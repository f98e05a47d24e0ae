"""The hot loops beside their peers: one thread, real tissue, the median of several turns each."""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openslide
import torch
import torchstain
from captum.attr import GuidedGradCam as CaptumGuidedGradCam
from threadpoolctl import threadpool_limits

from histoaudit.attribution.guided_gradcam import GuidedGradCam
from histoaudit.core.recipes import TileRecipe
from histoaudit.imaging import codec, filters, macenko
from histoaudit.imaging.reference import to_stains
from histoaudit.imaging.slides import open_slide
from histoaudit.models.networks import Scorer, as_input, new_network
from histoaudit.phantom.files import write_svs
from histoaudit.tiling.cutting import Cutter
from histoaudit.tiling.grid import plan_grid

SAMPLE_SLIDE = Path(__file__).parents[2] / "shared" / "data" / "slides" / "CMU-1-Small-Region.svs"
RECIPE, CPU, TURNS = TileRecipe(), torch.device("cpu"), 5
SIDE_TILES = 8
CORNERS = [(512 * x, 512 * y) for y in range(SIDE_TILES) for x in range(SIDE_TILES)]


def compare(stage: str, tiles: int, ours: Callable[[], object], peer_name: str, peer: Callable[[], object]) -> None:
    seconds: tuple[list[float], list[float]] = ([], [])
    for _ in range(1 + TURNS):
        for work, times in zip((ours, peer), seconds, strict=True):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
    mine, theirs = (1000 * statistics.median(times[1:]) / tiles for times in seconds)  # the first turn warms up
    print(f"| {stage} | {mine:.1f} | {peer_name}, {theirs:.1f} | {theirs / mine:.1f} |", flush=True)


def read_with_openslide(path: Path) -> list[np.ndarray]:
    with openslide.OpenSlide(path) as slide:
        return [np.array(slide.read_region(corner, 0, (512, 512)).convert("RGB")) for corner in CORNERS]


def slide_stages(path: Path) -> None:
    oracle, target = torchstain.normalizers.MacenkoNormalizer(backend="numpy"), to_stains(RECIPE.reference)

    def read() -> None:
        with open_slide(path) as slide:
            slide.read(0, 0, 0, 512 * SIDE_TILES, 512 * SIDE_TILES)

    def cut() -> None:
        with open_slide(path) as slide, ThreadPoolExecutor(1) as pool:
            list(Cutter(slide, plan_grid(slide, 0.5, 512, 0.5), RECIPE, for_audit=True).tiles(pool, 1))

    def cut_with_peers() -> None:
        for tile in read_with_openslide(path):
            if not filters.rejection(tile):
                codec.encode(oracle.normalize(tile, stains=False)[0], "jpeg")

    tiles = read_with_openslide(path)[:16]
    compare("Read 240 px JPEG", len(CORNERS), read, "OpenSlide", lambda: read_with_openslide(path))
    compare(
        "Macenko",
        16,
        lambda: [macenko.normalise(tile, target) for tile in tiles],
        "torchstain",
        lambda: [oracle.normalize(tile, stains=False) for tile in tiles],
    )
    compare("Slide to normalised tiles, surveyed", len(CORNERS), cut, "OpenSlide and torchstain", cut_with_peers)


def network_stages(tiles: np.ndarray, architecture: str) -> None:
    network = new_network(architecture, None, torch.Generator().manual_seed(0)).eval()
    scorer, inputs = Scorer(network, CPU), as_input(tiles, CPU)
    plain = inputs.contiguous()
    with torch.no_grad():
        compare(f"Score, {architecture}", len(tiles), lambda: scorer(inputs), "eager torch", lambda: network(plain))
    ours, peer = (
        GuidedGradCam(scorer),
        CaptumGuidedGradCam(network, list(network.children())[-3 if architecture == "resnet18" else -2]),
    )
    compare(
        f"Guided Grad-CAM, {architecture}",
        len(tiles),
        lambda: ours(inputs),
        "captum",
        lambda: peer.attribute(plain.clone().requires_grad_(), 0, interpolate_mode="bilinear"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slide", type=Path, default=SAMPLE_SLIDE, help="OpenSlide's CMU-1-Small-Region.svs")
    with open_slide(parser.parse_args().slide) as slide:
        tissue = slide.read(900, 900, 0, 600, 1900)
    warnings.filterwarnings("ignore", "Setting backward hooks")
    torch.set_num_threads(1)
    print("| Stage | ms a tile | Peer, ms a tile | Times faster |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        write_svs(path := Path(folder, "slide.svs"), np.tile(tissue, (3, 7, 1))[:4096, :4096], 0.5)
        slide_stages(path)
        for architecture in ("resnet18", "shufflenet_v2"):
            network_stages(np.stack(read_with_openslide(path)[:2]), architecture)


if __name__ == "__main__":
    main()

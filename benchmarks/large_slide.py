"""Tiles 100,000 x 80,000 px slides with more and more tissue, under an outline of 100,000 vertices.

Fails if a run takes 1.5 GB, also on 16 threads, loses a tile, or spends more on glass than on 1,024 tiles of tissue.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import tifffile
from PIL import Image

from histoaudit.imaging.slides import open_slide
from histoaudit.phantom.files import write_imagescope

SKIN = Path(__file__).parents[2] / "shared/data/slides/CMU-1-Small-Region.svs"
WIDTH_PX, HEIGHT_PX, STORED_PX, SQUARE_PX, TILE_PX = 100_000, 80_000, 256, 4096, 512
VERTICES = 100_000
MAX_BYTES = 1.5e9
SQUARES = (1, 32, 128)
MAX_GLASS_TILES = 1024
THREADS, MANY_THREADS = 2, 16
AS_IN_A_RUN = """
import sys
from histoaudit.api.services import connect
from histoaudit.core.messages import to_message
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.settings import Settings
from histoaudit.v1 import common_pb2, tiling_pb2
with connect(Settings(store=sys.argv[2], slide_roots=[sys.argv[1]])) as client:
    recipe = to_message(TileRecipe(), common_pb2.TileRecipe)
    client.call(tiling_pb2.TileSlideRequest(slide={"path": sys.argv[1]}, recipe=recipe))
"""


def write_slide(path, squares, width_px=WIDTH_PX, height_px=HEIGHT_PX):
    """`squares` are the columns and rows of SQUARE_PX that hold tissue. Each level repeats two coded tiles."""
    with open_slide(SKIN) as skin:
        tissue = skin.read(1000, 1900, 0, STORED_PX, STORED_PX)
    glass = np.random.default_rng(0).normal(242, 1.5, (STORED_PX, STORED_PX, 1)).repeat(3, 2).astype(np.uint8)
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for factor in (1, 4, 16):
            small = (np.tile(Image.fromarray(each).reduce(factor), (factor, factor, 1)) for each in (glass, tissue))
            coded = [bytes(imagecodecs.jpeg8_encode(each, level=80, subsampling="420")) for each in small]
            across, down = (range(0, side, STORED_PX * factor) for side in (width_px, height_px))
            tiff.write(
                (coded[(x // SQUARE_PX, y // SQUARE_PX) in squares] for y in down for x in across),
                shape=(height_px // factor, width_px // factor, 3),
                dtype=np.uint8,
                tile=(STORED_PX, STORED_PX),
                compression="jpeg",
                description="Aperio Image Library (histoaudit benchmark)|MPP = 0.5|Title = SYNTHETIC",
                metadata=None,
            )


def write_outline(path):
    angles = np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
    radii = 0.35 + 0.02 * np.sin(700 * angles)
    ring = (0.5 + np.c_[np.cos(angles), np.sin(angles)] * radii[:, None]) * (WIDTH_PX, HEIGHT_PX)
    write_imagescope(path, {"Tumor": ([ring], [])}, 0.5)


def cost(threads, *arguments):
    """CPU seconds and peak bytes of a Python process."""
    variables = os.environ | {"HISTOAUDIT_THREADS": str(threads)}
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, env=variables)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def costs(slide, *options, threads=THREADS):
    """Through the command, and through the tiling service in a process that holds all six, as a run's does."""
    with tempfile.TemporaryDirectory() as store:
        return {
            "tile": cost(threads, "-m", "histoaudit.cli", "tile", slide, *options, "--out", slide.parent),
            "service": cost(threads, "-c", AS_IN_A_RUN, slide, store),
        }


def main():
    places = np.random.default_rng(0).permutation(np.argwhere(np.ones((WIDTH_PX // SQUARE_PX, HEIGHT_PX // SQUARE_PX))))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        slide, outline = Path(folder, "large.svs"), Path(folder, "large.xml")
        write_outline(outline)
        write_slide(slide, {(0, 0)}, SQUARE_PX, SQUARE_PX)
        costs(slide)  # compiles the loops
        without_glass = costs(slide)
        for count in SQUARES:
            write_slide(slide, set(map(tuple, places[:count].tolist())))
            measured = costs(slide, "--annotation", outline)
            kept = len(pd.read_parquet(slide.with_suffix(".parquet"), columns=["x"]))
            if kept != count * (SQUARE_PX // TILE_PX) ** 2:
                sys.exit(f"{kept} tiles were kept of {count} squares of tissue.")
            rows += [(through, kept, *each) for through, each in measured.items()]
        crowded = costs(slide, "--annotation", outline, threads=MANY_THREADS)
    table, missed = pd.DataFrame(rows, columns=["through", "tiles", "cpu_s", "peak_bytes"]), False
    print(table.assign(peak_mb=table["peak_bytes"] / 1e6).drop(columns="peak_bytes").round(1).to_string(index=False))
    for through, runs in table.groupby("through"):
        per_tile_s, start_s = np.polyfit(runs["tiles"], runs["cpu_s"], 1)[0], without_glass[through][0]
        glass_s = runs["cpu_s"].iloc[0] - start_s
        print(f"{through}: {start_s:.1f} s to start, {glass_s:.1f} s for the glass, {per_tile_s * 1e3:.1f} ms a tile")
        print(f"{through}: {crowded[through][1] / 1e6:.0f} MB on {MANY_THREADS} threads")
        missed |= glass_s > MAX_GLASS_TILES * per_tile_s or max(*runs["peak_bytes"], crowded[through][1]) > MAX_BYTES
    if missed:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()

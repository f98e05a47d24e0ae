"""What a competent user would write to tile a slide: pyvips or OpenSlide, torchstain, and a thread for each core.

It skips glass from the overview, as ours does. Nothing of histoaudit is imported.
"""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

TILE_PX = 512
BACKGROUND_GREY, SURELY_GLASS_GREY = 220, 235
PROGRESS_FILE = "progress.json"


def pyvips_reader(path, factor):
    """Returns what gives a thread its function from a column and a row to a tile."""
    import pyvips

    image = pyvips.Image.tiffload(str(path), revalidate=True)
    image = image if factor == 1 else image.shrink(factor, factor)

    def for_thread():
        region = pyvips.Region.new(image)  # nearly twice as fast as a crop for each tile

        def read(column, row):
            pixels = region.fetch(column * TILE_PX, row * TILE_PX, TILE_PX, TILE_PX)
            return np.frombuffer(pixels, np.uint8).reshape(TILE_PX, TILE_PX, 3)

        return read

    return for_thread


def openslide_reader(path, factor):
    import openslide

    slide, side = openslide.OpenSlide(path), TILE_PX * factor

    def read(column, row):
        image = slide.read_region((column * side, row * side), 0, (side, side)).convert("RGB")
        return np.asarray(image if factor == 1 else image.reduce(factor))

    return lambda: read


READERS = {"pyvips": pyvips_reader, "OpenSlide": openslide_reader}


def torchstain_normaliser():
    """Its torch backend takes two thirds of the time of its numpy one."""
    import torch
    import torchstain

    torch.set_num_threads(1)  # tiles side by side use the cores better
    normaliser = torchstain.normalizers.MacenkoNormalizer(backend="torch")
    return lambda tile: normaliser.normalize(torch.tensor(tile).permute(2, 0, 1), stains=False)[0].byte().numpy()


def tile(reader, out, every_nth_row, *paths):
    """Writes OUT/STEM/X_Y.jpg. With a sample of the rows, it says what share of the places it read, and how quickly."""
    normalise, places, sampled, seconds = torchstain_normaliser(), 0, 0, 0.0
    for path in map(Path, paths):
        factor, wanted = _not_glass(path)
        rows = range(0, len(wanted), int(every_nth_row))
        started = time.perf_counter()
        _tile_rows(READERS[reader](path, factor), factor, wanted, rows, normalise, Path(out, path.stem))
        seconds += time.perf_counter() - started
        places, sampled = places + int(wanted.sum()), sampled + int(wanted[rows].sum())
    Path(out, PROGRESS_FILE).write_text(json.dumps({"share": sampled / places, "seconds": seconds}))


def _not_glass(path):
    import openslide

    with openslide.OpenSlide(path) as slide:
        factor = round(0.5 / float(slide.properties["openslide.mpp-x"]))
        columns, rows = (side // (TILE_PX * factor) for side in slide.dimensions)
        overview = slide.read_region((0, 0), slide.level_count - 1, slide.level_dimensions[-1]).convert("L")
        side = TILE_PX * factor / slide.level_downsamples[-1]
    box = 0, 0, min(columns * side, overview.width), min(rows * side, overview.height)
    return factor, np.asarray(overview.resize((columns, rows), Image.Resampling.BOX, box)) < SURELY_GLASS_GREY


def _tile_rows(reader_for_thread, factor, wanted, rows, normalise, folder):
    def tile_row(row):
        read = reader_for_thread()
        for column in np.flatnonzero(wanted[row]).tolist():
            if _is_tissue(pixels := read(column, row)):
                name = f"{column * TILE_PX * factor}_{row * TILE_PX * factor}.jpg"
                Image.fromarray(normalise(pixels)).save(folder / name, quality=90)

    folder.mkdir()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(tile_row, rows))


def _is_tissue(pixels):
    shares = np.cumsum(Image.fromarray(pixels).convert("L").histogram()) / TILE_PX**2
    dark, bright = np.searchsorted(shares, [0.01, 0.99])
    return shares[BACKGROUND_GREY - 1] >= 0.5 and bright - dark >= 0.05 * 255

"""Reading and stain normalisation alone, on one thread and without start-up."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from benchmarks.speed import tiling_peers as peers
from benchmarks.speed.harness import Row, compare, warm
from benchmarks.speed.tiling_peers import TILE_PX

TILES = 100
COMPARED_EVERY = 10  # to keep them all would time the memory
MACENKO_TILES = 32
# The format, the peer and the target. pyvips's wheel has no JPEG 2000.
READINGS = (
    ("jpeg", "OpenSlide", 2.5),
    ("jpeg", "pyvips", 1.25),
    ("ycbcr", "OpenSlide", None),
    ("ycbcr", "pyvips", None),
    ("jpeg2000", "OpenSlide", None),
    ("40x", "OpenSlide", 3),
    ("40x", "pyvips", None),
)


def our_reader(path, factor):
    from histoaudit.imaging.resizing import resized
    from histoaudit.imaging.slides import open_slide

    stack, side = ExitStack(), TILE_PX * factor
    slide = stack.enter_context(open_slide(path))

    def read(column, row):
        return resized(slide.read(column * side, row * side, 0, side, side), TILE_PX)

    weakref.finalize(read, stack.close)
    return lambda: read


def reading(reader, path, factor, places):
    """Each turn opens the slide anew, so that no cache holds it."""
    reader(path, factor)()(0, 0)

    def work():
        read = reader(path, factor)()
        return list(itertools.islice(itertools.starmap(read, places), 0, None, COMPARED_EVERY))

    return work


def normalising(normaliser, tiles):
    normalise = normaliser()
    normalise(tiles[0])
    return lambda: [normalise(tile) for tile in tiles]


def our_normaliser():
    from histoaudit.core.recipes import DEFAULT_REFERENCE
    from histoaudit.imaging.macenko import normalise
    from histoaudit.imaging.reference import to_stains

    target = to_stains(DEFAULT_REFERENCE)
    return lambda tile: normalise(tile, target)


def _within(levels):
    def agree(ours, theirs):
        worst = np.abs(np.array(ours, np.int16) - theirs).max()
        assert worst <= levels, worst
        return f"Within {worst} grey level" if worst else "Same pixels"

    return agree


def rows(held_aside) -> Iterator[Row]:
    from benchmarks.speed.slides import FORMATS, slide
    from histoaudit.imaging.filters import rejection
    from histoaudit.imaging.slides import read_header

    def tissue(kind):
        path, factor = slide(kind, TILES, held_aside=held_aside, tissue_share=1), round(0.5 / FORMATS[kind].mpp)
        header, side = read_header(path), TILE_PX * factor
        return path, factor, [place[::-1] for place in np.ndindex(header.height_px // side, header.width_px // side)]

    for kind, peer, target in READINGS:
        path, factor, places = job = tissue(kind)
        ours, theirs = (warm(reading, reader, *job, warm_up=False) for reader in (our_reader, peers.READERS[peer]))
        agree = _within(int(factor > 1 and peer == "pyvips"))  # it rounds after each direction
        yield compare("Read", f"{len(places)} tiles, {FORMATS[kind].title}", ours, peer, theirs, agree, target, 1)

    path, factor, places = tissue("jpeg")
    read = our_reader(path, factor)()
    tiles = [tile for place in places if not rejection(tile := read(*place))][:MACENKO_TILES]
    ours, theirs = (
        warm(normalising, each, tiles, warm_up=False) for each in (our_normaliser, peers.torchstain_normaliser)
    )
    yield compare("Macenko", f"{len(tiles)} tiles", ours, "torchstain", theirs, _within(1), 10, threads=1)

"""Tiles a slide straight into a Parquet file of the user's."""

import os
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from histoaudit.core.errors import SlideError
from histoaudit.core.files import atomic_write
from histoaudit.core.pack_files import PACK_SCHEMA, PackRow, write_pack
from histoaudit.core.places import Address
from histoaudit.core.progress import OnProgress
from histoaudit.core.recipes import StainReference, TileRecipe
from histoaudit.core.results import KEPT
from histoaudit.imaging.resolution import pixel_size
from histoaudit.imaging.slides import Slide, open_slide
from histoaudit.tiling.cutting import Cutter
from histoaudit.tiling.grid import Grid, plan_grid
from histoaudit.tiling.stain_reference import fit_reference

LABELLED_PACK_SCHEMA = PACK_SCHEMA.append(pa.field("label", pa.string()))
FOLDER_PACK_SCHEMA = LABELLED_PACK_SCHEMA.append(pa.field("file", pa.string()))


def export_tiles(
    path: Address,
    table: Path,
    recipe: TileRecipe,
    slide_mpp: float | None,
    annotation: Path | None,
    pool: Executor,
    threads: int,
    on_progress: OnProgress,
) -> Counter[str]:
    """Returns how many tiles were kept, and how many rejected for each reason."""
    counts: Counter[str] = Counter()

    def rows() -> Generator[PackRow]:
        for tile in Cutter(slide, grid, recipe).tiles(pool, threads):
            counts[tile.status] += 1
            on_progress(counts.total(), labels.size)
            if tile.image is not None:
                label = labels[tile.y_level0 // grid.side_level0_px, tile.x_level0 // grid.side_level0_px]
                row = {"x": tile.x_level0, "y": tile.y_level0, "image": tile.image, "label": label}
                number = slide.tile_file_at(tile.x_level0, tile.y_level0) if slide.tile_files else None
                yield row if number is None else row | {"file": _as_text(slide.tile_files[number])}
        if not counts[KEPT]:
            raise SlideError(
                f"has no usable tile ({', '.join(sorted(counts))}). Check that it shows H&E tissue.",
                "no_tiles",
            )

    with opened_on_grid(path, recipe, slide_mpp) as (slide, grid):
        labels = _labels(slide, grid, annotation)
        with atomic_write(table) as file, closing(rows()) as cut:
            facts = {"recipe": recipe.model_dump(mode="json"), "side_level0_px": grid.side_level0_px}
            write_pack(file, cut, FOLDER_PACK_SCHEMA if slide.tile_files else LABELLED_PACK_SCHEMA, **facts)
    return counts


def reference_from(path: Address) -> StainReference:
    with _opened(path) as slide:
        return fit_reference(slide)


@contextmanager
def opened_on_grid(path: Address, recipe: TileRecipe, slide_mpp: float | None) -> Iterator[tuple[Slide, Grid]]:
    with _opened(path) as slide:
        yield slide, plan_grid(slide, pixel_size(slide, slide_mpp), recipe.size_px, recipe.mpp)


@contextmanager
def _opened(path: Address) -> Iterator[Slide]:
    try:
        with open_slide(path) as slide:
            yield slide
    except SlideError as error:
        raise SlideError(f"{path}: {error}", error.reason) from None


def _as_text(file_name: str) -> str:
    """Parquet's text is UTF-8, which a file's name need not be."""
    return os.fsencode(file_name).decode(errors="backslashreplace")


def _labels(slide: Slide, grid: Grid, annotation: Path | None) -> np.ndarray:
    """One label for each row and column of the grid."""
    if annotation is None:
        return np.full((grid.rows, grid.columns), "", object)
    from histoaudit.tiling.outlined import outline_labels  # slow to import

    return outline_labels(slide, grid, annotation)

"""Tiles slides into Parquet files, with no server and no store."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.files import make_output_folder, require_file
from histoaudit.core.progress import Monitor
from histoaudit.core.recipes import Encoding, Stain, TileRecipe
from histoaudit.core.schema import validate
from histoaudit.core.settings import load_settings

PathLike = str | os.PathLike[str]
STEP = "Tiling slides"


@dataclass(frozen=True)
class TiledFile:
    slide: Path
    table: Path
    tiles_by_status: Counter[str]


def tile_slides(
    slides: Sequence[PathLike],
    out: PathLike,
    *,
    size_px: int = 512,
    mpp: float = 0.5,
    slide_mpp: float | None = None,
    stain: Stain = "macenko",
    encoding: Encoding = "jpeg",
    annotation: PathLike | None = None,
    reference: PathLike | None = None,
    monitor: Monitor | None = None,
) -> list[TiledFile]:
    """Write `out/<slide stem>.parquet` for each slide.

    If some slides cannot be used, the others are written and then an InputError names each of them.
    """
    from concurrent.futures import ThreadPoolExecutor

    from histoaudit.tiling.export import export_tiles, reference_from

    paths, folder, monitor = [Path(slide) for slide in slides], Path(out), monitor or Monitor()
    recipe = validate(TileRecipe, {"size_px": size_px, "mpp": mpp, "stain": stain, "encoding": encoding}, "The options")
    _check_arguments(paths, annotation, reference, stain)
    if reference:
        recipe = recipe.model_copy(update={"reference": reference_from(Path(reference))})
    make_output_folder(folder)
    threads = load_settings().threads
    monitor.begin(STEP, len(paths))
    done, failures = [], []
    with ThreadPoolExecutor(threads) as pool:
        for path in paths:
            table, on_progress = folder / f"{path.stem}.parquet", monitor.part(STEP)
            try:
                outlines = Path(annotation) if annotation else None
                counts = export_tiles(path, table, recipe, slide_mpp, outlines, pool, threads, on_progress)
                done.append(TiledFile(path, table, counts))
            except InputError as error:
                failures.append(error)
            on_progress(1, 1)
    if failures:
        finished = f"\nThe other {len(done)} are in {folder}." if done else ""
        raise InputError("\n".join(map(str, failures)) + finished, failures[0].reason)
    return done


def _check_arguments(paths: list[Path], annotation: PathLike | None, reference: PathLike | None, stain: str) -> None:
    for path in [*paths, *(Path(extra) for extra in (annotation, reference) if extra)]:
        require_file(path)
    if annotation and len(paths) > 1:
        raise InputError(
            f"{annotation}: an annotation belongs to one slide. Tile one slide at a time.", "invalid_value"
        )
    if reference and stain != "macenko":
        raise InputError("A reference needs the stain 'macenko'. Remove one of the two options.", "invalid_value")
    by_stem: dict[str, Path] = {}
    for path in paths:
        if (other := by_stem.setdefault(path.stem.casefold(), path)) is not path:
            raise InputError(
                f"{other} and {path} would both be written to {path.stem}.parquet. Tile them into different folders.",
                "repeated_slide",
            )

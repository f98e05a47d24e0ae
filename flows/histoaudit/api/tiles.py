"""Tiles slides into Parquet files, with no server and no store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from histoaudit.api.batches import PathLike, each_file, require_distinct_stems, require_slide
from histoaudit.core.errors import InputError
from histoaudit.core.files import make_output_folder, require_file
from histoaudit.core.places import Address, stem_of
from histoaudit.core.progress import Monitor, OnProgress
from histoaudit.core.recipes import Encoding, Stain, TileRecipe
from histoaudit.core.schema import validate
from histoaudit.core.settings import load_settings


@dataclass(frozen=True)
class TiledFile:
    slide: Address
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

    paths, folder = list(slides), Path(out)
    recipe = validate(TileRecipe, {"size_px": size_px, "mpp": mpp, "stain": stain, "encoding": encoding}, "The options")
    _check_arguments(paths, annotation, reference, stain)
    if reference:
        recipe = recipe.model_copy(update={"reference": reference_from(reference)})
    make_output_folder(folder)
    threads = load_settings().threads

    def tile(path: Address, on_progress: OnProgress) -> TiledFile:
        table, outlines = folder / f"{stem_of(path)}.parquet", Path(annotation) if annotation else None
        return TiledFile(
            path, table, export_tiles(path, table, recipe, slide_mpp, outlines, pool, threads, on_progress)
        )

    with ThreadPoolExecutor(threads) as pool:
        return each_file(paths, tile, folder, "Tiling slides", monitor)


def _check_arguments(paths: list[Address], annotation: PathLike | None, reference: PathLike | None, stain: str) -> None:
    require_distinct_stems(paths, ".parquet")
    if annotation:
        require_file(Path(annotation))
    if reference:
        require_slide(reference)
    if annotation and len(paths) > 1:
        raise InputError(
            f"{annotation}: an annotation belongs to one slide. Tile one slide at a time.", "invalid_value"
        )
    if reference and stain == "none":
        raise InputError("A reference needs the stain 'macenko'. Remove one of the two options.", "invalid_value")

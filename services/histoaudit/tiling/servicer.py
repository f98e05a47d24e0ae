"""TilingService."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import grpc
import numpy as np
import pandas as pd
import pyarrow as pa

from histoaudit.core.errors import InputError
from histoaudit.core.messages import from_field
from histoaudit.core.pack_files import PACK_SCHEMA, PackRow
from histoaudit.core.packs import locator_columns, put_pack
from histoaudit.core.progress import OnProgress
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.slide_copies import DiskBudget, LocalCopy
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import put_table
from histoaudit.core.tile_lists import TILE_VARIANTS
from histoaudit.imaging.codec import encode
from histoaudit.imaging.marks import MARKS
from histoaudit.imaging.resolution import pixel_size
from histoaudit.imaging.slides import open_copy
from histoaudit.tiling.cutting import Cutter
from histoaudit.tiling.grid import plan_grid
from histoaudit.tiling.sources import AllowedSlides, slide_digest
from histoaudit.tiling.stain_reference import fit_reference
from histoaudit.tiling.survey import SlideSurvey, fingerprint
from histoaudit.v1 import tiling_pb2 as pb
from histoaudit.v1 import tiling_pb2_grpc as rpc

TILING = Stage("tiling", version=5)
STAIN_REFERENCE = Stage("stain_reference", version=2)
TILE_PACK_SCHEMA = PACK_SCHEMA.append(pa.field("variant", pa.string()))
PROGRESS_EVERY_TILES = 64


class TilingServicer(Servicer, rpc.TilingServiceServicer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._allowed, self._disk = AllowedSlides(settings), DiskBudget(int(settings.download_gib * 2**30))
        self._pool = ThreadPoolExecutor(settings.threads, "histoaudit-tiling")  # shared, so calls share the cores

    def register(self, server: grpc.Server) -> None:
        rpc.add_TilingServiceServicer_to_server(self, server)

    def TileSlide(self, request: pb.TileSlideRequest, context: grpc.ServicerContext) -> Iterator[pb.TileSlideResponse]:
        return self.answer(context, request.tenant, pb.TileSlideResponse, partial(self.tile_slide, request))

    def tile_slide(self, request: pb.TileSlideRequest, store: Store, on_progress: OnProgress) -> Outcome:
        if request.mark and request.mark not in MARKS:
            raise InputError(f"mark must be empty or one of {', '.join(MARKS)}.", "invalid_value", "mark")
        recipe = from_field(request, "recipe", TileRecipe)
        copy = LocalCopy(self._allowed.find(request.slide.path, store.tenant), self._disk)
        mpp = request.slide.mpp if request.slide.HasField("mpp") else None

        def compute() -> Product:
            with open_copy(copy) as slide:
                grid = plan_grid(slide, pixel_size(slide, mpp), recipe.size_px, recipe.mpp)
                return self._tile(store, digest, Cutter(slide, grid, recipe, request.mark, for_audit=True), on_progress)

        parameters = {"recipe": recipe.model_dump(mode="json"), "slide_mpp": mpp, "mark": request.mark}
        with closing(copy):
            digest = slide_digest(store, copy)
            return TILING.run_once(store, {"slide": digest}, parameters, compute, slide=digest)

    def FitStainReference(
        self, request: pb.FitStainReferenceRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.FitStainReferenceResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            copy = LocalCopy(self._allowed.find(request.slide.path, store.tenant), self._disk)

            def compute() -> Product:
                with open_copy(copy) as slide:
                    return Product({}, fit_reference(slide).model_dump(mode="json"))

            with closing(copy):
                digest = slide_digest(store, copy)
                return STAIN_REFERENCE.run_once(store, {"slide": digest}, {}, compute, slide=digest)

        return self.answer(context, request.tenant, pb.FitStainReferenceResponse, work)

    def _tile(self, store: Store, digest: str, cutter: Cutter, on_progress: OnProgress) -> Product:
        grid, survey = cutter.grid, SlideSurvey()
        positions: list[tuple[int, int, str, bytes]] = []
        pack_rows: list[tuple[int, ...]] = []  # for each position, the row of each variant; -1 if rejected

        def images() -> Generator[PackRow]:
            written = 0
            for tile in cutter.tiles(self._pool, self.settings.threads):
                if len(positions) % PROGRESS_EVERY_TILES == 0:
                    on_progress(len(positions), grid.columns * grid.rows)
                variants = () if tile.image is None else (tile.image, *tile.ink_edits)
                positions.append((tile.x_level0, tile.y_level0, tile.status, tile.stains))
                pack_rows.append(
                    tuple(written + i * bool(tile.ink_edits) if variants else -1 for i in range(len(TILE_VARIANTS)))
                )
                survey.tiles += [tile.survey] if tile.survey else []
                written += len(variants)
                for name, image in zip(TILE_VARIANTS, variants, strict=False):
                    yield {"x": tile.x_level0, "y": tile.y_level0, "image": image, "variant": name}

        with closing(images()) as cut:  # no thread may still read when the slide is closed
            pack, located = put_pack(store, cut, "tile", digest, TILE_PACK_SCHEMA)
        columns = dict(zip(("x", "y", "status", "stains"), map(list, zip(*positions, strict=True)), strict=True))
        ranges = np.vstack([located[locator_columns("tile")[1:]].to_numpy(np.int64), (0, 0, 0)])  # -1 is this last row
        for name, rows in zip(TILE_VARIANTS, np.transpose(pack_rows), strict=True):
            columns |= zip(locator_columns(name)[1:], ranges[rows].T, strict=True)
        objects = {
            "tiles": pack,
            "grid": put_table(store, pd.DataFrame(columns), "tile_grid", digest),
            "thumbnail": store.put(encode(cutter.thumbnail, "jpeg"), "jpg", digest),
            "fingerprint": store.put(fingerprint(cutter.slide, cutter.thumbnail), "grey", digest),
        }
        summary = {
            "width_px": cutter.slide.width_px,
            "height_px": cutter.slide.height_px,
            **{name: getattr(grid, name) for name in ("slide_mpp", "side_level0_px", "columns", "rows")},
            "colour_profile": "not applied" if cutter.slide.has_colour_profile else "none",
            "measures": survey.measures(cutter.slide, grid, cutter.recipe),
        }
        return Product(objects, summary)

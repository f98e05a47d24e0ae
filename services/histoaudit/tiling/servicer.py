"""TilingService."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pandas as pd

from histoaudit.core.messages import from_message
from histoaudit.core.packs import PackRow, put_pack
from histoaudit.core.progress import OnProgress
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import KEPT
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import put_table
from histoaudit.imaging.codec import encode
from histoaudit.imaging.slides import open_slide
from histoaudit.tiling.cutting import Cutter
from histoaudit.tiling.grid import pixel_size, plan_grid
from histoaudit.tiling.sources import allowed_path, slide_digest
from histoaudit.tiling.stain_reference import fit_reference
from histoaudit.v1 import tiling_pb2 as pb
from histoaudit.v1 import tiling_pb2_grpc as rpc

TILING = Stage("tiling", version=1)
STAIN_REFERENCE = Stage("stain_reference", version=1)
PROGRESS_EVERY_TILES = 64


class TilingServicer(Servicer, rpc.TilingServiceServicer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._roots = {Path(root).resolve() for root in settings.slide_roots}
        self._pool = ThreadPoolExecutor(settings.threads, "histoaudit-tiling")  # shared, so calls share the cores

    def register(self, server: grpc.Server) -> None:
        rpc.add_TilingServiceServicer_to_server(self, server)

    def TileSlide(self, request: pb.TileSlideRequest, context: grpc.ServicerContext) -> Iterator[pb.TileSlideResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            recipe = from_message(request.recipe, TileRecipe)
            path = allowed_path(request.slide.path, self._roots)
            mpp = request.slide.mpp if request.slide.HasField("mpp") else None
            digest = slide_digest(store, path)
            return TILING.run_once(
                store,
                {"slide": digest},
                {"recipe": recipe.model_dump(mode="json"), "slide_mpp": mpp},
                lambda: self._tile(store, path, digest, mpp, recipe, on_progress),
                slide=digest,
            )

        return self.answer(context, request.tenant, pb.TileSlideResponse, work)

    def FitStainReference(
        self, request: pb.FitStainReferenceRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.FitStainReferenceResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            path = allowed_path(request.slide.path, self._roots)
            digest = slide_digest(store, path)

            def compute() -> Product:
                with open_slide(path) as slide:
                    return Product({}, fit_reference(slide).model_dump(mode="json"))

            return STAIN_REFERENCE.run_once(store, {"slide": digest}, {}, compute, slide=digest)

        return self.answer(context, request.tenant, pb.FitStainReferenceResponse, work)

    def _tile(
        self,
        store: Store,
        path: Path,
        digest: str,
        mpp: float | None,
        recipe: TileRecipe,
        on_progress: OnProgress,
    ) -> Product:
        positions: list[tuple[int, int, str]] = []

        def kept_tiles() -> Iterator[PackRow]:
            for tile in cutter.tiles(self._pool, self.settings.threads):
                if len(positions) % PROGRESS_EVERY_TILES == 0:
                    on_progress(len(positions), grid.columns * grid.rows)
                positions.append((tile.x_level0, tile.y_level0, tile.status))
                if tile.image is not None:
                    yield {"x": tile.x_level0, "y": tile.y_level0, "image": tile.image}

        with open_slide(path) as slide:
            grid = plan_grid(slide, pixel_size(slide, mpp), recipe.size_px, recipe.mpp)
            cutter = Cutter(slide, grid, recipe)
            pack, locators = put_pack(store, kept_tiles(), "tile", digest)
        table = pd.DataFrame(positions, columns=["x", "y", "status"])
        located = locators.drop(columns="tile_object").set_axis(table.index[table["status"] == KEPT])
        table = table.join(located.reindex(table.index, fill_value=0))
        objects = {
            "tiles": pack,
            "grid": put_table(store, table, "tile_grid", digest),
            "thumbnail": store.put(encode(cutter.thumbnail, "jpeg"), "jpg", digest),
        }
        summary = {
            "width_px": slide.width_px,
            "height_px": slide.height_px,
            "slide_mpp": grid.slide_mpp,
            "side_level0_px": grid.side_level0_px,
            "columns": grid.columns,
            "rows": grid.rows,
        }
        return Product(objects, summary)

"""SegmentationService."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np

from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import require_fine_enough
from histoaudit.core.parallel import map_ahead
from histoaudit.core.progress import OnProgress
from histoaudit.core.results import MASK_AREA_COLUMN
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import MASK_IMAGES, TileList
from histoaudit.imaging.codec import decode, encode
from histoaudit.imaging.macenko import Stains, restained
from histoaudit.imaging.nuclei import Nuclei
from histoaudit.imaging.reference import to_stains
from histoaudit.segmentation.drawn import drawing_from
from histoaudit.segmentation.segmenters import open_segmenter
from histoaudit.v1 import segmentation_pb2 as pb
from histoaudit.v1 import segmentation_pb2_grpc as rpc

SEGMENTATION = Stage("segmentation", version=3)
DRAWING = Stage("drawing", version=2)


class SegmentationServicer(Servicer, rpc.SegmentationServiceServicer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pool = ThreadPoolExecutor(settings.threads, "histoaudit-nuclei")

    def register(self, server: grpc.Server) -> None:
        rpc.add_SegmentationServiceServicer_to_server(self, server)

    def check_ready(self) -> None:
        super().check_ready()
        if self.settings.device.startswith("cuda"):  # otherwise torch need not be installed
            from histoaudit.models.device import find_device

            find_device(self.settings.device)

    def SegmentNuclei(
        self, request: pb.SegmentNucleiRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.SegmentNucleiResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            def compute() -> Product:
                tiles = TileList.read(store, request.tiles)
                images, recipe = tiles.images(), tiles.recipe
                require_fine_enough(recipe.mpp)
                weights = store.get(request.segmenter) if request.segmenter else None
                segmenter = open_segmenter(weights, self.settings)
                reference = to_stains(recipe.reference)
                own_stains = list(tiles.table.get("stains", [b""] * len(tiles)))

                def segment(row: int) -> Nuclei:
                    pixels = decode(images[row])
                    # Normalisation darkens every tile's darkest parts into nuclei, even where there are none.
                    if own_stains[row]:
                        pixels = restained(pixels, reference, Stains.unpacked(own_stains[row]))
                    return segmenter.segment(pixels, recipe.mpp).resized((recipe.size_px, recipe.size_px))

                with closing(map_ahead(self._pool, segment, range(len(tiles)), 2 * self.settings.threads)) as found:
                    return _stored(tiles, found, segmenter.types, on_progress)

            return SEGMENTATION.run_once(store, {"tiles": request.tiles, "segmenter": request.segmenter}, {}, compute)

        return self.answer(context, request.tenant, pb.SegmentNucleiResponse, work)

    def DrawMasks(self, request: pb.DrawMasksRequest, context: grpc.ServicerContext) -> Iterator[pb.DrawMasksResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            def compute() -> Product:
                tiles = TileList.read(store, request.tiles, needs=["side_level0_px", "drawn"])
                # A slide's tiles follow one another, so one drawing at a time is in memory.
                drawing = functools.lru_cache(1)(lambda key: drawing_from(get_table(store, key, "drawn"), tiles.types))
                places = tiles.table[["x", "y", "side_level0_px", "drawn"]].itertuples(index=False)
                shape = (tiles.recipe.size_px, tiles.recipe.size_px)
                found = (drawing(key).painted((x, y, x + side, y + side), shape) for x, y, side, key in places)
                return _stored(tiles, found, tiles.types, on_progress)

            return DRAWING.run_once(store, {"tiles": request.tiles}, {}, compute)

        return self.answer(context, request.tenant, pb.DrawMasksResponse, work)


def _stored(tiles: TileList, found: Iterable[Nuclei], types: Sequence[str], on_progress: OnProgress) -> Product:
    counts: list[int] = []
    areas: list[float] = []

    def images() -> Iterator[list[bytes]]:
        for nuclei in found:
            on_progress(len(counts), len(tiles))
            if len(nuclei) > np.iinfo(np.uint16).max:
                raise InputError("A tile holds over 65,535 nuclei. Use smaller tiles.", "too_large")
            counts.append(len(nuclei))
            areas.append(np.count_nonzero(nuclei.instances) / nuclei.instances.size)
            yield [encode(nuclei.instances.astype(np.uint16), "png"), encode(nuclei.type_map, "png")]

    packs, index = tiles.put_derived(MASK_IMAGES, images())
    return tiles.indexed(packs, index.assign(instances=counts, **{MASK_AREA_COLUMN: areas}), types=list(types))

"""SegmentationService."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from histoaudit.core.parallel import map_ahead
from histoaudit.core.progress import OnProgress
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tile_lists import TileList
from histoaudit.imaging.codec import decode, encode
from histoaudit.imaging.reference import to_stains
from histoaudit.segmentation.watershed import segment_nuclei
from histoaudit.v1 import segmentation_pb2 as pb
from histoaudit.v1 import segmentation_pb2_grpc as rpc

SEGMENTATION = Stage("segmentation", version=1)
PROGRESS_EVERY_TILES = 16


class SegmentationServicer(Servicer, rpc.SegmentationServiceServicer):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pool = ThreadPoolExecutor(settings.threads, "histoaudit-nuclei")

    def register(self, server: grpc.Server) -> None:
        rpc.add_SegmentationServiceServicer_to_server(self, server)

    def SegmentNuclei(
        self, request: pb.SegmentNucleiRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.SegmentNucleiResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            return SEGMENTATION.run_once(
                store,
                {"tiles": request.tiles},
                {"segmenter": "watershed"},
                lambda: self._segment(TileList.read(store, request.tiles), on_progress),
            )

        return self.answer(context, request.tenant, pb.SegmentNucleiResponse, work)

    def _segment(self, tiles: TileList, on_progress: OnProgress) -> Product:
        images, stains = tiles.images(), to_stains(tiles.recipe.reference)

        def segment(row: int) -> bytes:
            if row % PROGRESS_EVERY_TILES == 0:
                on_progress(row, len(tiles))
            return encode(segment_nuclei(decode(images[row]), tiles.recipe.mpp, stains), "png")

        masks = map_ahead(self._pool, segment, range(len(tiles)), 2 * self.settings.threads)
        return tiles.indexed(*tiles.put_derived("mask", masks), segmenter="watershed", typed=False)

"""StatisticsService."""

from collections.abc import Iterator

import grpc

from histoaudit.core.messages import from_message
from histoaudit.core.progress import OnProgress
from histoaudit.core.results import Claim, NucleiGradient
from histoaudit.core.servicer import Servicer
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import TileList
from histoaudit.imaging.codec import decode
from histoaudit.statistics.audit import audit
from histoaudit.statistics.evidence import Evidence
from histoaudit.statistics.overlap import nuclei_gradient
from histoaudit.v1 import statistics_pb2 as pb
from histoaudit.v1 import statistics_pb2_grpc as rpc

AUDIT = Stage("audit", version=1)


class StatisticsServicer(Servicer, rpc.StatisticsServiceServicer):
    def register(self, server: grpc.Server) -> None:
        rpc.add_StatisticsServiceServicer_to_server(self, server)

    def AuditModel(
        self, request: pb.AuditModelRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.AuditModelResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            claim = from_message(request.claim, Claim)
            missing = {each.cohort: each.patients for each in request.missing}

            trained_on = request.trained_on_patients if request.HasField("trained_on_patients") else None

            def compute() -> Product:
                evidence = Evidence(
                    scores=get_table(store, request.scores, "scores"),
                    edits=get_table(store, request.edits, "scores") if request.edits else None,
                    slides=get_table(store, request.slides, "slide_survey") if request.slides else None,
                    missing_patients=missing,
                    trained_on_patients=trained_on,
                    nuclei_gradient=_overlap(store, request.explained_tiles) if request.explained_tiles else None,
                )
                return Product({"audit": store.put_json(audit(claim, evidence))})

            inputs = {name: getattr(request, name) for name in ("scores", "edits", "slides", "explained_tiles")}
            parameters = {"claim": claim.model_dump(mode="json"), "missing": missing, "trained_on": trained_on}
            return AUDIT.run_once(store, inputs, parameters, compute)

        return self.answer(context, request.tenant, pb.AuditModelResponse, work)


def _overlap(store: Store, key: str) -> NucleiGradient:
    tiles = TileList.read(store, key, needs=["patient"])
    saliency, masks = tiles.images("saliency"), tiles.images("mask")
    return nuclei_gradient(tiles.table["patient"], ((decode(saliency[i]), decode(masks[i])) for i in range(len(tiles))))

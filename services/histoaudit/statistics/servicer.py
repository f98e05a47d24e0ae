"""StatisticsService."""

import hashlib
from collections.abc import Iterator
from typing import Any, get_args

import grpc
import pandas as pd

from histoaudit.core.bags import BagList
from histoaudit.core.calls import current_call
from histoaudit.core.errors import InputError
from histoaudit.core.messages import from_field
from histoaudit.core.paper import PaperClaim
from histoaudit.core.progress import OnProgress
from histoaudit.core.results import ATTRIBUTE_COLUMN, Aggregate, Claim, EmbeddingRisk, NucleiEvidence
from histoaudit.core.servicer import Servicer
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.study_result import Comparison
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import TileList
from histoaudit.imaging.codec import decode
from histoaudit.statistics.audit import audit
from histoaudit.statistics.comparison import Contender, compare
from histoaudit.statistics.duplicates import Pairs, alike_pairs
from histoaudit.statistics.embeddings import embedding_risk
from histoaudit.statistics.evidence import SCORE_COLUMNS, Evidence, require_columns
from histoaudit.statistics.overlap import ExplainedTile, overlap_by_type
from histoaudit.statistics.reproduction import reproduce
from histoaudit.study.model_specs import MAX_MODELS
from histoaudit.v1 import statistics_pb2 as pb
from histoaudit.v1 import statistics_pb2_grpc as rpc

COMPARISON = Stage("comparison", version=1)
REPRODUCTION = Stage("reproduction", version=2)
COPIES = Stage("copies", version=1)
AUDIT = Stage("audit", version=9)


class StatisticsServicer(Servicer, rpc.StatisticsServiceServicer):
    def register(self, server: grpc.Server) -> None:
        rpc.add_StatisticsServiceServicer_to_server(self, server)

    def AuditModel(
        self, request: pb.AuditModelRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.AuditModelResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            claim = from_field(request, "claim", Claim)
            missing = {each.cohort: each.patients for each in request.missing}
            source = {field.name: getattr(request.masks, field.name) for field in request.masks.DESCRIPTOR.fields}
            trained_on = request.trained_on_patients if request.HasField("trained_on_patients") else None

            def compute() -> Product:
                slides = get_table(store, request.slides, "slide_survey") if request.slides else None
                evidence = Evidence(
                    scores=get_table(store, request.scores, "scores"),
                    edits=get_table(store, request.edits, "scores") if request.edits else None,
                    slides=slides,
                    alike_slides=None if slides is None else _alike_slides(store, slides),
                    missing_patients=missing,
                    trained_on_patients=trained_on,
                    from_feature_files=request.from_feature_files,
                    embeddings=_embedding_risks(store, request.embeddings, claim) if request.embeddings else (),
                    nuclei=_nuclei(store, request.explained_tiles, source, claim.seed)
                    if request.explained_tiles
                    else None,
                )
                return Product({"audit": store.put_json(audit(claim, evidence))})

            inputs = {
                name: getattr(request, name) for name in ("scores", "edits", "slides", "explained_tiles", "embeddings")
            }
            parameters = {
                "claim": claim.model_dump(mode="json"),
                "missing": missing,
                "trained_on": trained_on,
                "from_feature_files": request.from_feature_files,
                **source,
            }
            return AUDIT.run_once(store, inputs, parameters, compute)

        return self.answer(context, request.tenant, pb.AuditModelResponse, work)

    def CompareModels(
        self, request: pb.CompareModelsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.CompareModelsResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            scores = {each.model: each.scores for each in request.contenders}
            pooling: dict[str, Any] = {each.model: each.aggregate or "median" for each in request.contenders}
            if not 2 <= len(scores) <= MAX_MODELS or not set(pooling.values()) <= set(get_args(Aggregate)):
                raise InputError(
                    f"Name from 2 to {MAX_MODELS} models, each with a known aggregate.", "invalid_value", "contenders"
                )

            def compute() -> Product:
                tables = {name: get_table(store, key, "scores") for name, key in scores.items()}
                for table in tables.values():
                    require_columns(table, list(SCORE_COLUMNS), "scores")
                found = compare({name: Contender(table, pooling[name]) for name, table in tables.items()})
                return Product({"comparison": store.put_json(Comparison(task=request.task, differences=found))})

            return COMPARISON.run_once(store, scores, {"task": request.task, "models": list(pooling.items())}, compute)

        return self.answer(context, request.tenant, pb.CompareModelsResponse, work)

    def ReproducePaper(
        self, request: pb.ReproducePaperRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ReproducePaperResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            claim = from_field(request, "claim", PaperClaim)

            def compute() -> Product:
                task = reproduce(
                    claim,
                    get_table(store, request.scores, "scores"),
                    get_table(store, request.masking, "scores") if request.masking else None,
                    get_table(store, request.subtypes, "subtypes") if request.subtypes else None,
                    self.settings.threads,
                )
                return Product({"task": store.put_json(task)})

            inputs = {name: getattr(request, name) for name in ("scores", "masking", "subtypes")}
            return REPRODUCTION.run_once(store, inputs, claim.model_dump(mode="json"), compute)

        return self.answer(context, request.tenant, pb.ReproducePaperResponse, work)


def _alike_slides(store: Store, slides: pd.DataFrame) -> Pairs | None:
    """The search compares all pairs, so the audits of the same slides share one."""
    if "fingerprint" not in slides:
        return None
    digest = hashlib.sha256()
    for fingerprint in slides["fingerprint"]:
        digest.update(fingerprint)
    inputs = {"fingerprints": digest.hexdigest()}
    found = COPIES.run_once(store, inputs, {}, lambda: Product({}, {"pairs": alike_pairs(slides)}))
    return [(first, second) for first, second in found.manifest.summary["pairs"]]


def _nuclei(store: Store, key: str, source: dict[str, str], seed: int) -> NucleiEvidence:
    tiles = TileList.read(store, key, needs=["patient"])
    own, saliency, types = (tiles.images(name) for name in ("tile", "saliency", "types"))
    random = tiles.images("random_saliency") if "random_saliency_object" in tiles.table else None

    def explained() -> Iterator[ExplainedTile]:
        for row in range(len(tiles)):
            current_call().raise_if_ended()
            yield ExplainedTile(
                decode(own[row]), decode(saliency[row]), decode(random[row]) if random else None, decode(types[row])
            )

    overlap, flat_maps = overlap_by_type(tiles.table["patient"], explained(), tiles.types, seed)
    return NucleiEvidence(
        **source, types=tiles.types, tiles=len(tiles) - flat_maps, flat_maps=flat_maps, overlap=overlap, masking=[]
    )


def _embedding_risks(store: Store, key: str, claim: Claim) -> list[EmbeddingRisk]:
    names = (*claim.attributes, *claim.explains)
    bags = BagList.read(store, key, ["patient", "label", *(ATTRIBUTE_COLUMN + name for name in names)])
    groups, means = bags.means()
    return [embedding_risk(name, groups, means, claim.seed) for name in names]

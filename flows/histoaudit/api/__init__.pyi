from histoaudit.api.checking import check_study
from histoaudit.api.labels import label_mutations
from histoaudit.api.nuclei import evaluate_segmenter, segment_nuclei, train_segmenter
from histoaudit.api.predicting import PredictedFile, predict
from histoaudit.api.regions import propose_regions
from histoaudit.api.registry import list_models, register_model
from histoaudit.api.scores import audit_scores
from histoaudit.api.serving_models import export_model
from histoaudit.api.studies import Run, run_study
from histoaudit.api.templates import init_study
from histoaudit.api.tiles import TiledFile, tile_slides
from histoaudit.api.viewing import export_geojson, view_run
from histoaudit.core.errors import HistoauditError, InputError

__all__ = [
    "HistoauditError",
    "InputError",
    "PredictedFile",
    "Run",
    "TiledFile",
    "audit_scores",
    "check_study",
    "evaluate_segmenter",
    "export_geojson",
    "export_model",
    "init_study",
    "label_mutations",
    "list_models",
    "predict",
    "propose_regions",
    "register_model",
    "run_study",
    "segment_nuclei",
    "tile_slides",
    "train_segmenter",
    "view_run",
]

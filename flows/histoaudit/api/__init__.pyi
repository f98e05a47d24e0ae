from .checking import check_study
from .errors import HistoauditError, InputError
from .housekeeping import forget_run, gc, list_runs, verify_store
from .labels import label_mutations
from .nuclei import evaluate_segmenter, segment_nuclei, train_segmenter
from .predicting import PredictedFile, predict
from .regions import propose_regions
from .registry import list_models, register_model, remove_model
from .scores import audit_scores
from .serving_models import export_model
from .studies import Run, run_study
from .templates import init_study
from .tiles import TiledFile, tile_slides
from .viewing import export_geojson, view_run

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
    "forget_run",
    "gc",
    "init_study",
    "label_mutations",
    "list_models",
    "list_runs",
    "predict",
    "propose_regions",
    "register_model",
    "remove_model",
    "run_study",
    "segment_nuclei",
    "tile_slides",
    "train_segmenter",
    "verify_store",
    "view_run",
]

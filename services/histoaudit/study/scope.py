"""Reads a new slide's outlines as the study of a registered model read its own."""

from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.study_result import Predictor
from histoaudit.study.annotation_spec import AnnotationSpec
from histoaudit.study.annotations import Origin, read_outlines
from histoaudit.study.outlines import Outlines
from histoaudit.study.spec import StudySpec
from histoaudit.study.text import folded, listed


def with_annotations(predictor: Predictor, study: StudySpec) -> Predictor:
    """The classes that tasks name become known ones, since the tasks are not kept."""
    if not predictor.within:
        return predictor
    spec = study.annotations
    named = {folded(name): name for task in study.tasks.values() for name in task.outline_classes}
    fields = spec.model_dump(mode="json")
    fields["classes"] |= {name: [] for name in named.values() if not spec.knows(name)}
    return predictor.model_copy(update={"annotations": fields})


def outlines_for(predictor: Predictor, path: Path, origin_px: Origin = lambda: (0, 0)) -> Outlines:
    spec, within = AnnotationSpec.model_validate(predictor.annotations), str(predictor.within)
    outlines = read_outlines(path, origin_px, spec)
    if not outlines.find(within):
        raise InputError(
            f"{path}: has no outlines of class '{within}' (found {listed(outlines.areas)}). Rename them.",
            "unknown_class",
        )
    if unknown := [name for name in outlines.areas if not spec.knows(name) and folded(name) != folded(within)]:
        raise InputError(
            f"{path}: has outlines of {listed(unknown)}, to which the model's study gives no meaning. They may be "
            f"{within} or holes in it, so rename or remove them.",
            "unmapped_class",
        )
    return outlines

"""Reads all of a study's annotations, and makes sure that it gives each of their classes a meaning."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from histoaudit.core.errors import SlideError
from histoaudit.study.annotation_spec import UNCLASSIFIED, AnnotationSpec
from histoaudit.study.annotations import read_outlines
from histoaudit.study.outlines import Outlines
from histoaudit.study.problems import Problems
from histoaudit.study.text import folded


def outlines_of_slide(annotation: str, slide_path: str, spec: AnnotationSpec | None = None) -> Outlines:
    def origin_px() -> tuple[int, int]:
        from histoaudit.imaging.slides import read_header

        try:
            return read_header(slide_path).origin_px
        except SlideError:
            return 0, 0  # the slide is left out later, with its cause

    return read_outlines(Path(annotation), origin_px, spec)


def read_annotations(slides: pd.DataFrame, spec: AnnotationSpec, problems: Problems) -> dict[str, Outlines]:
    """By the annotation's path."""
    outlines = {}
    for slide, path in (
        slides[slides["annotation"] != ""].drop_duplicates("annotation")[["path", "annotation"]].to_numpy()
    ):
        with problems.noted():
            outlines[path] = outlines_of_slide(path, slide, spec)
    return outlines


def note_unmapped(
    outlines: Mapping[str, Outlines], named: Iterable[str], spec: AnnotationSpec, problems: Problems
) -> None:
    """It may be the tumour under another spelling, or a hole in it, and either would give tiles wrong labels."""
    known, files = set(map(folded, named)), defaultdict(list)
    for path, drawn in outlines.items():
        for name in drawn.areas:
            if folded(name) not in known and not spec.knows(name):
                files[name].append(path)
    for name, paths in sorted(files.items()):
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        problems.add(
            f"{paths[0]}{others}: outlines of class '{name}', which no task names. Say what they are under "
            "'annotations' in the study: another name in 'classes', 'holes', 'unlabelled' or 'ignore'.",
            "unmapped_class",
        )


def outline_notes(outlines: Mapping[str, Outlines]) -> list[str]:
    counts = {
        "Self-crossing outlines that were repaired": sum(each.repaired for each in outlines.values()),
        "Points, lines and rulers, which enclose no tile": sum(each.without_area for each in outlines.values()),
        "Annotations with outlines of no class, under which no tile counts as outside": sum(
            UNCLASSIFIED in each.areas for each in outlines.values()
        ),
    }
    return [f"{what}: {count}." for what, count in counts.items() if count]

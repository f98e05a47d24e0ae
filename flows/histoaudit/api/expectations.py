"""Puts a study's segmenter and masks in the store, and checks the nucleus types that it names, before long work."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from histoaudit.api.segmenters import describe, segmenter_weights
from histoaudit.core.errors import InputError, SlideError, said_of
from histoaudit.core.files import file_sha256
from histoaudit.core.nuclei import MAX_TYPES, NUCLEI, Expectation, FeatureSource, type_names, type_number
from histoaudit.core.stages import Manifest, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import put_table
from histoaudit.study.cohort import FILE_COLUMN
from histoaudit.study.loading import Study
from histoaudit.study.spec import TaskSpec

DRAWN = Stage("drawn", version=2)
TUMOUR_WORDS = ("tumour", "tumor", "neoplastic")


def stage_expectations(store: Store, study: Study) -> dict[str, Expectation]:
    """By task."""
    spec = study.spec
    with said_of(f"{study.path}, nuclei"):
        numbered = type_names(spec.nuclei.types)
        if spec.nuclei.column:
            nuclei = _drawn_source(store, study, spec.nuclei.column, NUCLEI, numbered)
        elif weights := segmenter_weights(spec.nuclei.model, numbered, study.path):
            nuclei = describe(weights).model_copy(update={"segmenter": store.put(weights, "safetensors")})
        else:
            nuclei = FeatureSource()
        usual = next((name for name in nuclei.types if name.casefold() in TUMOUR_WORDS), "")
        nuclei = nuclei.model_copy(update={"tumour": _type_called(spec.nuclei.tumour or usual, nuclei)})
        always_masked = ["", nuclei.tumour, *(_type_called(name, nuclei) for name in spec.nuclei.mask)]

    def expectation(task: TaskSpec) -> Expectation:
        if column := task.mask_column:
            return Expectation(source=_drawn_source(store, study, column, column, None), masked_types=("",))
        relied_on = _type_called(task.nucleus_type or "", nuclei)
        masked = tuple(dict.fromkeys([*always_masked, relied_on]))
        return Expectation(source=nuclei, relied_on_type=relied_on, masked_types=masked)

    expectations = {}
    for name, task in spec.tasks.items():
        with said_of(f"{study.path}, task '{name}'"):
            expectations[name] = expectation(task)
    return expectations


def _type_called(typed: str, nuclei: FeatureSource) -> str:
    """As the source spells it. Empty stands for all nuclei."""
    own_name = typed.casefold() in (name.casefold() for name in nuclei.types)
    if not typed or (typed.casefold() == "all" and not own_name):
        return ""
    if typed.casefold() in TUMOUR_WORDS and nuclei.types and not own_name:
        if not nuclei.tumour:
            raise InputError(
                f"None of the types {', '.join(nuclei.types)} is known to be tumour. "
                "Name it as 'tumour' under 'nuclei'.",
                "unknown_type",
            )
        return nuclei.tumour
    return nuclei.types[type_number(typed, nuclei.types) - 1]


def _drawn_source(
    store: Store, study: Study, column: str, subject: str, numbered: Sequence[str] | None
) -> FeatureSource:
    staged = {
        slide: manifest
        for slide, path, file in study.slides[["slide", "path", FILE_COLUMN + column]].itertuples(index=False)
        if file and (manifest := _stage_file(store, path, Path(file), numbered))
    }
    found = {name.casefold(): name for manifest in staged.values() for name in manifest.summary["types"]}
    if len(found) > MAX_TYPES:
        raise InputError(f"The files in '{column}' have {len(found)} classes; the limit is {MAX_TYPES}.", "too_large")
    return FeatureSource(
        subject=subject,
        origin=f"the files in column '{column}'",
        types=tuple(found[name] for name in sorted(found)),
        drawn={slide: manifest.objects["drawn"] for slide, manifest in staged.items()},
    )


def _stage_file(store: Store, slide_path: str, path: Path, numbered: Sequence[str] | None) -> Manifest | None:
    from histoaudit.imaging.slides import read_header
    from histoaudit.segmentation.drawn import drawn_table
    from histoaudit.study.shape_files import SlideFacts

    try:
        slide = read_header(slide_path)
    except SlideError:
        return None  # tiling excludes the slide, and says why
    facts = SlideFacts(slide.width_px, slide.height_px, slide.objective_power, slide.origin_px)

    def compute() -> Product:
        table = drawn_table(path, facts, numbered)
        types = sorted(set(table.get("type", ())) - {""})
        return Product({"drawn": put_table(store, table, "drawn")}, {"types": types})

    parameters = {**asdict(facts), "suffix": path.suffix.lower(), "types": numbered}
    digest = file_sha256(path)
    return DRAWN.run_once(store, {"file": digest}, parameters, compute, slide=digest).manifest

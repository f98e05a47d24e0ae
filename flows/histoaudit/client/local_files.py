"""Which of this machine's files make up a slide or a study. Nothing that a study does not name is sent."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from histoaudit.core.errors import InputError, said_of
from histoaudit.core.files import require_file
from histoaudit.core.places import Address, is_remote
from histoaudit.core.slide_files import SlideFiles, find_slide
from histoaudit.study.bad_rows import without_bad_rows
from histoaudit.study.cohort import SLIDE_COLUMNS, locate, rows_to_filter
from histoaudit.study.filters import apply_filters
from histoaudit.study.model_specs import BagSpec, GivenSpec
from histoaudit.study.problems import Problems
from histoaudit.study.spec import StudySpec
from histoaudit.study.study_file import cards_named_in, read_study_file
from histoaudit.study.study_joins import joined
from histoaudit.study.tables import Table, read_table

MODEL_FILE_KEYS = ("file", "weights", "closed", "trained_on", "scores")
ENCODER_FILES = ("*config.json", "model*.safetensors*", "pytorch_model.bin")


def slide_files(address: Address) -> dict[str, Path]:
    """By their names beside the slide. The first is the one to open."""
    with said_of(str(address)):
        if is_remote(address):
            raise InputError("the gateway takes no addresses. Download it, or name it in the archive.", "remote_file")
        if (found := find_slide(address)).kind == "tiles":
            raise InputError("is a folder of tiles, not a slide. Name a slide.", "not_a_slide")
    return _parts(found, Path(os.path.abspath(address)))  # noqa: PTH100


def study_files(path: Path) -> tuple[str, dict[str, Path]]:
    """The study file's name, and every file by its name. The gateway reports what is wrong or missing."""
    require_file(path)
    gathered, study = _Gathered(), _Named(Path(os.path.abspath(path)).as_posix(), path.absolute())  # noqa: PTH100
    gathered.files[study.name] = study.path
    with suppress(InputError):
        for card in cards_named_in(study.path):
            gathered.file(card, study)
        spec = read_study_file(study.path)
        _gather_models(gathered, spec, study)
        _gather_cohort(gathered, spec, study)
    root = "/" if gathered.has_absolute else posixpath.commonpath(list(map(posixpath.dirname, gathered.files)))
    files = {posixpath.relpath(name, root): file for name, file in gathered.files.items()}
    return posixpath.relpath(study.name, root), files


@dataclass(frozen=True)
class _Named:
    name: str  # absolute, with no link followed: the gateway sees only what the study says
    path: Path


class _Gathered:
    def __init__(self) -> None:
        self.files: dict[str, Path] = {}
        self.has_absolute = False

    def file(self, typed: str, named_in: _Named) -> _Named:
        if (found := self._located(typed, named_in)).path.is_file():
            self.files[found.name] = found.path
            if found.name.lower().endswith(".onnx") and (weights := Path(f"{found.path}.data")).is_file():
                self.files[f"{found.name}.data"] = weights  # where torch's exporter puts them
        return found

    def slide(self, typed: str, named_in: _Named) -> None:
        found = self._located(typed, named_in)
        with suppress(InputError):
            parts = _parts(find_slide(found.path), found.path.with_name(posixpath.basename(found.name)), found.path)
            self.files |= {posixpath.join(posixpath.dirname(found.name), name): each for name, each in parts.items()}

    def encoder(self, typed: str, named_in: _Named) -> None:
        found = self._located(typed, named_in)
        self.files |= {f"{found.name}/{each.name}": each for kind in ENCODER_FILES for each in found.path.glob(kind)}

    def _located(self, typed: str, named_in: _Named) -> _Named:
        self.has_absolute |= (plain := typed.replace("\\", "/")).startswith("/")
        name = posixpath.normpath(posixpath.join(posixpath.dirname(named_in.name), plain))
        return _Named(name, locate(typed, named_in.path))


def _parts(found: SlideFiles, called: Path, real: Path | None = None) -> dict[str, Path]:
    """A link's target goes under the link's name."""
    real, paths = real or called.resolve(), [Path(part.address) for part in found.parts]
    if real.is_dir():
        return {f"{called.name}/{path.name}": path for path in paths}
    return {called.name: real} | {path.relative_to(real.parent).as_posix(): path for path in paths if path != real}


def _gather_models(gathered: _Gathered, spec: StudySpec, study: _Named) -> None:
    heads = [model.head for model in spec.models if isinstance(model, BagSpec) and isinstance(model.head, GivenSpec)]
    named = [getattr(model, key, None) for model in (*spec.models, *heads) for key in MODEL_FILE_KEYS]
    for typed in filter(None, (*named, spec.nuclei.model)):
        gathered.file(typed, study)
    for typed in spec.stain_references:
        gathered.slide(typed, study)
    for model in spec.models:
        if isinstance(model, BagSpec) and model.encoder:
            gathered.encoder(model.encoder, study)


def _gather_cohort(gathered: _Gathered, spec: StudySpec, study: _Named) -> None:
    slides, joins = gathered.file(spec.slides, study), [gathered.file(join.table, study) for join in spec.join]
    if spec.regions:
        gathered.file(spec.regions, study)
    table = read_table(slides.path, SLIDE_COLUMNS)
    for join, file in zip(spec.join, joins, strict=True):
        table, _ = joined(table, file.path, join)
    rows = _kept_rows(table, spec)
    for typed in filter(None, table.column("slide").loc[rows]):
        gathered.slide(typed, slides)
    features = [model.features for model in spec.models if isinstance(model, BagSpec)]
    masks = [task.mask_column for task in spec.tasks.values()]
    for column in filter(None, {"annotation", spec.nuclei.column, *masks, *features}):
        for typed in filter(None, table.optional(column).loc[rows]):
            gathered.file(typed, slides)


def _kept_rows(table: Table, spec: StudySpec) -> list[int]:
    """Only a slide that the filters are known to keep leaves this machine. The gateway names what is wrong."""
    kept = without_bad_rows(table, lambda rows: apply_filters(rows_to_filter(rows), spec.filters)[0], Problems())
    return [] if kept is None else list(kept.index)

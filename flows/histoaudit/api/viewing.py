"""Shows a finished run in a browser, and exports its layers. Neither needs Prefect."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from histoaudit.api.batches import PathLike
from histoaudit.api.run_keeping import OWN_STORE
from histoaudit.core.atlas import read_atlas
from histoaudit.core.errors import InputError
from histoaudit.core.files import atomic_write, make_output_folder
from histoaudit.core.progress import Monitor
from histoaudit.core.settings import Settings, load_settings
from histoaudit.core.store import Store
from histoaudit.study.text import folded, listed

if TYPE_CHECKING:
    from histoaudit.viewer.finished_run import FinishedRun

STEP = "Exporting slides"


@contextmanager
def view_run(folder: PathLike, *, port: int = 0, trust_code: bool = False) -> Iterator[str]:
    """Serve the viewer on loopback until the block ends. Yields its address, which is a secret."""
    from histoaudit.api.services import connect
    from histoaudit.viewer.server import serving

    run, settings = open_run(Path(folder), trust_code)
    with connect(settings) as client, serving(run, client, port) as address:
        yield address


def export_geojson(
    folder: PathLike,
    out: PathLike,
    *,
    slides: Sequence[str] = (),
    task: str | None = None,
    model: str | None = None,
    nuclei: bool = False,
    trust_code: bool = False,
    monitor: Monitor | None = None,
) -> list[Path]:
    """Write each chosen slide's heatmaps, and its nuclei if asked, as QuPath GeoJSON. By default all are chosen."""
    from histoaudit.api.services import connect
    from histoaudit.viewer import exports
    from histoaudit.viewer.layers import Layers

    (run, settings), monitor = open_run(Path(folder), trust_code), monitor or Monitor()
    audits, numbers = audits_named(run, task, model), _slides(run, slides)
    make_output_folder(Path(out))
    written: dict[str, Path] = {}

    def write(name: str, parts: Iterable[bytes]) -> None:
        if name not in written:  # tasks share their nuclei
            with atomic_write(written.setdefault(name, Path(out) / name)) as file:
                file.writelines(parts)

    monitor.begin(STEP, len(numbers) * len(audits))
    absent = ""
    with connect(settings) as client:
        for audit in audits:
            for slide in (each for each in numbers if slides or run.has_tiles(audit, each)):
                layers = Layers(run, client, audit, slide)
                write(layers.heatmap_file, exports.heatmap_geojson(layers))
                if nuclei and layers.why_no_nuclei:
                    absent = f"{layers.slide.row['slide']}: has no nuclei to export. {layers.why_no_nuclei}"
                elif nuclei:
                    write(exports.nuclei_file(layers), exports.nuclei_geojson(layers))
                monitor.advance(STEP, 1)
    if absent:
        raise InputError(f"{absent} The other {len(written)} files are in {out}.", "no_nuclei")
    return list(written.values())


def open_run(folder: Path, trust_code: bool = False) -> tuple[FinishedRun, Settings]:
    from histoaudit.viewer.finished_run import FinishedRun

    atlas, settings = read_atlas(folder), load_settings()
    if (tenant := atlas.plan.partition("/")[0]) != settings.tenant:
        raise InputError(
            f"{folder}: was run for the tenant '{tenant}', not '{settings.tenant}'. Set HISTOAUDIT_TENANT={tenant}, or "
            "run the study again for this one.",
            "no_store",
        )
    own = folder / OWN_STORE
    place = settings.store if settings.store and not (own / atlas.plan).exists() else str(own)
    store = Store.open(settings := settings.model_copy(update={"store": place, "slide_roots": ()}))
    if not store.exists(atlas.plan):
        raise InputError(
            f"{folder}: its run is not in the store {place}. Set HISTOAUDIT_STORE as it was for the run "
            "or, if gc has removed it, run the study again.",
            "no_store",
        )
    run = FinishedRun(store, atlas, settings.trusted_code, trust_code)
    return run, settings.model_copy(update={"trusted_code": run.trusted_code})


def audits_named(run: FinishedRun, task: str | None, model: str | None) -> list[int]:
    audits = run.result.audits
    chosen = [
        number
        for number, audit in enumerate(audits)
        if folded(task or audit.task) == folded(audit.task) and folded(model or audit.model) == folded(audit.model)
    ]
    if not chosen:
        tasks, models = (dict.fromkeys(getattr(audit, name) for audit in audits) for name in ("task", "model"))
        raise InputError(
            f"The run has the tasks {listed(tasks)} and the models {listed(models)}. Name one of those.",
            "unknown_audit",
        )
    return chosen


def _slides(run: FinishedRun, typed: Sequence[str]) -> list[int]:
    """A slide is named as in the slide table, or by its file's name with or without the ending."""
    names = [{name, Path(path).name, Path(path).stem} for name, path in run.slides[["slide", "path"]].to_numpy()]
    if unknown := [name for name in typed if not any(name in each for each in names)]:
        known = listed(run.slides["slide"], 3)
        raise InputError(f"The run has no usable slide {listed(unknown)}. It has {known}.", "unknown_slide")
    return [number for number, each in enumerate(names) if not typed or each.intersection(typed)]

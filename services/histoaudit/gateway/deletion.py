"""Deletes a slide, or an operation. What leads to the rest goes last, so that a deletion can be repeated."""

from collections.abc import Collection

from histoaudit.core.errors import RefusedError
from histoaudit.core.flow_runs import FlowRuns
from histoaudit.core.garbage import erase_shared, unfinished_work
from histoaudit.core.operations import STARTED_FOLDER, Started, StoredOperation, Use
from histoaudit.core.slide_files import KnownDigest
from histoaudit.core.stages import Manifest
from histoaudit.core.store import Store
from histoaudit.core.uploads import upload_key
from histoaudit.v1.gateway_pb2 import DeleteSlideResponse

OF_SEVERAL_SLIDES = ("ValidateStudy", "StartStudy")


def delete_operation(operation: StoredOperation, flow_runs: FlowRuns) -> int:
    """Its flow run goes too, or a new request with its id would be taken for a retry."""
    store, started = operation.store, operation.started()
    if started and started.method == "StartStudy":
        _require_no_overlap(operation)
        store.delete(operation.key("candidates"))  # or a model could be registered while its weights go
        erase_shared(store, operation)
    if run := operation.flow_run():
        flow_runs.delete(run)
    count = store.delete_folder(operation.name) + store.exists(operation.started_key)
    store.delete(operation.started_key)
    return count


def _require_no_overlap(operation: StoredOperation) -> None:
    """What was written since an unfinished run began may be that run's, and would stay without a word."""
    ended_at = operation.store.written_at(operation.key("ending")) or 0
    for key, began_at in unfinished_work(operation.store).items():
        if began_at <= ended_at:
            other = f"operations/{operation.store.digest_in(key)}" if f"/{STARTED_FOLDER}/" in key else "A local run"
            raise RefusedError(
                f"{other} began before this study ended, and may share its work. Wait for it or cancel it; a local "
                "run can be forgotten with 'histoaudit runs forget'.",
                "study_in_use",
                "name",
            )


def delete_slide(store: Store, sources: Collection[str], is_archived: bool, flow_runs: FlowRuns) -> DeleteSlideResponse:
    digests = set[str]().union(*(_noted(store, source, "tiled") for source in sources))
    others = _other_sources(store, sources, is_archived)
    everything = [*others, *sorted(digests - {*sources}), *sources]
    operations = _operations_using(store, everything)
    if running := [each.name for each, started in operations.items() if started and not each.ending()]:
        raise RefusedError(f"{running[0]} is using the slide. Cancel it or wait for it.", "slide_in_use", "slide")
    response = DeleteSlideResponse()
    for source in everything:  # so that no new request can name it
        response.deleted_objects += store.exists(key := upload_key(store, source))
        store.delete(key)
    for operation, started in operations.items():
        if started and started.method in OF_SEVERAL_SLIDES:
            response.kept_operations.append(operation.name)
        else:
            response.deleted_objects += delete_operation(operation, flow_runs)
            response.deleted_operations.extend([operation.name] if started else [])
    for key in store.keys("digests") if is_archived or others else ():
        if (known := store.find_intact(key, KnownDigest)) is None or known.sha256 in everything:
            store.delete(key)
            response.deleted_objects += 1
    response.deleted_objects += sum(_delete_derived(store, digest) for digest in everything)
    return response


def _noted(store: Store, source: str, folder: str) -> set[str]:
    return set(map(store.digest_in, store.keys(f"slides/{source}/{folder}")))


def _other_sources(store: Store, sources: Collection[str], is_archived: bool) -> list[str]:
    """The slide's other files, and its names in the archive. A file that two slides share stands for neither."""
    tiled = [_noted(store, source, "tiled") for source in sources]
    slides = {*sources}.union(*(each for each in tiled if is_archived or len(each) == 1))
    found = set[str]().union(*(_noted(store, slide, "sources") for slide in slides)) - slides
    return sorted(each for each in found if _noted(store, each, "tiled") <= slides)


def _operations_using(store: Store, sources: Collection[str]) -> dict[StoredOperation, Started | None]:
    uses = [store.get_json(key, Use) for source in sources for key in store.keys(f"slides/{source}/uses")]
    requests = {(use.operation, use.request) for use in uses}
    operations = (StoredOperation(store, used) for used in sorted({use.operation for use in uses}))
    found = {each: each.started() for each in operations}
    return {each: started for each, started in found.items() if not started or (each.id, started.request) in requests}


def _delete_derived(store: Store, digest: str) -> int:
    """A stage keeps its manifest under the slide, but may keep its objects with the shared ones."""
    manifests = filter(None, (store.find_intact(key, Manifest) for key in store.keys(f"slides/{digest}/manifests")))
    shared = {key for each in manifests for key in each.objects.values() if not store.slide_of(key)}
    for key in shared:
        store.delete(key)
    return len(shared) + store.delete_folder(f"slides/{digest}")

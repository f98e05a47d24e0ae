"""Hands a registered model to TorchServe."""

from pathlib import Path

from histoaudit.api.batches import PathLike
from histoaudit.api.registry import open_registry
from histoaudit.core.files import make_output_folder
from histoaudit.core.repair import using_model


def export_model(name: str, out: PathLike) -> Path:
    """Add the model's archive to `out`, a folder for TorchServe to run in, and return the archive's path."""
    registry, folder = open_registry(), Path(out)
    model = registry.get(name)
    from histoaudit.inference.torchserve.archive import write_archive
    from histoaudit.inference.torchserve.folder import MODELS_FOLDER, write_configuration

    make_output_folder(folder)
    with using_model(registry.store, model):
        archive = write_archive(registry.store, model, folder / MODELS_FOLDER)
    write_configuration(folder)
    return archive

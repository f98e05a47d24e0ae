"""Writes a registered model as a TorchServe archive."""

import json
import zipfile
from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.files import atomic_write
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.stages import Manifest
from histoaudit.core.store import Store
from histoaudit.inference.torchserve.contract import CONTENTS_FILE, STORE_FOLDER, Contents
from histoaudit.inference.torchserve.handler import name_of

HANDLER_FILE = "handler.py"
HANDLER = "from histoaudit.inference.torchserve.handler import handle\n"


def write_archive(store: Store, model: RegisteredModel, folder: Path) -> Path:
    """It holds the networks and nothing of the audit. Models that share an encoder share an archive."""
    if model.predictor.tiles is None:
        raise InputError(
            f"'{model.name}' scores feature files, so it has no network for TorchServe to run. Use it as it is.",
            "not_exportable",
        )
    if model.predictor.bags:
        contents = Contents(tenant=store.tenant, encoder=model.predictor.bags.encoder)
    else:
        contents = Contents(tenant=store.tenant, models=tuple(model.models), code_sha256=model.code_sha256)
    name, manifests = name_of(store, contents), contents.models or (contents.encoder,)
    keys = {key for each in manifests for key in (each, *store.get_json(each, Manifest).objects.values())}
    described = {"runtime": "python", "model": {"modelName": name, "modelVersion": "1", "handler": HANDLER_FILE}}
    with atomic_write(path := folder / f"{name}.mar") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps(described))
        archive.writestr(HANDLER_FILE, HANDLER)
        archive.writestr(CONTENTS_FILE, contents.model_dump_json())
        for key in sorted(keys):
            archive.writestr(f"{STORE_FOLDER}/{key}", store.get(key))
    return path

"""The folder that TorchServe runs in: its configuration, its archives, and the keys that it writes there."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from histoaudit.core.addresses import is_local
from histoaudit.core.errors import InputError, UnavailableError
from histoaudit.core.files import write_atomically

CONFIGURATION_FILE, KEY_FILE, MODELS_FOLDER = "config.properties", "key_file.json", "models"
CONFIGURATION = {
    "model_store": MODELS_FOLDER,
    "load_models": "all",
    "grpc_inference_address": "127.0.0.1",
    "grpc_inference_port": "7070",
    "grpc_management_address": "127.0.0.1",
    "grpc_management_port": "7071",
    "inference_address": "http://127.0.0.1:8080",
    "management_address": "http://127.0.0.1:8081",
    "metrics_address": "http://127.0.0.1:8082",
    "default_workers_per_model": "1",
    "default_response_timeout": "600",
    "max_request_size": str(2**27),  # the largest tile or region, with its mask
    "allowed_urls": "file://.*",
    "disable_system_metrics": "true",
}


@dataclass(frozen=True)
class Addresses:
    inference: str  # gRPC
    management: str  # HTTP, where keys are renewed


@dataclass(frozen=True)
class Keys:
    inference: str
    renewal: str  # never expires


def write_configuration(folder: Path) -> None:
    """One that is there already is the user's, and stays."""
    if not (path := folder / CONFIGURATION_FILE).exists():
        write_atomically(path, "".join(f"{key}={value}\n" for key, value in CONFIGURATION.items()).encode())


def read_addresses(folder: Path) -> Addresses:
    path = folder / CONFIGURATION_FILE
    try:
        found = dict(re.findall(r"(?m)^\s*(\w+)\s*[=:]\s*(\S+)", path.read_text("latin-1").replace("\\:", ":")))
        inference = f"{found['grpc_inference_address']}:{found['grpc_inference_port']}"
        management = found["management_address"].removeprefix("http://")
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Set HISTOAUDIT_TORCHSERVE to the folder that "
            "'histoaudit models export' wrote.",
            "bad_torchserve",
        ) from None
    except KeyError as key:
        raise InputError(f"{path}: does not state {key}. Add it.", "bad_torchserve") from None
    for address in (inference, management):
        if not is_local(address):
            raise InputError(
                f"{path}: {address} is not a plain loopback port. Tiles and keys travel to TorchServe "
                "unencrypted, so it must listen on this machine only.",
                "bad_torchserve",
            )
    return Addresses(inference, management)


def read_keys(folder: Path) -> Keys:
    """Anew for each call: a restart changes them, and so does any other process that renews them."""
    try:
        keys = json.loads((folder / KEY_FILE).read_bytes())
        return Keys(keys["inference"]["key"], keys["API"]["key"])
    except OSError, ValueError, KeyError, TypeError:
        raise UnavailableError(
            f"TorchServe's {KEY_FILE} cannot be read. Start TorchServe in the folder that HISTOAUDIT_TORCHSERVE names, "
            "as the same user and with its tokens on.",
            "torchserve_unavailable",
        ) from None

"""What the inference service and the handler in an archive agree on."""

from collections.abc import Sequence
from importlib.metadata import version

from histoaudit.core.schema import Schema
from histoaudit.core.store import digest_of

TENSORS_INPUT = "tensors"  # safetensors: "pixels", and "silenced" for the paper's masking
CONTENTS_FILE, STORE_FOLDER = "contents.json", "store"
VERSION = version("histoaudit")


class Contents(Schema):
    """An archive holds either the models of an ensemble or one encoder."""

    tenant: str
    models: tuple[str, ...] = ()  # manifests
    encoder: str = ""
    code_sha256: str = ""


class Reply(Schema):
    served_name: str  # as the handler makes it from what it loaded, whatever name TorchServe was given
    version: str = VERSION
    outputs: tuple[float, ...] | tuple[list[float], ...] = ()
    error: str = ""
    reason: str = ""


def served_name(identities: Sequence[str]) -> str:
    """Made from the networks' content, so that a name can never come to stand for another model."""
    return f"histoaudit-{digest_of(sorted(identities))[:32]}"

"""Files from the Hugging Face hub, or from a mirror of it."""

from pathlib import Path

from huggingface_hub import constants, hf_hub_download

MAX_TIMEOUT_S = 24 * 3600


def hub_file(repository: str, name: str) -> Path:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # Hosts behind a mirror may set HF_HUB_ETAG_TIMEOUT to decades, on which the hub's HTTP client overflows.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    return Path(hf_hub_download(repository, name))

"""HISTOAUDIT_* environment variables: all that differs between a laptop and a cluster."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, get_args

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from histoaudit.core.schema import explain

ServiceName = Literal["tiling", "training", "inference", "attribution", "segmentation", "statistics"]
SERVICES: tuple[ServiceName, ...] = get_args(ServiceName)


def usable_cores() -> int:
    return os.process_cpu_count() or 1


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="HISTOAUDIT_", env_ignore_empty=True, frozen=True)

    store: str | None = None
    tenant: str = "local"
    s3_endpoint: str | None = None
    s3_access_key: str | None = None
    s3_secret_key: SecretStr | None = None
    s3_region: str = "us-east-1"
    slide_roots: Annotated[tuple[str, ...], NoDecode] = ()
    trusted_code: Annotated[tuple[str, ...], NoDecode] = ()  # SHA-256 of each model file that may run as code
    download_gib: float = Field(16, gt=0)
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    threads: int = Field(default_factory=usable_cores, ge=1)
    parallel_calls: int = Field(default_factory=lambda: max(4, usable_cores()), ge=1)
    queued_calls: int = Field(32, ge=0, le=1024)
    checkpoint_s: float = Field(120, ge=0)  # of training between two checkpoints
    patience_s: float = Field(900, ge=0, le=7 * 86_400)  # for a service or store that is away
    worker_lost_s: float = Field(90, ge=5)  # of silence, after which another worker takes its work
    tls_dir: Path | None = None
    revoked_certificates: Annotated[tuple[str, ...], NoDecode] = ()  # serial numbers, in hexadecimal
    health_listen: str | None = None
    metrics_listen: str | None = None
    torchserve: Path | None = None  # the folder that it runs in
    archive: str | None = None  # the gateway's callers may name slides under ARCHIVE/TENANT
    access_log: Path | None = None
    unfinished_operations: int = Field(64, ge=1)  # for each tenant
    slides_at_once: int = Field(2, ge=1, le=64)  # for each worker
    tiling_address: str | None = None
    training_address: str | None = None
    inference_address: str | None = None
    attribution_address: str | None = None
    segmentation_address: str | None = None
    statistics_address: str | None = None

    @field_validator("slide_roots", "trusted_code", mode="before")
    @classmethod
    def _split_like_path(cls, value: object) -> object:
        return list(filter(None, re.split(f"{os.pathsep}(?!//)", value))) if isinstance(value, str) else value

    @field_validator("revoked_certificates", mode="before")
    @classmethod
    def _plain_serials(cls, value: str | Iterable[str]) -> list[str]:
        """A serial that was mistyped would revoke nothing, so it is refused."""
        serials = value.replace(",", " ").split() if isinstance(value, str) else value
        try:
            return [f"{int(serial.replace(':', ''), 16):x}" for serial in serials]
        except ValueError:
            raise ValueError("must be hexadecimal serial numbers, separated by commas") from None

    def with_lasting_store(self) -> Settings:
        """For what outlives a run's folder: HISTOAUDIT_STORE, or else a folder of the user's own."""
        return self.model_copy(update={"store": self.store or str(user_data_path("histoaudit") / "store")})

    def addresses(self) -> dict[ServiceName, str]:
        """The services that run elsewhere."""
        return {name: address for name in SERVICES if (address := getattr(self, f"{name}_address"))}


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        raise explain(error, "HISTOAUDIT_* environment variables") from None

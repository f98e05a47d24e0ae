"""A client of the gateway. It needs only the base install: no torch, Prefect or OpenSlide."""

from histoaudit.client.gateway import Gateway
from histoaudit.client.operations import Operation

__all__ = ["Gateway", "Operation"]

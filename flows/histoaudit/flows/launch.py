"""Runs the flow in this process, against the user's Prefect server or a temporary one."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prefect import settings as prefect_settings
from prefect.client.orchestration import get_client
from prefect.events.clients import NullEventsClient
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from histoaudit.core.errors import UnavailableError
from histoaudit.flows.audit_flow import audit_flow
from histoaudit.flows.failures import StoredFailure
from histoaudit.flows.outputs import RunRecord
from histoaudit.flows.prefect_server import PrivateServer, bypass_proxy
from histoaudit.flows.session import Session


def launch(session: Session, plan_key: str, server: PrivateServer | None) -> RunRecord:
    with without_console_logs(), connected(server), session.active():
        try:
            record_key = audit_flow(plan_key)
        except StoredFailure as failure:
            raise failure.original(session.store) from None
    return session.store.get_json(record_key, RunRecord)


@contextmanager
def connected(server: PrivateServer | None) -> Iterator[None]:
    """A temporary server is sent no logs and no events of tasks, since its database goes with it."""
    updates: dict[Any, Any] = {}
    if server:
        server.wait_until_ready()
        bypass_proxy()
        updates = {
            prefect_settings.PREFECT_API_URL: server.api_url,
            prefect_settings.PREFECT_API_AUTH_STRING: server.auth_string,
            prefect_settings.PREFECT_API_KEY: None,
            prefect_settings.PREFECT_LOGGING_TO_API_ENABLED: False,
        }
        EventsWorker.set_client_override(NullEventsClient)
    with prefect_settings.temporary_settings(updates):
        if not server:
            _require_server()
        try:
            yield
        finally:
            # These send in the background, and would go on calling a server that is gone.
            EventsWorker.drain_all()
            APILogWorker.drain_all()
            EventsWorker.set_client_override(None)


def _require_server() -> None:
    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except (httpx.HTTPError, RuntimeError) as error:
        raise UnavailableError(
            f"The Prefect server at PREFECT_API_URL did not answer ({type(error).__name__}). Start it, or unset "
            "PREFECT_API_URL to use a temporary one.",
            "prefect_unavailable",
        ) from None


@contextmanager
def without_console_logs() -> Iterator[None]:
    """Prefect would print a line for every task. Its server still gets them."""
    consoles = {
        handler for logger in (logging.root, logging.getLogger("prefect.flow_runs")) for handler in logger.handlers
    }
    consoles = {handler for handler in consoles if type(handler).__name__ == "PrefectConsoleHandler"}

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return not record.name.startswith("prefect")

    for handler in consoles:
        handler.addFilter(from_elsewhere)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(from_elsewhere)

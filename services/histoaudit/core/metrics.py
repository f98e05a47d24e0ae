"""Prometheus metrics. Every label's values come from the code, never from a request."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import Counter, Gauge, Histogram, start_http_server

from histoaudit.core.addresses import cannot_listen, host_and_port, require_protected
from histoaudit.core.tls import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, read_credentials

SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)

CALLS = Counter("histoaudit_calls", "Calls that have ended.", ["method", "code"])
CALL_SECONDS = Histogram(
    "histoaudit_call_seconds", "How long calls took, waiting included.", ["method"], buckets=SECONDS
)
QUEUE = Gauge("histoaudit_queue_calls", "Calls that are running or waiting.", ["queue", "state"])
READY = Gauge("histoaudit_ready", "1 while the service can work.", ["service"])


@contextmanager
def serving_metrics(listen: str, tls_dir: Path | None) -> Iterator[None]:
    """With mutual TLS if there are certificates; without them, on loopback only."""
    host, port = host_and_port(listen)
    require_protected(listen, tls_dir)
    secure = tls_dir is not None
    if tls_dir:
        read_credentials(tls_dir)  # to say what is wrong with them
    certificate, key, authority = (
        f"{tls_dir}/{name}" if secure else None for name in (CERTIFICATE_FILE, KEY_FILE, AUTHORITY_FILE)
    )
    try:
        server, _ = start_http_server(
            port, host, certfile=certificate, keyfile=key, client_cafile=authority, client_auth_required=secure
        )
    except OSError:
        raise cannot_listen(listen) from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()

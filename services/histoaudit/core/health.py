"""grpc.health.v1, where SERVING means able to work."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from histoaudit.core import metrics
from histoaudit.core.logs import log_event

SERVICE_NAME = "grpc.health.v1.Health"
LIVENESS = "liveness"  # SERVING while the process answers at all: restarting it would not bring a store back
CHECK_EVERY_S = 2.0
CHECK_TIMEOUT_S = 5.0


class Readiness:
    """Runs one service's check on a thread of its own, so that a store that hangs holds up no probe."""

    def __init__(self, service: str, check: Callable[[], None]) -> None:
        self._service, self._check = service, check
        self._lock, self._checked = threading.Lock(), threading.Event()
        self._problem: str | None = None
        self._started_at = self._finished_at = -CHECK_EVERY_S

    def is_ready(self) -> bool:
        with self._lock:
            now, running = time.monotonic(), self._started_at > self._finished_at
            if not running and now - self._finished_at >= CHECK_EVERY_S:
                self._started_at, self._checked = now, threading.Event()
                threading.Thread(target=self._run, name="histoaudit-health", daemon=True).start()
            checked, patience_s = self._checked, self._started_at + CHECK_TIMEOUT_S - now
        return checked.wait(max(patience_s, 0)) and self._problem is None

    def _run(self) -> None:
        problem = None
        try:
            self._check()
        except Exception as error:
            problem = getattr(error, "reason", type(error).__name__)
        if problem != self._problem:
            log_event("not_ready" if problem else "ready", logging.WARNING, service=self._service, reason=problem)
        with self._lock:
            self._problem, self._finished_at = problem, time.monotonic()
            self._checked.set()


class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """The empty name stands for all of the server's services. Nothing is checked until somebody asks."""

    def __init__(self, checks: Mapping[str, Callable[[], None]]) -> None:
        each = {name: Readiness(name, check) for name, check in checks.items()}
        self._needs = {"": list(each.values()), LIVENESS: [], **{name: [one] for name, one in each.items()}}
        self._draining = threading.Event()
        for name in checks:
            metrics.READY.labels(name).set_function(lambda name=name: self._is_serving(name))  # type: ignore[misc]

    def drain(self) -> None:
        self._draining.set()

    def Check(self, request: HealthCheckRequest, context: grpc.ServicerContext) -> HealthCheckResponse:
        if request.service not in self._needs:
            context.abort(grpc.StatusCode.NOT_FOUND, "This server has no such service.")
        return self._response(request.service)

    def Watch(self, request: HealthCheckRequest, context: grpc.ServicerContext) -> Iterator[HealthCheckResponse]:
        """Ends when the server drains, which would otherwise wait for it."""
        told = None
        while context.is_active():
            draining = self._draining.is_set()
            if (response := self._response(request.service)) != told:
                yield (told := response)
            if draining:
                return
            self._draining.wait(CHECK_EVERY_S)

    def _response(self, service: str) -> HealthCheckResponse:
        if service not in self._needs:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._is_serving(service) else "NOT_SERVING")

    def _is_serving(self, service: str) -> bool:
        if service != LIVENESS and self._draining.is_set():
            return False
        return all(each.is_ready() for each in self._needs[service])

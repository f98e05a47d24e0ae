"""A channel to the gateway, and calls that outlast a full queue or a restart."""

import time
from collections.abc import Callable
from pathlib import Path

import grpc
from google.longrunning.operations_pb2_grpc import OperationsStub

from histoaudit.core.client import open_channel
from histoaudit.core.errors import BusyError, DeadlineError, UnavailableError
from histoaudit.core.patience import pauses_s
from histoaudit.core.statuses import error_of_call
from histoaudit.v1.gateway_pb2_grpc import GatewayServiceStub

CALL_TIMEOUT_S = 120


class Connection:
    def __init__(self, address: str, tls_dir: Path | None, patience_s: float) -> None:
        self.channel = open_channel(address, tls_dir)
        self.gateway = GatewayServiceStub(self.channel)
        self.operations = OperationsStub(self.channel)
        self._peer, self._patience_s, self._has_answered = f"The gateway at {address}", patience_s, False

    def call[Request, Response](self, method: Callable[[Request, float], Response], request: Request) -> Response:
        return self.persistently(lambda: method(request, CALL_TIMEOUT_S))

    def persistently[Response](self, attempt: Callable[[], Response]) -> Response:
        """`attempt` must be safe to repeat. A gateway that never answered is a wrong address or certificate."""
        pauses, give_up_at = pauses_s(), None
        while True:
            try:
                response = attempt()
            except grpc.RpcError as failure:
                error = error_of_call(failure, self._peer)
                self._has_answered |= isinstance(error, BusyError)
                give_up_at = give_up_at or time.monotonic() + self._patience_s
                may_pass = self._has_answered and isinstance(error, UnavailableError | DeadlineError)
                if not may_pass or time.monotonic() >= give_up_at:
                    raise error from None
                time.sleep(next(pauses))
            else:
                self._has_answered = True
                return response

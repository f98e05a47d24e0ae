"""What happens around every call: the caller is identified, errors become statuses, and the outcome is recorded."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc

from histoaudit.core import metrics
from histoaudit.core.calls import REQUEST_ID_METADATA_KEY, Call, Caller
from histoaudit.core.errors import CallCancelledError, HistoauditError
from histoaudit.core.logs import log_event, log_fault
from histoaudit.core.servicer import Servicer
from histoaudit.core.statuses import STATUS_METADATA_KEY, code_of, status_of

REQUEST_ID = re.compile(r"[0-9a-fA-F-]{16,64}")  # it goes into logs, so free text is not taken
NO_DEADLINE_FROM_S = 1e9  # gRPC reports the lack of a deadline as a very distant one

Identify = Callable[[grpc.ServicerContext, Servicer], Caller]
Handler = Callable[[Any, grpc.ServicerContext], Any]
HANDLER_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {  # by streamed (requests, responses)
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


class CallInterceptor(grpc.ServerInterceptor):
    def __init__(self, servicers: Mapping[str, Servicer], identify: Identify, owner_only: bool) -> None:
        """`servicers` by full service name. `owner_only`: none but the process's own user can reach the server."""
        self._servicers, self._identify, self._owner_only = servicers, identify, owner_only

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        handler, method = continuation(handler_call_details), handler_call_details.method.lstrip("/")
        servicer = self._servicers.get(method.partition("/")[0])
        if handler is None or servicer is None:  # an unknown method, health or reflection
            return handler
        attribute, make_handler = HANDLER_KINDS[handler.request_streaming, handler.response_streaming]
        inner: Handler = getattr(handler, attribute)

        def unary(request: Any, context: grpc.ServicerContext) -> Any:
            with self._handling(servicer, method, context):
                return inner(request, context)

        def streaming(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with self._handling(servicer, method, context):
                yield from inner(request, context)

        behaviour = streaming if handler.response_streaming else unary
        return make_handler(behaviour, handler.request_deserializer, handler.response_serializer)

    @contextmanager
    def _handling(self, servicer: Servicer, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        call, started = _call_of(method, context), time.monotonic()
        failure: HistoauditError | None = None
        trailer = (REQUEST_ID_METADATA_KEY, call.request_id)
        context.set_trailing_metadata((trailer,))
        with call.active():
            try:
                call.caller = self._identify(context, servicer)
                servicer.authorise(call.caller, method.rpartition("/")[2])
                yield
            except GeneratorExit:  # gRPC has stopped asking for responses
                failure = call.ending() or CallCancelledError("The call was cancelled.", "cancelled")
                raise
            except Exception as error:
                failure = self._expected(error, call)
            finally:
                try:
                    _record(servicer, call, failure, time.monotonic() - started)
                except Exception as error:  # a call that the access log lacks must not pass for a success
                    failure = self._expected(error, call)
        if failure:
            status = status_of(failure, call.request_id, servicer.public)
            context.set_trailing_metadata((trailer, (STATUS_METADATA_KEY, status.SerializeToString())))
            context.abort(code_of(failure), status.message)

    def _expected(self, error: Exception, call: Call) -> HistoauditError:
        if isinstance(error, HistoauditError):
            return error
        if type(error) is grpc.RpcError:  # the stream of requests broke off
            return call.ending() or CallCancelledError("The call was cancelled.", "cancelled")
        log_fault(error, method=call.method)
        if self._owner_only:
            return HistoauditError(f"{type(error).__name__}: {error}", "internal")
        return HistoauditError(f"The service failed. Its log has request {call.request_id}.", "internal")


def _call_of(method: str, context: grpc.ServicerContext) -> Call:
    given = str(dict(context.invocation_metadata()).get(REQUEST_ID_METADATA_KEY, ""))
    remaining_s = context.time_remaining()
    call = Call(
        given if REQUEST_ID.fullmatch(given) else "", remaining_s if remaining_s < NO_DEADLINE_FROM_S else None, method
    )
    if not context.add_callback(call.end):
        call.end()
    return call


def _record(servicer: Servicer, call: Call, failure: HistoauditError | None, seconds: float) -> None:
    code = code_of(failure).name if failure else "OK"
    metrics.CALLS.labels(call.method, code).inc()
    metrics.CALL_SECONDS.labels(call.method).observe(seconds)
    who = {"caller": call.caller.name, "role": call.caller.role, "tenant": call.caller.tenant}
    outcome = {"code": code, "reason": failure.reason if failure else "", "seconds": round(seconds, 4)}
    log_event("call", logging.INFO, method=call.method, **((who if call.caller.name else {}) | call.notes | outcome))
    servicer.finished(call, code, failure.reason if failure else "")

"""Errors as google.rpc statuses, and back."""

from typing import Any

import grpc
from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RequestInfo, RetryInfo
from google.rpc.status_pb2 import Status

from histoaudit.core import errors
from histoaudit.core.errors import BusyError, HistoauditError, InputError, UnavailableError

DOMAIN = "histoaudit"
STATUS_METADATA_KEY = "grpc-status-details-bin"
# gRPC drops metadata over 8 KiB. It holds the message twice: percent-encoded, and in base 64 with the details.
MAX_MESSAGE_BYTES = 1500
MAX_FIELD_BYTES = 200
RETRY_AFTER_S = 1

CODE_BY_ERROR: dict[type[HistoauditError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.SlideError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ConflictError: grpc.StatusCode.ALREADY_EXISTS,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.StoreError: grpc.StatusCode.DATA_LOSS,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.CallCancelledError: grpc.StatusCode.CANCELLED,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
    HistoauditError: grpc.StatusCode.INTERNAL,
}
_ERROR_BY_NAME = {kind.__name__: kind for kind in CODE_BY_ERROR}
_ERROR_BY_NUMBER = {code.value[0]: kind for kind, code in CODE_BY_ERROR.items()}


def code_of(error: HistoauditError) -> grpc.StatusCode:
    return CODE_BY_ERROR[_kind_of(error)]


def status_of(error: HistoauditError, request_id: str = "", public: bool = True) -> Status:
    """The message of a fault of the server's may name its paths and addresses, so a `public` status leaves it out."""
    message = str(error)
    if public and not _is_about_the_request(error):
        remedy = "Try again later" if isinstance(error, UnavailableError) else "Tell its administrator"
        message = f"The server could not do the work ({error.reason}). {remedy}."
    details: list[Message] = [
        ErrorInfo(reason=error.reason, domain=DOMAIN, metadata={"kind": _kind_of(error).__name__})
    ]
    if error.field and isinstance(error, InputError):
        violation = BadRequest.FieldViolation(field=_cut(error.field, MAX_FIELD_BYTES), description=error.reason)
        details.append(BadRequest(field_violations=[violation]))
    if isinstance(error, UnavailableError):
        details.append(RetryInfo(retry_delay=Duration(seconds=RETRY_AFTER_S)))
    if request_id:
        details.append(RequestInfo(request_id=request_id))
    return Status(code=code_of(error).value[0], message=_cut(message, MAX_MESSAGE_BYTES), details=map(_packed, details))


def error_in(status: Status) -> HistoauditError:
    info, bad_request = ErrorInfo(), BadRequest()
    for detail in status.details:
        _ = detail.Unpack(info) or detail.Unpack(bad_request)
    kind = _ERROR_BY_NAME.get(info.metadata["kind"]) or _ERROR_BY_NUMBER.get(status.code, HistoauditError)
    field = bad_request.field_violations[0].field if bad_request.field_violations else ""
    return kind(status.message, info.reason or "failed", field)


def error_of_call(error: grpc.RpcError, peer: str) -> HistoauditError:
    """What the server raised or, if the status is gRPC's own, what it means."""
    metadata: Any = error.trailing_metadata() or ()
    if encoded := dict(metadata).get(STATUS_METADATA_KEY):
        return error_in(Status.FromString(encoded))
    code = error.code()
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return errors.DeadlineError(f"{peer} did not finish in time. Allow it longer.", "deadline_exceeded")
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        if "larger than max" in (error.details() or ""):
            return InputError(f"{peer}: a message is over the limit of its size. Send less at once.", "too_large")
        return BusyError(f"{peer} has all the calls that it can take. Try again later.", "queue_full")
    # A server that is stopping cancels the calls that reach it.
    away = code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    return (UnavailableError if away else HistoauditError)(
        f"{peer} did not answer ({code.name}). Check that 'histoaudit serve' runs it there, and that both ends have "
        "certificates of one authority or neither has any.",
        "service_unavailable",
    )


def _kind_of(error: HistoauditError) -> type[HistoauditError]:
    return next(kind for kind in type(error).__mro__ if kind in CODE_BY_ERROR)


def _is_about_the_request(error: HistoauditError) -> bool:
    is_a_setting = error.reason in ("bad_store", "no_store", "no_gpu", "bad_tls", "bad_torchserve")
    return isinstance(error, InputError | BusyError | errors.CallCancelledError) and not is_a_setting


def _cut(text: str, limit_bytes: int) -> str:
    return text.encode(errors="replace")[:limit_bytes].decode(errors="ignore")


def _packed(message: Message) -> AnyMessage:
    packed = AnyMessage()
    packed.Pack(message)
    return packed

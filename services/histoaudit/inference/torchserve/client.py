"""Calls TorchServe's gRPC API with its current key, and renews that key when it has expired."""

import http.client
import json
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import safetensors.numpy
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import BytesValue
from numpy.typing import NDArray
from pydantic import ValidationError

from histoaudit.core.calls import current_call
from histoaudit.core.client import open_channel
from histoaudit.core.errors import HistoauditError, InputError, RefusedError, UnavailableError
from histoaudit.imaging.arrays import Floats
from histoaudit.inference.torchserve.contract import TENSORS_INPUT, VERSION, Reply
from histoaudit.inference.torchserve.folder import read_addresses, read_keys

SERVICE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService"
PATIENCE_S = 5  # outlasts a channel's longest wait before it connects again
RETRY_AFTER_S = 0.2
SCORING_TIMEOUT_S, CONTROL_TIMEOUT_S = 900, 10

# TorchServe ships no Python stubs. These are the fields that we send; each answer's first field is all that we read.
_REQUEST_FILE = """
    name: "torchserve.proto"
    message_type {
      name: "Request"
      field { name: "model_name" number: 1 type: TYPE_STRING }
      field { name: "inputs" number: 3 type_name: "Input" label: LABEL_REPEATED }
    }
    message_type {
      name: "Input"
      field { name: "name" number: 1 type: TYPE_STRING }
      field { name: "data" number: 2 type: TYPE_BYTES }
    }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_REQUEST_FILE, descriptor_pb2.FileDescriptorProto()))
_Request: Callable[..., Message] = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Request"))


class TorchServe:
    def __init__(self, folder: Path) -> None:
        self._folder, self._addresses = folder, read_addresses(folder)
        self._channel = open_channel(self._addresses.inference)

    def check_ready(self) -> None:
        """Raises unless it takes our key, and each of its models has a worker."""
        if json.loads(self._call("Ping", Empty(), CONTROL_TIMEOUT_S))["status"] != "Healthy":
            raise UnavailableError("TorchServe has a model with no worker. Read its log.", "torchserve_unavailable")

    def outputs(self, served_name: str, tensors: Mapping[str, NDArray[Any]]) -> Floats:
        data = safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()})
        request = _Request(model_name=served_name, inputs=[{"name": TENSORS_INPUT, "data": data}])
        give_up_at = None
        while True:
            try:
                return _checked(self._call("Predictions", request, SCORING_TIMEOUT_S), served_name)
            except UnavailableError:
                give_up_at = give_up_at or time.monotonic() + PATIENCE_S
                if time.monotonic() > give_up_at:
                    raise
                current_call().sleep(RETRY_AFTER_S)

    def _call(self, method: str, request: Message, timeout_s: float, may_renew: bool = True) -> bytes:
        keys = read_keys(self._folder)
        send = self._channel.unary_unary(f"{SERVICE}/{method}", type(request).SerializeToString, BytesValue.FromString)
        answer = send.future(request, timeout_s, (("authorization", f"Bearer {keys.inference}"),))
        try:
            with current_call().on_end(answer.cancel):
                return bytes(answer.result().value)
        except grpc.FutureCancelledError:
            current_call().raise_if_ended()
            raise
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.PERMISSION_DENIED or not may_renew:
                raise _as_error(error) from None
        if read_keys(self._folder) == keys:  # or else another process has renewed it, and would lose its key
            self._renew(keys.renewal)
        return self._call(method, request, timeout_s, may_renew=False)

    def _renew(self, renewal_key: str) -> None:
        """TorchServe writes the new key to its file. If this fails, the next call says so."""
        connection = http.client.HTTPConnection(self._addresses.management, timeout=CONTROL_TIMEOUT_S)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("GET", "/token?type=inference", headers={"Authorization": f"Bearer {renewal_key}"})
            connection.getresponse().read()


def _checked(answer: bytes, served_name: str) -> Floats:
    try:
        reply = Reply.model_validate_json(answer)
    except ValidationError:
        reply = None
    if reply is None or reply.served_name != served_name:
        raise HistoauditError(
            f"TorchServe has another model under the name {served_name}. Load each archive under its own name.",
            "wrong_model",
        )
    if reply.version != VERSION:
        raise HistoauditError(
            f"TorchServe runs histoaudit {reply.version}, which may prepare tiles otherwise than {VERSION}. Install "
            "the same version there.",
            "wrong_version",
        )
    if reply.error:
        raise HistoauditError(f"In TorchServe: {reply.error}", reply.reason)
    return np.array(reply.outputs, np.float32)


def _as_error(error: grpc.RpcError) -> HistoauditError:
    code, details = error.code(), error.details() or ""
    if "Model not found" in details:
        return RefusedError(
            "TorchServe does not serve this model. Export it with 'histoaudit models export', and restart TorchServe.",
            "model_not_served",
        )
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return InputError("The tiles are too large for TorchServe. Raise its max_request_size.", "too_large")
    if code is grpc.StatusCode.PERMISSION_DENIED:
        return UnavailableError(
            "TorchServe refuses its key, which could not be renewed. Check that it was started in the folder that "
            "HISTOAUDIT_TORCHSERVE names, and its management_address.",
            "torchserve_unavailable",
        )
    return UnavailableError(
        f"TorchServe gave no scores ({code.name}). Check that it runs, and read its log.", "torchserve_unavailable"
    )

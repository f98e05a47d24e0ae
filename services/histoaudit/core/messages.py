"""Conversions between protobuf messages, schemas and errors, shared by both ends of a call."""

from typing import TypeVar

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message

from histoaudit.core.errors import HistoauditError, InputError, SlideError, StoreError, UnavailableError
from histoaudit.core.schema import Schema, SchemaT, validate

MessageT = TypeVar("MessageT", bound=Message)

REASON_METADATA_KEY = "histoaudit-reason"
STATUS_BY_ERROR: dict[type[HistoauditError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    SlideError: grpc.StatusCode.FAILED_PRECONDITION,
    StoreError: grpc.StatusCode.DATA_LOSS,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    HistoauditError: grpc.StatusCode.INTERNAL,
}
ERROR_BY_STATUS = {status: error for error, status in STATUS_BY_ERROR.items()}


def to_message(record: Schema, message_type: type[MessageT]) -> MessageT:
    return json_format.ParseDict(record.model_dump(mode="json"), message_type())


def from_message(message: Message, schema: type[SchemaT]) -> SchemaT:
    """Fields that the caller left unset take the schema's defaults."""
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return validate(schema, fields, message.DESCRIPTOR.name)

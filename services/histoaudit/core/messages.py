"""Conversions between protobuf messages and schemas, shared by both ends of a call."""

from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic import BaseModel

from histoaudit.core.errors import in_field
from histoaudit.core.schema import Schema, validate


def to_message[MessageT: Message](record: Schema, message_type: type[MessageT]) -> MessageT:
    return json_format.ParseDict(record.model_dump(mode="json"), message_type())


def from_message[SchemaT: BaseModel](message: Message, schema: type[SchemaT]) -> SchemaT:
    """Fields that the caller left unset take the schema's defaults."""
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return validate(schema, fields, message.DESCRIPTOR.name)


def from_field[SchemaT: BaseModel](request: Message, field: str, schema: type[SchemaT]) -> SchemaT:
    with in_field(field):
        return from_message(getattr(request, field), schema)

"""The published AsyncAPI and JSON Schema documents, generated from the message types.

`python -m phonoprint.schemas.documents` writes them to this module's directory.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import msgspec

from phonoprint.schemas import limits
from phonoprint.schemas.codec import JSON, MSGPACK
from phonoprint.schemas.control import Reply, Request
from phonoprint.schemas.messages import Input
from phonoprint.schemas.results import AlertKind, Outcome, Result
from phonoprint.schemas.routing import RESULT_QUEUES, BrokerNames

Document = dict[str, Any]
_FAMILIES: dict[str, tuple[type[msgspec.Struct], ...]] = {
    "Input": get_args(Input),
    "Result": get_args(Result),
    "Request": get_args(Request),
    "Response": (Reply,),
}
_SCHEMAS_PREFIX = "#/components/schemas/"
_DESCRIPTION = f"""\
Speaker verification and word confidence from recognizer output.

Bodies are JSON ({JSON}) or msgpack ({MSGPACK}), according to AMQP's content_type. With no content \
type a body is msgpack. Publish persistently, with confirms. A session's messages may arrive in \
any order and more than once, up to {limits.MAX_MESSAGE_BYTES} bytes each. A result that is \
delivered twice has the same id and the same content. The schemas cannot express that columns \
must be of equal length, or that nothing may end before it starts; both are checked."""


def build_json_schema() -> Document:
    """Return the JSON Schema of all messages. `#/$defs/<family>` validates one message family."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "phonoprint messages, version 1",
        "anyOf": [_build_reference("#/$defs/", family) for family in _FAMILIES],
        "$defs": _build_definitions("#/$defs/"),
    }


def build_asyncapi(names: BrokerNames) -> Document:
    """Return the AsyncAPI document for `names`. `send` and `receive` are the service's actions."""
    channels = _build_channels(names)
    operations = {
        "receiveInput": _build_operation("receive", "input"),
        "receivePartitionedInput": _build_operation("receive", "partitions"),
        "sendResults": _build_operation("send", "results"),
        "answerRequests": _build_operation("receive", "control")
        | {"reply": {"channel": _build_reference("#/channels/", "replies")}},
        **{f"queue{name.title()}": _build_operation("send", name) for name in RESULT_QUEUES},
    }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "phonoprint", "version": "1", "description": _DESCRIPTION},
        "defaultContentType": JSON,
        "channels": channels,
        "operations": operations,
        "components": {
            "messages": {
                _get_tag(message_type): _build_message(message_type)
                for family in _FAMILIES.values()
                for message_type in family
            },
            "schemas": _build_definitions(_SCHEMAS_PREFIX),
        },
    }


DOCUMENT_BUILDERS: dict[str, Callable[[BrokerNames], Document]] = {
    "asyncapi.json": build_asyncapi,
    "messages.schema.json": lambda _names: build_json_schema(),
}


def render_document(file_name: str, names: BrokerNames) -> str:
    """Return the JSON text of `file_name`, a key of `DOCUMENT_BUILDERS`."""
    return json.dumps(DOCUMENT_BUILDERS[file_name](names), indent=2) + "\n"


def _build_channels(names: BrokerNames) -> Document:
    result_key_parameters = {
        "type": {"enum": [_get_tag(message_type) for message_type in _FAMILIES["Result"]]},
        "detail": {
            "description": "A decision's or summary's outcome, an alert's kind, or none.",
            "enum": list(dict.fromkeys([*get_args(Outcome), *get_args(AlertKind), "none"])),
        },
        "route": {"description": "The route of the session's open message."},
    }
    partition_description = (
        "CRC-32 of the session id's UTF-8 bytes, modulo the partition count, in decimal."
    )
    channels = {
        "input": _build_exchange_channel(
            names.input_exchange, "fanout", "Input", "Accepts any routing key.", None
        ),
        "partitions": _build_exchange_channel(
            names.partitions_exchange,
            "direct",
            "Input",
            "Saves a hop for producers that hash.",
            "{partition}",
            {"partition": {"description": partition_description}},
        ),
        "results": _build_exchange_channel(
            names.results_exchange,
            "topic",
            "Result",
            "Bind your queue before you open a session.",
            "{type}.{detail}.{route}",
            result_key_parameters,
        ),
        "control": _build_exchange_channel(
            names.control_exchange, "fanout", "Request", "Set AMQP's reply_to to get a reply.", None
        ),
        "replies": _build_exchange_channel(
            names.replies_exchange,
            "direct",
            "Response",
            "A reply keeps its request's AMQP correlation_id and content type.",
            "{reply_to}",
            {"reply_to": {"description": "The request's AMQP reply_to."}},
        ),
    }
    for name, tag in RESULT_QUEUES.items():
        queue = {
            "name": names.qualify_name(name),
            "durable": True,
            "exclusive": False,
            "autoDelete": False,
        }
        channels[name] = {
            "address": names.qualify_name(name),
            "description": f"A quorum queue that stores every {tag} result, unless disabled.",
            "messages": {tag: _build_reference("#/components/messages/", tag)},
            "bindings": _build_amqp_binding({"is": "queue", "queue": queue}),
        }
    return channels


def _build_exchange_channel(
    name: str,
    exchange_type: str,
    family: str,
    description: str,
    routing_key: str | None,
    parameters: Document | None = None,
) -> Document:
    exchange = {"name": name, "type": exchange_type, "durable": True, "autoDelete": False}
    tags = map(_get_tag, _FAMILIES[family])
    return {
        "address": routing_key,
        "description": description,
        **({"parameters": parameters} if parameters else {}),
        "messages": {tag: _build_reference("#/components/messages/", tag) for tag in tags},
        "bindings": _build_amqp_binding({"is": "routingKey", "exchange": exchange}),
    }


def _build_operation(action: str, channel: str) -> Document:
    return {
        "action": action,
        "channel": _build_reference("#/channels/", channel),
        "bindings": _build_amqp_binding({"deliveryMode": 2}),
    }


def _build_message(message_type: type[msgspec.Struct]) -> Document:
    message = {
        "name": _get_tag(message_type),
        "payload": _build_reference(_SCHEMAS_PREFIX, message_type.__name__),
    }
    if "correlation_id" in message_type.__struct_fields__:
        return message | {"correlationId": {"location": "$message.payload#/correlation_id"}}
    return message


def _build_definitions(prefix: str) -> Document:
    message_types = [message_type for family in _FAMILIES.values() for message_type in family]
    _, schemas = msgspec.json.schema_components(message_types, ref_template=prefix + "{name}")
    families = {
        name: {
            "oneOf": [_build_reference(prefix, message_type.__name__) for message_type in family]
        }
        for name, family in _FAMILIES.items()
    }
    return families | {name: _convert_to_draft_7(schemas[name]) for name in sorted(schemas)}


def _convert_to_draft_7(schema: Any) -> Any:
    """Replace `prefixItems`, which AsyncAPI's draft 7 lacks, with `items`.

    This is lossless because all elements of each tuple in the messages have one type.
    """
    if isinstance(schema, list):
        return [_convert_to_draft_7(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "prefixItems" in schema:
        first_item, *other_items = schema.pop("prefixItems")
        assert all(item == first_item for item in other_items)
        schema["items"] = first_item
    return {name: _convert_to_draft_7(value) for name, value in schema.items()}


def _build_amqp_binding(binding: Document) -> Document:
    return {"amqp": binding | {"bindingVersion": "0.3.0"}}


def _build_reference(prefix: str, name: str) -> Document:
    return {"$ref": prefix + name}


def _get_tag(message_type: type[msgspec.Struct]) -> str:
    return str(message_type.__struct_config__.tag)


if __name__ == "__main__":
    for file_name in DOCUMENT_BUILDERS:
        Path(__file__).with_name(file_name).write_text(render_document(file_name, BrokerNames()))

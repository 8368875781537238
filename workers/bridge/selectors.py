"""Compiles selectors, such as `header:call`, into functions that read a message part as text."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

import msgspec

from phonoprint.errors import BadFile
from phonoprint.formats.text import decode_text
from phonoprint.workers.bridge.config import WILDCARD, Conditions

_NOT_DECODED: Any = object()


class Envelope:
    """One message from the external exchange. Headers and body are decoded on first access."""

    __slots__ = ("_document", "_headers", "body", "properties", "routing_key")

    def __init__(self, routing_key: str, properties: Any, body: bytes) -> None:
        self.routing_key, self.properties, self.body = routing_key, properties, body
        self._document = self._headers = _NOT_DECODED

    def get_header(self, name: str) -> str | None:
        """Return the AMQP header `name` as text, or None."""
        if self._headers is _NOT_DECODED:
            self._headers = self.properties.headers or {}
        return convert_to_text(self._headers.get(name))

    @property
    def is_msgpack(self) -> bool:
        return "msgpack" in (self.properties.content_type or "")

    @property
    def document(self) -> Any:
        """The body decoded as JSON or msgpack, or None if it is neither."""
        if self._document is _NOT_DECODED:
            self._document = None
            with suppress(ValueError, BadFile, RecursionError, TypeError):
                if self.is_msgpack:
                    self._document = msgspec.msgpack.decode(self.body)
                else:
                    self._document = msgspec.json.decode(decode_text(self.body, "body"))
        return self._document


Selector = Callable[[Envelope], str | None]


def convert_to_text(value: object) -> str | None:
    """Return a scalar as text, and None for a missing or empty value, a list or a mapping."""
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, bytes):
        return convert_to_text(value.decode(errors="backslashreplace"))
    if isinstance(value, bool):
        return "true" if value else "false"
    return None if value is None or isinstance(value, list | Mapping) else str(value)


def compile_selector(selector: str) -> Selector:
    """Return a function that reads the message part that `selector` names."""
    location, _, name = selector.partition(":")
    if location == "header":
        return methodcaller("get_header", name)
    if location == "property":
        return lambda envelope: convert_to_text(getattr(envelope.properties, name))
    if location == "body":
        path = name.split(".")
        return lambda envelope: convert_to_text(get_nested_value(envelope.document, path))
    if name:
        return partial(_get_routing_key_word, int(name))
    return lambda envelope: envelope.routing_key or None


def get_nested_value(document: Any, path: list[str]) -> Any:
    """Return the value at `path`, a sequence of keys and list indices, or None if it is absent."""
    for key in path:
        if isinstance(document, dict):
            document = document.get(key)
        elif isinstance(document, list) and key.isdecimal() and int(key) < len(document):
            document = document[int(key)]
        else:
            return None
    return document


def compile_conditions(conditions: Conditions) -> Callable[[Envelope], bool]:
    """Return a predicate that is true if a message matches every entry of `conditions`."""
    checks = []
    for selector, values in conditions.items():
        texts = map(convert_to_text, values if isinstance(values, list) else [values])
        checks.append((compile_selector(selector), set(texts)))

    def is_match(envelope: Envelope) -> bool:
        for select_value, allowed_values in checks:
            value = select_value(envelope)
            if value is None or not (value in allowed_values or WILDCARD in allowed_values):
                return False
        return True

    return is_match


def compile_binding_key(binding_key: str) -> re.Pattern[str]:
    """Return a pattern that matches `"." + routing_key` as a topic exchange would.

    >>> pattern = compile_binding_key("asr.*.#")
    >>> [bool(pattern.fullmatch(key)) for key in (".asr", ".asr.a", ".asr.a.b")]
    [False, True, True]
    """
    wildcards = {"*": r"\.[^.]*", "#": r"(?:\..*)?"}
    parts = [wildcards.get(word) or re.escape(f".{word}") for word in binding_key.split(".")]
    return re.compile("".join(parts), re.DOTALL)


def _get_routing_key_word(index: int, envelope: Envelope) -> str | None:
    words = envelope.routing_key.split(".")
    return words[index] or None if -len(words) <= index < len(words) else None

"""The `[[bridge]]` tables of the settings: how to read messages from an existing exchange."""

import re
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, structs

from phonoprint.schemas import limits
from phonoprint.schemas.messages import Label, Route

MAX_BODY_BYTES: Final = 8 << 20
WILDCARD: Final = "*"
FROM_FORMAT: Final = "format"  # in place of a selector: the recognizer output has the value
NO_FORMAT: Final = "none"
AMQP_PROPERTIES: Final = ("correlation_id", "message_id", "reply_to", "type", "app_id", "user_id")
_SELECTOR = re.compile(
    rf"key(:-?\d{{1,3}})?|(header|body):.+|property:({'|'.join(AMQP_PROPERTIES)})"
)

ConditionValue = bool | int | str
# Every selector must match. A list matches if any of its values does.
Conditions = dict[str, ConditionValue | list[ConditionValue]]
ResultType = Literal["decision", "summary", "confidences", "alert", "update"]
DelaySeconds = Annotated[float, Meta(ge=0, le=3600)]
ShortString = Annotated[str, Meta(max_length=255)]


def is_selector(text: str) -> bool:
    """Return whether `text` selects a part of a message.

    >>> is_selector("header:call"), is_selector("key:-1"), is_selector("en")
    (True, True, False)
    """
    return _SELECTOR.fullmatch(text) is not None


class InputConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings for one kind of message. An unset field is inherited from the bridge."""

    key: ShortString | None = None
    when: Conditions | None = None
    format: str | None = None
    payload: str | None = None
    stream: str | None = None
    session: str | None = None
    claim: str | None = None
    correlation_id: str | None = None
    channel: str | None = None
    caller: int | str | None = None
    speaker: int | str | None = None
    offset: str | None = None
    offset_unit: Literal["s", "ms"] | None = None
    symbols: str | None = None
    tier: str | None = None
    end: bool | Conditions | None = None
    embedding_stream: Label | None = None
    vector: str | None = None
    vector_start: str | None = None
    vector_end: str | None = None
    vector_speech: str | None = None
    vector_unit: Literal["s", "ms"] | None = None

    def __post_init__(self) -> None:
        selectors = [self.payload, self.claim, self.correlation_id, self.offset]
        selectors += [self.vector, self.vector_start, self.vector_end, self.vector_speech]
        selectors += [text for text in (self.session, self.channel) if text != FROM_FORMAT]
        selectors += [self.stream] if self.stream and ":" in self.stream else []
        for conditions in (self.when, self.end):
            selectors += conditions if isinstance(conditions, dict) else ()
        for selector in selectors:
            if selector is not None and not is_selector(selector):
                raise ValueError(
                    f"{selector!r} is not a selector; use key, key:N, header:NAME, "
                    f"body:PATH or property:NAME, with NAME one of {', '.join(AMQP_PROPERTIES)}"
                )
        for name, path in (("payload", self.payload), ("vector", self.vector)):
            if path and not path.startswith("body:"):
                raise ValueError(f"{name} is {path!r}, not a body field such as body:result")


_DEFAULT_INPUT = InputConfig(
    key="#", session=FROM_FORMAT, channel=FROM_FORMAT, correlation_id="property:correlation_id"
)


class BridgeConfig(InputConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One `[[bridge]]` table. `docs/bridge.md` describes each field."""

    exchange: Annotated[ShortString, Meta(min_length=1)]
    name: Route | None = None
    input: tuple[InputConfig, ...] = ()
    streams: Annotated[tuple[Label, ...], Meta(max_length=limits.MAX_STREAMS)] = ()
    idle_seconds: Annotated[float, Meta(gt=0, le=limits.MAX_CALL_SECONDS)] | None = None
    end_seconds: DelaySeconds = 2.0
    reorder_seconds: DelaySeconds = 1.0
    word_reorder_seconds: DelaySeconds = 0.0
    results_exchange: Annotated[ShortString, Meta(min_length=1)] | None = None
    results: tuple[ResultType, ...] = ("decision", "summary", "confidences", "alert")
    encoding: Literal["json", "msgpack"] = "json"
    updates: bool = False
    features: bool = False

    @property
    def route(self) -> str:
        """The name in the bridge's queue, and the last word of its results' routing keys."""
        return self.name or re.sub(r"[^A-Za-z0-9_-]", "-", self.exchange)[:64]

    @property
    def idle_timeout_seconds(self) -> float:
        """`idle_seconds` or its default, which is longer if an input detects the end of a call."""
        has_end = any(input_config.end for input_config in self.resolve_inputs())
        return self.idle_seconds or (300.0 if has_end else 60.0)

    def resolve_inputs(self) -> list[InputConfig]:
        """Return the inputs with inherited and default values applied.

        A bridge without `[[bridge.input]]` tables is itself the only input.
        """
        return [
            structs.replace(
                _DEFAULT_INPUT,
                **{
                    name: value
                    for layer in (self, input_config)
                    for name in InputConfig.__struct_fields__
                    if (value := getattr(layer, name)) is not None
                },
            )
            for input_config in self.input or (self,)
        ]

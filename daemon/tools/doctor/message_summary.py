"""Summarizes sampled messages for someone who writes a bridge configuration."""

from collections import Counter
from contextlib import suppress

from phonoprint.daemon.tools.doctor.report import Report, format_names
from phonoprint.errors import BadFile
from phonoprint.formats import FORMATS, Options
from phonoprint.workers.bridge.config import AMQP_PROPERTIES, MAX_BODY_BYTES
from phonoprint.workers.bridge.selectors import Envelope

_MAX_INSPECTED_MESSAGES = 50
_MAX_LISTED_FIELDS = 40


def summarize_messages(envelopes: list[Envelope], report: Report, topic: str) -> None:
    """Report routing keys, field names and matching formats. Field values are never reported."""
    fields: set[str] = set()
    format_counts: Counter[str] = Counter()
    formats = {name: entry for name, entry in FORMATS.items() if name != "json"}
    for envelope in envelopes[:_MAX_INSPECTED_MESSAGES]:
        properties, document = envelope.properties, envelope.document
        fields.update(f"header:{name}" for name in properties.headers or ())
        fields.update(f"property:{name}" for name in AMQP_PROPERTIES if getattr(properties, name))
        fields.update(f"body:{name}" for name in (document if isinstance(document, dict) else ()))
        for name, file_format in formats.items() if len(envelope.body) <= MAX_BODY_BYTES else ():
            with suppress(BadFile):
                segments = file_format.parser(envelope.body, Options(kind=file_format.kinds[0]))
                format_counts[name] += any(item.phones or item.utterances for item in segments)
    routing_keys = format_names({envelope.routing_key for envelope in envelopes})
    report.add_success(topic, f"{len(envelopes)} messages, with keys {routing_keys}")
    report.add_success(topic, f"fields: {format_names(fields, _MAX_LISTED_FIELDS) or 'none'}")
    if matches := [f"{name} ({count})" for name, count in format_counts.most_common() if count]:
        report.add_success(topic, f"formats that find speech in the bodies: {', '.join(matches)}")
    else:
        remedy = "if the recognizer's output is a field of the body, set payload to that field"
        report.add_warning(topic, "no format finds speech in the bodies", remedy)

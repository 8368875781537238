"""Runs a bridge on a sample of its exchange's messages, and checks the parsed speech."""

from collections import Counter, defaultdict

import numpy as np

from phonoprint.daemon.amqp.topology import get_binding_keys
from phonoprint.daemon.roles.bridge import create_parser
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.tools.doctor.exchange_probe import ExchangeProbe
from phonoprint.daemon.tools.doctor.message_summary import summarize_messages
from phonoprint.daemon.tools.doctor.report import Report, format_names
from phonoprint.data.inventory import UNKNOWN_LABEL_ID, Inventory
from phonoprint.formats.time_units import PHONE_TIME_LIMITS, WORD_TIME_LIMITS, Timing
from phonoprint.model import Model
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.workers.bridge.config import BridgeConfig
from phonoprint.workers.bridge.parser import BridgeParser, ParsedMessage
from phonoprint.workers.bridge.selectors import Envelope
from phonoprint.workers.bridge.state_machine import BridgeStateMachine

_MAX_UNKNOWN_LABEL_FRACTION = 0.2
_MAX_LISTED_REASONS = 3
_WORDS = ""  # the key of word durations, among the names of phone streams


def check_bridge(
    bridge: BridgeConfig,
    probe: ExchangeProbe,
    settings: Settings,
    model: Model | None,
    report: Report,
) -> None:
    """Check the configuration of `bridge` against its exchanges, their messages and `model`."""
    topic = f"bridge {bridge.route}"
    with report.catch_errors(topic, "correct the [[bridge]] table"):
        parser = create_parser(bridge)
        if model and (unknown_streams := set(parser.streams) - set(model.inventory.streams)):
            text = f"the model has no stream {format_names(unknown_streams)}"
            remedy = f"use the model's stream names: {format_names(model.inventory.streams)}"
            report.add_failure(topic, text, remedy)
        if bridge.results_exchange:
            probe.check_writable(bridge.results_exchange, topic)
        binding_keys = [*get_binding_keys(bridge), "#"]
        if envelopes := probe.sample_messages(bridge.exchange, binding_keys, topic):
            state_machine = BridgeStateMachine(bridge, parser, settings)
            messages = _parse_envelopes(envelopes, parser, state_machine, report, topic)
            if _check_durations(messages, report, topic):
                _check_streams(messages, parser, model.inventory if model else None, report, topic)


def _parse_envelopes(
    envelopes: list[Envelope],
    parser: BridgeParser,
    state_machine: BridgeStateMachine,
    report: Report,
    topic: str,
) -> list[ParsedMessage]:
    """Return the accepted messages, and report the rejected and the unmatched ones."""
    accepted: list[ParsedMessage] = []
    reason_counts: Counter[str] = Counter()
    rejected, unmatched = [], []
    for envelope in envelopes:
        if (input_parser := parser.find_input(envelope)) is None:
            unmatched.append(envelope)
            continue
        try:
            state_machine.receive_messages(messages := input_parser.parse_message(envelope))
            accepted += messages
        except InvalidMessageError as error:
            reason_counts[str(error)] += 1
            rejected.append(envelope)
    for reason, count in reason_counts.most_common(_MAX_LISTED_REASONS):
        text = f"{count} of {len(envelopes)} messages would be rejected: {reason}"
        report.add_failure(topic, text, "correct the [[bridge]] table; a message summary follows")
    if unmatched:
        add_finding = report.add_warning if accepted or rejected else report.add_failure
        text = f"no input matches {len(unmatched)} of {len(envelopes)} messages"
        add_finding(topic, text, "if they are speech, claims or ends, correct key and when")
    if rejected or unmatched:
        summarize_messages(rejected or unmatched, report, topic)
    return accepted


def _check_durations(messages: list[ParsedMessage], report: Report, topic: str) -> bool:
    """Check the time unit of phones and words, and return whether `messages` contain speech."""
    spans: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)  # seconds, by stream
    vector_counts: Counter[str] = Counter()
    for message in messages:
        for segment in message.phone_segments:
            spans[message.stream] += zip(segment.starts, segment.ends, strict=True)
        for utterance in message.utterances:
            spans[_WORDS] += [(word.start, word.end) for word in utterance.words]
        vector_counts.update(message.embedding_stream for _ in message.embeddings)
    if messages and not any(message.is_from_caller for message in messages):
        report.add_warning(topic, "every message is of another channel or speaker", "check caller")
    elif messages and not (spans or vector_counts):
        report.add_warning(topic, "no message contains a final result", "raise --seconds")
    if not (spans or vector_counts):
        return False
    counts = [
        f"{len(values)} words" if stream == _WORDS else f"{len(values)} {stream} phones"
        for stream, values in sorted(spans.items())
    ]
    counts += [f"{count} {stream} vectors" for stream, count in sorted(vector_counts.items())]
    call_count = len({message.session_id for message in messages})
    report.add_success(topic, f"parsed {', '.join(counts)} in {call_count} calls")
    for stream, values in spans.items():
        with report.catch_errors(topic, "make the recognizer use its format's time unit"):
            limits = WORD_TIME_LIMITS if stream == _WORDS else PHONE_TIME_LIMITS
            limits.validate_times({"sample": Timing(*np.array(values).T)}, stream or "words")
    return True


def _check_streams(
    messages: list[ParsedMessage],
    parser: BridgeParser,
    inventory: Inventory | None,
    report: Report,
    topic: str,
) -> None:
    """Check that every stream has phones, with a claim and with labels that `inventory` has."""
    label_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by stream
    for message in messages:
        for segment in message.phone_segments:
            label_counts[message.stream].update(segment.labels)
    if empty_streams := set(parser.streams) - label_counts.keys():
        remedy = "check its recognizer, or remove the stream: calls wait stream_timeout for it"
        report.add_warning(topic, f"no phones in stream {format_names(empty_streams)}", remedy)
    vector_streams = {message.embedding_stream for message in messages if message.embeddings}
    if empty_streams := set(parser.embedding_streams) - vector_streams:
        remedy = "check vector; Vosk writes spk only with a speaker model (SetSpkModel)"
        report.add_warning(topic, f"no vectors in stream {format_names(empty_streams)}", remedy)
    if (label_counts or vector_streams) and not any(message.claim for message in messages):
        remedy = "set claim to the field with the identity, unless it is sent only once a call"
        report.add_warning(topic, "no message claims an identity", remedy)
    for stream, counts in label_counts.items():
        if inventory and (stream_index := inventory.stream_indices.get(stream)) is not None:
            label_ids = inventory.label_ids[stream_index]
            unknown_labels = [label for label in counts if label_ids[label] == UNKNOWN_LABEL_ID]
            unknown_count = sum(counts[label] for label in unknown_labels)
            if unknown_count > _MAX_UNKNOWN_LABEL_FRACTION * counts.total():
                text = f"the model's {stream} has no phones {format_names(unknown_labels)}"
                remedy = "train on this recognizer; for integer ids, set symbols"
                report.add_failure(topic, text, remedy)

"""Simple consumers with which the service is compared. Each runs as a separate process.

baselines.py relay URL SOURCE DESTINATION           forwards one queue to another
baselines.py discard URL NAMESPACE PARTITIONS       consumes the partitions and does nothing
baselines.py naive URL NAMESPACE PARTITIONS CALLS   an unoptimized version of the paper's method
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec
import pika
lazy from sklearn.feature_extraction import DictVectorizer
lazy from sklearn.svm import LinearSVC

lazy from phonoprint.folder import DataFolder

PROPERTIES = pika.BasicProperties(delivery_mode=2, content_type="application/msgpack")
SCORING_INTERVAL_SECONDS, DELIVERIES_PER_ACK = 2.5, 500


def consume_queues(url: str, queues: Iterable[str], on_body: Callable[[Any, bytes], None]) -> None:
    """Print "ready", then call `on_body(channel, body)` for each delivery, indefinitely."""

    def on_message(channel: Any, method: Any, _: object, body: bytes) -> None:
        on_body(channel, body)
        if method.delivery_tag % DELIVERIES_PER_ACK == 0:
            channel.basic_ack(method.delivery_tag, multiple=True)

    def on_channel_open(channel: Any) -> None:
        channel.confirm_delivery(lambda _: None)
        channel.basic_qos(prefetch_count=4 * DELIVERIES_PER_ACK)
        for queue in queues:
            channel.basic_consume(queue, on_message)
        print("ready", flush=True)

    def on_connection_open(connection: Any) -> None:
        connection.channel(on_open_callback=on_channel_open)

    pika.SelectConnection(pika.URLParameters(url), on_connection_open).ioloop.start()


def list_phone_queues(namespace: str, partition_count: str) -> list[str]:
    """Return the names of the phone partitions' queues."""
    return [f"{namespace}.phones.{index}" for index in range(int(partition_count))]


def relay_messages(url: str, source: str, destination: str) -> None:
    """Republish each message of the queue `source` to the queue `destination`."""
    consume_queues(
        url,
        [source],
        lambda channel, body: channel.basic_publish("", destination, body, PROPERTIES),
    )


def discard_messages(url: str, namespace: str, partition_count: str) -> None:
    """Consume the phone partitions without processing the messages."""
    consume_queues(url, list_phone_queues(namespace, partition_count), lambda channel, body: None)


class NgramCounter:
    """Counts one stream's unigrams and bigrams, after the paper's post-processing."""

    def __init__(self) -> None:
        self._unigrams: Counter[str] = Counter()
        self._bigrams: Counter[str] = Counter()
        self._previous_token, self._silence_seconds = "<start>", 0.0

    def add_phones(self, labels: list[str], starts: list[float], ends: list[float]) -> None:
        """Count phones of at least 30 ms, and the pauses between them. Times are in seconds."""
        for label, start, end in zip(labels, starts, ends, strict=True):
            if label in ("SIL", "pau", "int", "spk") or label.startswith("+"):
                self._silence_seconds += end - start
            elif end - start >= 0.0299:
                if self._silence_seconds > 0.5:
                    pause_tokens = ["<end>", "<start>"]
                else:
                    pause_tokens = ["<sil>"] * (self._silence_seconds > 0)
                for token in [*pause_tokens, label]:
                    self._unigrams[token] += 1
                    self._bigrams[f"{self._previous_token} {token}"] += 1
                    self._previous_token = token
                self._silence_seconds = 0.0

    def compute_probabilities(self) -> dict[str, float]:
        """Return each n-gram's relative frequency among those of its order."""
        return {
            ngram: count / total
            for counts in (self._unigrams, self._bigrams)
            for total in [counts.total()]
            for ngram, count in counts.items()
        }


def fit_stream_scorer(data: DataFolder, stream: str) -> Callable[[NgramCounter], float]:
    """Fit one SVM on 100 calls. It substitutes for every voiceprint, at the same cost."""
    background = []
    for phones in list(data.read_phones(stream).values())[:100]:
        counter = NgramCounter()
        counter.add_phones(phones.labels, phones.starts.tolist(), phones.ends.tolist())
        background.append(counter.compute_probabilities())
    vectorizer = DictVectorizer(sparse=False)
    vectors = vectorizer.fit_transform(background)
    weights = vectors.mean(axis=0) ** -0.5
    svm = LinearSVC().fit(vectors * weights, [index < 4 for index in range(len(vectors))])
    return lambda counter: svm.decision_function(
        vectorizer.transform(counter.compute_probabilities()) * weights
    )[0]


def run_naive_worker(url: str, namespace: str, partition_count: str, data_path: str) -> None:
    """Score every session at each scoring point and publish the score, with no checkpoints."""
    data = DataFolder(Path(data_path))
    scorers = {stream: fit_stream_scorer(data, stream) for stream in data.streams}
    counters_by_session = defaultdict(lambda: {stream: NgramCounter() for stream in scorers})
    watermarks_by_session = defaultdict(lambda: dict.fromkeys(scorers, 0.0))
    score_counts: Counter[str] = Counter()

    def process_message(channel: Any, body: bytes) -> None:
        message = msgspec.msgpack.decode(body)
        session_id, is_end = message["session"], message["type"] == "end"
        counters, watermarks = counters_by_session[session_id], watermarks_by_session[session_id]
        if message["type"] == "phones":
            stream = message["stream"]
            counters[stream].add_phones(message["labels"], message["starts"], message["ends"])
            watermarks[stream] = message["until"]
        next_scoring_time = (score_counts[session_id] + 1) * SCORING_INTERVAL_SECONDS
        if is_end or min(watermarks.values()) >= next_scoring_time:
            score_counts[session_id] += 1
            score = sum(scorers[stream](counter) for stream, counter in counters.items())
            update = msgspec.msgpack.encode({"session": session_id, "score": float(score)})
            channel.basic_publish(f"{namespace}.results", "update.none.naive", update, PROPERTIES)
        if is_end:
            del counters_by_session[session_id], watermarks_by_session[session_id]
            del score_counts[session_id]

    consume_queues(url, list_phone_queues(namespace, partition_count), process_message)


if __name__ == "__main__":
    _, command, *arguments = sys.argv
    commands = {"relay": relay_messages, "discard": discard_messages, "naive": run_naive_worker}
    commands[command](*arguments)

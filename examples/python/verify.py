"""Verifies one caller: `python verify.py CLAIM en.ctm hu.ctm`, with one CTM file per stream."""

import os
import sys
import uuid
from pathlib import Path
from queue import Queue

import msgpack
import pika

claim, *paths = sys.argv[1:]
namespace, session = os.environ.get("PHONOPRINT_NAMESPACE", "phonoprint"), uuid.uuid4().hex
streams = {Path(path).stem: Path(path).read_text("utf-8-sig").splitlines() for path in paths}
messages = [{"type": "open", "claim": claim, "streams": list(streams), "route": session}]
for stream, lines in streams.items():  # a live producer sends a chunk about every 0.5 s
    rows = [line.split()[2:5] for line in lines if line.strip() and not line.startswith(";")]
    chunk = {"type": "phones", "stream": stream, "seq": 0, "labels": [label for *_, label in rows]}
    chunk["starts"] = [float(start) for start, _, _ in rows]
    chunk["ends"] = [float(start) + float(duration) for start, duration, _ in rows]
    messages.append(chunk)
messages.append({"type": "end", "phone_chunks": dict.fromkeys(streams, 1)})

broker_url = os.environ.get("PHONOPRINT_BROKER", "amqp://localhost")
with pika.Connection(pika.URLParameters(broker_url)) as connection:
    channel, decisions = connection.channel(), Queue()
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.queue_bind(queue, f"{namespace}.results", f"decision.*.{session}")  # before `open`
    channel.basic_consume(queue, lambda _ch, _method, _, body: decisions.put(body), auto_ack=True)
    properties = pika.BasicProperties(content_type="application/msgpack", delivery_mode=2)
    for message in messages:
        body = msgpack.packb(message | {"session": session})
        channel.basic_publish(f"{namespace}.input", "", body, properties)
    decision = msgpack.unpackb(decisions.get(timeout=60))
print(decision["outcome"], decision["score"])

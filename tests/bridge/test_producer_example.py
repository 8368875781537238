"""The Python producer of `examples/`, against a running daemon."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.messages import build_messages, create_engine, find_trial, get_decision, send_messages

from phonoprint.data.call import Call
from phonoprint.workers.offline.playback import CallPlayback

EXAMPLE = Path(__file__).parents[2] / "examples" / "python" / "verify.py"


@pytest.mark.parametrize("is_genuine", [True, False])
def test_the_producer_example_prints_the_decision_of_the_engine(
    require_dependency, isolated_service, broker, model, dev, tmp_path, is_genuine
):
    require_dependency(find_spec("msgpack"), "the msgpack package")
    trial = find_trial(dev, is_genuine)
    streams = dev.calls[trial.call].streams.items()
    for stream, phones in streams:
        rows = zip(phones.starts, phones.ends, phones.labels, strict=True)
        lines = [f"call A {start:.2f} {end - start:.2f} {label}\n" for start, end, label in rows]
        (tmp_path / f"{stream}.ctm").write_text("".join(lines))
    settings = {
        "PHONOPRINT_BROKER": broker.url,
        "PHONOPRINT_NAMESPACE": isolated_service.names.namespace,
    }
    command = [sys.executable, EXAMPLE, trial.model, *tmp_path.glob("*.ctm")]
    output = subprocess.check_output(command, env=os.environ | settings, text=True, timeout=90)
    call = Call({name: replace(phones, log_likelihoods=None) for name, phones in streams})
    messages = build_messages(CallPlayback(call), claim=trial.model)
    expected = get_decision(send_messages(create_engine(model, dev, dev.enroll), messages))
    assert output.split() == [expected.outcome, str(expected.score)]
    assert (expected.outcome == "accept") == is_genuine

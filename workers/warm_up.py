"""Loads or compiles a model's Numba kernels, so that no live call waits for them."""

import numpy as np

from phonoprint.data.call import Call, Phones
from phonoprint.model import Model
from phonoprint.schemas.messages import Utterance, Word
from phonoprint.workers.engine import Engine
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.phone.phone_buffer import PhoneBuffer

_PHONE_COUNT, _PHONES_PER_SECOND = 40, 10


def warm_up_model(model: Model) -> None:
    """Run every kernel that a session uses. This blocks, so call it off the I/O loop."""
    inventory = model.inventory
    ids = np.arange(_PHONE_COUNT, dtype=np.int32)
    times = np.arange(_PHONE_COUNT + 1) / _PHONES_PER_SECOND
    streams = {
        stream: Phones(alphabet=labels, ids=ids % len(labels), starts=times[:-1], ends=times[1:])
        for stream, labels in zip(inventory.streams, inventory.labels, strict=True)
    }
    word = Word("hello", start=0, end=1, log_likelihood=-1.0, confidence=0.5)
    playback = CallPlayback(Call(streams), [Utterance(0, 1, (word,))], step_seconds=4)
    engine = Engine(model)
    for _ in playback.play(engine.open(streams=inventory.streams, words=True)):
        pass
    engine.results()
    if speaker_model := model.speaker:
        # Compilation depends only on array types, so an empty batch is sufficient.
        empty_batch = speaker_model.stack_voiceprints([])
        restored = speaker_model.create_accumulator(speaker_model.create_accumulator().to_bytes())
        scores = restored.score_voiceprints(empty_batch, include_recent=True)
        speaker_model.create_sequential_test().evaluate_scores(scores, np.zeros(0, bool))
        PhoneBuffer(inventory, None).select_recent(include_unread=False)
        window = speaker_model.encode_call(Call(streams))
        speaker_model.is_replay(window, [speaker_model.compute_fingerprint(window)])

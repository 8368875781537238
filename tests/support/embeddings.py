"""Simulated speaker embeddings."""

import zlib
from dataclasses import replace

import numpy as np

from phonoprint.data.call import Call
from phonoprint.data.embeddings import Embeddings
from phonoprint.speaker.trials import split_into_windows

STREAM = "xvector"


class Extractor:
    """Each vector is a common mean, plus a speaker's offset, a call's offset and noise."""

    def __init__(self, dimension=64):
        self._rng = np.random.default_rng(0)
        self._mean = self._rng.normal(size=dimension)

    def create_embeddings(self, speaker, count=5, start=0.0, seconds=3.0, hop=3.0):
        dimension = len(self._mean)
        voice = np.random.default_rng(zlib.crc32(speaker.encode())).normal(size=dimension)
        vectors = self._mean + voice + 0.3 * self._rng.normal(size=dimension)
        vectors = vectors + 0.6 * self._rng.normal(size=(count, dimension))
        starts = start + hop * np.arange(count)
        return Embeddings.from_columns(vectors.tolist(), starts, starts + seconds)

    def create_call(self, speaker, **options):
        return Call({}, embeddings={STREAM: self.create_embeddings(speaker, **options)})

    def add_embeddings(self, call, speaker):
        count = int(max(phones.ends[-1] for phones in call.streams.values()) // 3)
        return replace(call, embeddings={STREAM: self.create_embeddings(speaker, count)})


def map_vectors(call, convert):
    """Return `call` with `convert` applied to its matrix of vectors."""
    embeddings = call.embeddings[STREAM]
    vectors = np.ascontiguousarray(convert(embeddings.vectors), np.float32)
    return replace(call, embeddings={STREAM: replace(embeddings, vectors=vectors)})


def run_sequential_test(model, call, voiceprints):
    """Return the accumulator, and the test's results at each scoring point."""
    batch, test = model.stack_voiceprints(voiceprints), model.create_sequential_test()
    accumulator, results = model.create_accumulator(), []
    for window in split_into_windows(model.encode_call(call)):
        accumulator = model.create_accumulator(accumulator.to_bytes())
        accumulator.add_window(window)
        scores = accumulator.score_voiceprints(batch, include_recent=True)
        results.append(test.evaluate_scores(scores, np.zeros(len(scores), bool)))
    return accumulator, results


def find_accepted(model, call, voiceprints):
    """Return whether each voiceprint accepts `call` at any point."""
    _, results = run_sequential_test(model, call, voiceprints)
    return np.any([result.decision > 0 for result in results], axis=0)

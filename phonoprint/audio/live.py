"""Recognizes a call in progress and sends the output to a session, over any transport."""

from phonoprint.arrays import Float32Array
from phonoprint.audio.recognizer import Recognizer
from phonoprint.audio.segmenter import AudioSegment
from phonoprint.schemas.writer import SessionWriter


class LiveTranscriber:
    """Sends the phones (as `stream`) and words of each completed audio segment to `session`.

    It needs exclusive use of `recognizer` until the call ends. The caller ends `session`.
    """

    def __init__(
        self, session: SessionWriter, stream: str, recognizer: Recognizer, sample_rate: int
    ) -> None:
        self._session, self._stream, self._recognizer = session, stream, recognizer
        self._segmenter = recognizer.start_call(sample_rate)

    def add_samples(self, samples: Float32Array) -> int:
        """Add mono `samples` from -1 to 1. Blocks while decoding; returns the segment count."""
        return self._send_segments(self._segmenter.add_samples(samples))

    def flush(self) -> None:
        """Decode and send the buffered audio. Call it once, at the end of the audio."""
        self._send_segments(self._segmenter.flush())

    def _send_segments(self, segments: list[AudioSegment]) -> int:
        for segment in segments:
            recognition = self._recognizer.recognize_segment(segment)
            self._session.send_recognition(
                self._stream,
                recognition.labels,
                recognition.starts,
                recognition.ends,
                recognition.log_likelihoods,
                speech=recognition.speech,
                until=segment.end,
                utterances=recognition.utterances,
            )
        return len(segments)

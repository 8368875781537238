"""PocketSphinx's phone loop and word recognizer, with log-likelihoods on a common scale."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from pocketsphinx import Decoder, get_model_path

from phonoprint.audio.segmenter import NARROWBAND_RATE, AudioSegment, Segmenter
from phonoprint.audio.sources import Audio
from phonoprint.data.call import Call, Phones
from phonoprint.errors import BadInput
from phonoprint.formats.pocketsphinx import FILLER
from phonoprint.formats.rttm import merge_intervals
from phonoprint.formats.segments import Interval
from phonoprint.schemas.messages import Utterance, Word

_FRAMES_PER_SECOND = 100
# The search divides log scores by 1024. PocketSphinx undoes that only for lattice scores.
_SEARCH_SCALE = 1024
_SILENCE_PHONE, _SILENCE_WORD = "SIL", "<sil>"


class Recognition(NamedTuple):
    """The recognizer output for one `AudioSegment`. Times are in seconds."""

    labels: list[str]
    starts: list[float]
    ends: list[float]
    log_likelihoods: list[float]
    speech: list[Interval]
    utterances: list[Utterance]


class RecognizedCall(NamedTuple):
    """The recognizer output for a whole call."""

    call: Call
    utterances: list[Utterance]


@dataclass(frozen=True, kw_only=True)
class RecognizerOptions:
    """A path of None selects the US English file that PocketSphinx includes."""

    recognize_words: bool = True
    narrowband: bool = False
    acoustic_model: Path | None = None
    language_model: Path | None = None
    dictionary: Path | None = None


class Recognizer:
    """Decodes one call at a time. Raises `BadInput` if the models cannot be loaded."""

    def __init__(self, options: RecognizerOptions) -> None:
        self._narrowband = options.narrowband
        paths = {"hmm": options.acoustic_model, "dict": options.dictionary}
        paths["lm"] = options.language_model
        config: dict[str, Any] = {key: str(path) for key, path in paths.items() if path}
        # Scores are relative to each frame's best state among those computed. That state is the
        # same for both searches only if they compute all states.
        config |= {"loglevel": "FATAL", "compallsen": True}
        phone_config = config | {"lm": None, "dict": None, "lw": 2.0}
        word_config = config | {"fwdflat": False, "maxhmmpf": 5000}  # twice as fast, same accuracy
        try:
            if options.acoustic_model:  # its phone set may differ from that of the phone trigrams
                self._phone_decoder = Decoder(**phone_config, pip=0.05)
                self._phone_decoder.add_allphone_file("loop")
                self._phone_decoder.activate_search("loop")
            else:
                trigram_path = get_model_path("en-us/en-us-phone.lm.bin")
                self._phone_decoder = Decoder(**phone_config, allphone=trigram_path)
            self._word_decoder = Decoder(**word_config) if options.recognize_words else None
        except RuntimeError, ValueError:
            files = ", ".join(str(path) for path in paths.values() if path) or "its default models"
            raise BadInput(f"PocketSphinx cannot load {files}") from None

    def start_call(self, sample_rate: int) -> Segmenter:
        """Reset the noise estimate of the previous call, and return the new call's segmenter."""
        for decoder in filter(None, (self._phone_decoder, self._word_decoder)):
            decoder.reinit_feat()
        return Segmenter(sample_rate, self._narrowband)

    def recognize_segment(self, segment: AudioSegment) -> Recognition:
        """Decode the next segment of the current call. Blocks, and does not release the GIL."""
        if not len(segment.samples):
            return Recognition([], [], [], [], [], [])
        pcm = _convert_to_wideband(segment)
        units = _decode_utterance(self._phone_decoder, pcm)
        if all(unit.word == _SILENCE_PHONE or FILLER.fullmatch(unit.word) for unit in units):
            return Recognition([], [], [], [], [], [])  # line noise that passed the detector
        intervals = [_compute_interval(unit, segment) for unit in units]
        words = _decode_words(self._word_decoder, pcm, segment) if self._word_decoder else ()
        return Recognition(
            labels=[unit.word for unit in units],
            starts=[start for start, _ in intervals],
            ends=[end for _, end in intervals],
            log_likelihoods=[round(_SEARCH_SCALE * _compute_log_score(unit), 1) for unit in units],
            speech=[(segment.start, segment.end)],
            utterances=[Utterance(segment.start, segment.end, words)] if words else [],
        )

    def recognize_call(self, audio: Audio, stream: str) -> RecognizedCall:
        """Decode all of `audio`, with `stream` as the name of the phone stream."""
        segmenter, recognitions = self.start_call(audio.sample_rate), list[Recognition]()
        for block in audio.blocks:
            recognitions += map(self.recognize_segment, segmenter.add_samples(block))
        recognitions += map(self.recognize_segment, segmenter.flush())
        return join_recognitions(recognitions, stream)


def join_recognitions(recognitions: Iterable[Recognition], stream: str) -> RecognizedCall:
    """Concatenate consecutive `recognitions` into a call with the one phone stream `stream`."""
    parts = list(recognitions)
    phones = Phones.from_labels(
        [label for part in parts for label in part.labels],
        [start for part in parts for start in part.starts],
        [end for part in parts for end in part.ends],
        [score for part in parts for score in part.log_likelihoods],
    )
    speech = merge_intervals(interval for part in parts for interval in part.speech)
    utterances = [utterance for part in parts for utterance in part.utterances]
    return RecognizedCall(Call({stream: phones}, speech), utterances)


def _convert_to_wideband(segment: AudioSegment) -> bytes:
    if segment.sample_rate != NARROWBAND_RATE:
        return segment.samples.tobytes()
    # Zero insertion mirrors the telephone band into the empty band above it. The wideband model
    # makes fewer errors on that than on band-limited resampling.
    samples = np.zeros(2 * len(segment.samples), np.int16)
    samples[::2] = segment.samples
    return samples.tobytes()


def _decode_utterance(decoder: Any, pcm: bytes) -> list[Any]:
    decoder.start_utt()
    decoder.process_raw(pcm, full_utt=True)
    decoder.end_utt()
    return list(decoder.seg() or ())


def _compute_interval(unit: Any, segment: AudioSegment) -> Interval:
    start = segment.start + unit.start_frame / _FRAMES_PER_SECOND
    end = segment.start + (unit.end_frame + 1) / _FRAMES_PER_SECOND
    return round(min(start, segment.end), 2), round(min(end, segment.end), 2)


def _compute_log_score(unit: Any) -> float:
    return math.log(max(unit.ascore, sys.float_info.min))


def _decode_words(decoder: Any, pcm: bytes, segment: AudioSegment) -> tuple[Word, ...]:
    units = _decode_utterance(decoder, pcm)
    words, arc_scores = [], None
    for index, unit in enumerate(units):
        if FILLER.fullmatch(unit.word):
            continue
        score: float | None = _compute_log_score(unit)
        if index == len(units) - 1:  # it has no outgoing arc, and repeats the previous word's score
            score = None
        elif unit.ascore < sys.float_info.min:  # the binding's exp() underflows below -708
            arc_scores = arc_scores or read_lattice_scores(decoder)
            following = units[index + 1]
            arc = (unit.word, unit.start_frame, following.word, following.start_frame)
            score = arc_scores.get(arc)
        if score is not None and index + 2 < len(units):  # the final node has no penalty
            score -= _compute_filler_penalty(decoder, units[index + 1].word)
        start, end = _compute_interval(unit, segment)
        log_likelihood = None if score is None else round(score, 1)
        words.append(Word(unit.word, start, end, log_likelihood, round(min(unit.prob, 1), 4)))
    return tuple(words)


def _compute_filler_penalty(decoder: Any, word: str) -> float:
    """Return the log-probability that the lattice adds to an arc that enters `word`."""
    if not FILLER.fullmatch(word):
        return 0
    probability = decoder.config["silprob" if word == _SILENCE_WORD else "fillprob"]
    step = _SEARCH_SCALE * math.log(decoder.config["logbase"])  # the search's resolution, in nats
    return step * (math.log(decoder.config["pip"]) // step + math.log(probability) // step)


def read_lattice_scores(decoder: Any) -> dict[tuple[str, int, str, int], float]:
    """Return each arc's log-likelihood, keyed by the word and start frame of both its nodes."""
    with TemporaryDirectory() as directory:  # the binding exposes a lattice only as a file
        path = Path(directory, "lattice")
        decoder.get_lattice().write(str(path))
        text = path.read_text(encoding="utf-8")
    node_lines = text.partition("\nNodes ")[2].partition("\n#")[0].splitlines()[1:]
    arc_lines = text.partition("\nEdges ")[2].partition("\nEnd")[0].splitlines()[1:]
    nodes = {node: (word, int(start)) for node, word, start, *_ in map(str.split, node_lines)}
    nats_per_unit = math.log(decoder.config["logbase"])
    return {
        (*nodes[source], *nodes[target]): int(score) * nats_per_unit
        for source, target, score in map(str.split, arc_lines)
    }

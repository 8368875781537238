"""Computes the features of the words of one utterance, from that utterance alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from math import log, nan
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numba import njit
from pocketsphinx import NGramModel, get_model_path

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, Int64Array, RecordArray
from phonoprint.confidence.domain_model import DOMAIN_FEATURES, DomainModel
from phonoprint.confidence.failure_signals import (
    compute_agreement,
    count_repetitions,
    is_keyword_spotting,
    measure_speech,
)
from phonoprint.confidence.features import FEATURE_COLUMNS, FEATURE_ROW
from phonoprint.confidence.lexicon import Lexicon
from phonoprint.confidence.network import PhoneNetwork, map_stream
from phonoprint.confidence.normalization import normalize_word
from phonoprint.confidence.options import ConfidenceOptions
from phonoprint.confidence.phone_loop import (
    AlignmentInput,
    compute_alignment_scores,
    compute_loop_likelihoods,
    select_stream,
)
from phonoprint.confidence.runs import is_run_symbol
from phonoprint.confidence.word_matching import WORD_SPAN, match_words
from phonoprint.confidence.word_statistics import WordOffsets, WordStatistics
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import FRAMES_PER_SECOND, PhoneArray, ceil_to_frame
from phonoprint.schemas.messages import Utterance

NO_STREAM = -1
_NATS_PER_UNIT = log(1.0001)  # the language model's logarithms have base 1.0001
_MIN_LOG_PROBABILITY = -18.0
_WORD_CACHE_SIZE = 20_000
_FEATURE_COUNT = len(FEATURE_COLUMNS)
_CONTEXT_COLUMNS = tuple(  # a source feature's column, then those of its context features
    tuple(FEATURE_COLUMNS[name + suffix] for suffix in ("", "_before", "_after", "_around"))
    for name in ("recognizer", "lsr", "match", "domain", "prior_in_context")
)
_DOMAIN_COLUMNS = tuple(FEATURE_COLUMNS[name] for name in DOMAIN_FEATURES)
_SPEECH_COLUMN, _SPOTTED_COLUMN = FEATURE_COLUMNS["speech"], FEATURE_COLUMNS["spotted"]
_RECOGNIZED_FIELDS = ("confidence", "log_likelihood", "trigram_score", "agreement")
_OFFSET_FIELDS = tuple(f"{name}_offset" for name in WordOffsets._fields)
_LEXICAL_FIELDS = (
    "unknown",
    "frequency",
    "expected_frames",
    "character_count",
    "symbol",
    "domain_id",
    "text_hash",
    *_OFFSET_FIELDS,
)
_WORD_INPUT = np.dtype([(name, np.float64) for name in (*_RECOGNIZED_FIELDS, *_LEXICAL_FIELDS)])
_UTTERANCE_INPUT = np.dtype(
    [(name, np.float64) for name in ("confidence", "no_speech", "compression", "last_fit_after")]
)
_HASH_MODULUS = 2**53  # keeps a hash exact in float64


class WordEntry(NamedTuple):
    """The properties of a word that depend only on its text."""

    text: str  # normalized
    token: str  # for the general language model
    phones: list[str]
    phone_ids: bytes
    lexical_values: tuple[float, ...]  # in the order of _LEXICAL_FIELDS


class UtteranceFeatures(NamedTuple):
    """An utterance's feature matrix, and the alignment that it was computed from."""

    features: Float32Array
    entries: list[WordEntry]
    spans: RecordArray  # WORD_SPAN; indexes the three phone arrays
    is_covered: BoolArray  # [word, stream]
    phone_ids: Int64Array
    phone_scores: Float64Array
    phone_center_frames: Int64Array


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """The lexicon and the trained parameters that the features depend on."""

    inventory: Inventory
    lexicon: Lexicon
    network: PhoneNetwork
    statistics: WordStatistics
    domain_model: DomainModel
    lsr_stream: int  # a stream index or NO_STREAM, as is `sas_stream`
    sas_stream: int
    confusion_scores: Float64Array

    @classmethod
    def create_untrained(cls, inventory: Inventory, lexicon: Lexicon, lsr_stream: str) -> Self:
        """Return an extractor that needs no training data. It computes no SAS."""
        return cls(
            inventory=inventory,
            lexicon=lexicon,
            network=PhoneNetwork.create_untrained(inventory, lexicon),
            statistics=WordStatistics.create_default(len(lexicon.phones)),
            domain_model=DomainModel(),
            lsr_stream=inventory.stream_indices.get(lsr_stream, NO_STREAM),
            sas_stream=NO_STREAM,
            confusion_scores=np.zeros((0, 0)),
        )

    def without_training(self) -> Self:
        """Return an untrained extractor with the same inventory, lexicon and LSR stream."""
        lsr_stream = self._get_stream_name(self.lsr_stream) or ConfidenceOptions.lsr_stream
        return self.create_untrained(self.inventory, self.lexicon, lsr_stream)

    def with_inventory(self, inventory: Inventory) -> Self:
        """Return a copy for `inventory`, which keeps what was trained on the shared streams."""
        sas_name = self._get_stream_name(self.sas_stream)
        sas_stream, confusion_scores = NO_STREAM, np.zeros((0, 0))
        if mapped := map_stream(self.inventory, inventory, sas_name):
            sas_stream = inventory.stream_indices[sas_name]
            confusion_scores = self.confusion_scores.take(np.append(0, 1 + mapped.label_ids), 1)
        lsr_name = self._get_stream_name(self.lsr_stream)
        return replace(
            self,
            inventory=inventory,
            network=self.network.with_inventory(self.inventory, inventory),
            lsr_stream=inventory.stream_indices.get(lsr_name, NO_STREAM),
            sas_stream=sas_stream,
            confusion_scores=confusion_scores,
        )

    def to_parts(self) -> dict[str, Any]:
        """Return the arrays and strings to store, by archive key."""
        return {
            "lexicon": self.lexicon.text,
            "loops": np.array([self.lsr_stream, self.sas_stream]),
            "confusions": self.confusion_scores,
            **self.network._asdict(),
            "memory": msgspec.json.encode(self.statistics).decode(),
            **self.domain_model.to_parts(),
        }

    @classmethod
    def from_parts(cls, inventory: Inventory, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`. Raises KeyError or ValueError for a missing or invalid part."""
        lsr_stream, sas_stream = parts["loops"].tolist()
        return cls(
            inventory=inventory,
            lexicon=Lexicon(parts["lexicon"]),
            network=PhoneNetwork(**{name: parts[name] for name in PhoneNetwork._fields}),
            statistics=msgspec.json.decode(parts["memory"], type=WordStatistics),
            domain_model=DomainModel.from_parts(parts),
            lsr_stream=lsr_stream,
            sas_stream=sas_stream,
            confusion_scores=parts["confusions"],
        )

    def extract_features(
        self, utterance: Utterance, phones: PhoneArray, origin_frame: int
    ) -> UtteranceFeatures:
        """Compute the words' features. The frames of `phones` count from `origin_frame`."""
        entries = [self._get_entry(word.word) for word in utterance.words]
        tokens = ["<s>", "<s>", *(entry.token for entry in entries), "</s>"]
        score_ngram = _load_language_model().prob
        # Flat lists in field order, which NumPy converts faster than lists of tuples.
        span_values: list[int] = []
        input_values: list[float | None] = []  # None becomes NaN
        agreements = compute_agreement([entry.text for entry in entries], utterance.alternatives)
        end_phone = 0
        for i, (word, entry) in enumerate(zip(utterance.words, entries, strict=True)):
            start_phone, end_phone = end_phone, end_phone + len(entry.phone_ids)
            start, end = ceil_to_frame(word.start), ceil_to_frame(word.end)
            span_values += (start - origin_frame, end - origin_frame, start_phone, end_phone)
            trigram = score_ngram([tokens[i + 2], tokens[i + 1], tokens[i]])
            input_values += (word.confidence, word.log_likelihood, trigram, agreements[i])
            input_values += entry.lexical_values
        last_fit_after = (score_ngram(tokens[:-4:-1]) - score_ngram(["</s>"])) * _NATS_PER_UNIT
        spans = np.array(span_values, np.int64).view(WORD_SPAN)
        inputs = np.array(input_values, np.float64).view(_WORD_INPUT)
        scalars = (utterance.confidence, utterance.no_speech_prob, utterance.compression_ratio)
        utterance_input = np.array([*scalars, last_fit_after], np.float64).view(_UTTERANCE_INPUT)
        pronunciations = b"".join([entry.phone_ids for entry in entries])
        phone_ids = np.frombuffer(pronunciations, np.uint8).astype(np.int64)

        matches, is_covered, scores, centers = match_words(phones, spans, phone_ids, self.network)
        loop = select_stream(phones, self.lsr_stream)
        loop_likelihoods = compute_loop_likelihoods(loop, spans)
        is_spotted = is_keyword_spotting(loop, spans, self._is_silence)
        if self.sas_stream == NO_STREAM:
            sas = np.full(len(entries), nan)
        else:
            if self.sas_stream != self.lsr_stream:
                loop = select_stream(phones, self.sas_stream)
            sas = compute_alignment_scores(
                AlignmentInput(loop, spans, phone_ids),
                self.inventory.is_silence[self.sas_stream],
                self.confusion_scores,
            )
        features = _assemble_features(
            inputs, spans, matches, is_covered, loop_likelihoods, sas, utterance_input
        )
        speech = measure_speech(phones, spans, is_covered, self._is_silence)
        domain = self.domain_model.compute_features(inputs["domain_id"].astype(np.int64))
        _complete_features(features, domain, speech, is_spotted)
        return UtteranceFeatures(features, entries, spans, is_covered, phone_ids, scores, centers)

    def _get_stream_name(self, stream: int) -> str:
        return "" if stream == NO_STREAM else self.inventory.streams[stream]

    @cached_property
    def _is_silence(self) -> BoolArray:
        """The inventory's `is_silence`, padded to a matrix."""
        rows = self.inventory.is_silence
        matrix = np.zeros((len(rows), max(map(len, rows), default=0)), bool)
        for stream, row in enumerate(rows):
            matrix[stream, : len(row)] = row
        return matrix

    @cached_property
    def _get_entry(self) -> Callable[[str], WordEntry]:
        return lru_cache(_WORD_CACHE_SIZE)(self._create_entry)

    def _create_entry(self, word: str) -> WordEntry:
        text = normalize_word(word)
        phones, phone_ids, is_listed = self.lexicon.pronounce_word(word)
        token = text if text.isascii() and text.isprintable() and text else "<unknown>"
        frequency = max(_load_language_model().prob([token]) * _NATS_PER_UNIT, _MIN_LOG_PROBABILITY)
        expected_frames = self.statistics.predict_frame_count(phone_ids) if phone_ids else nan
        offsets = self.statistics.get_offsets(text)
        lexical_values = (
            float(not is_listed),
            frequency,
            expected_frames,
            len(text),
            is_run_symbol(word),
            self.domain_model.get_token_id(text),
            hash(text) % _HASH_MODULUS,
            *offsets,
        )
        return WordEntry(text, token, phones, phone_ids, lexical_values)


@cache
def _load_language_model() -> NGramModel:
    """Load PocketSphinx's English trigrams. `prob` takes a word, then its history, newest first."""
    return NGramModel.readfile(get_model_path("en-us/en-us.lm.bin"))


@njit(cache=True, nogil=True)
def _compute_phone_rate(spans: RecordArray, first_word: int, last_word: int) -> float:
    """Return phones per second from `first_word` to `last_word` inclusive, excluding pauses."""
    frame_count = 0
    for word in range(first_word, last_word + 1):
        frame_count += spans[word]["end_frame"] - spans[word]["start_frame"]
    phone_count = spans[last_word]["end_phone"] - spans[first_word]["start_phone"]
    return float(FRAMES_PER_SECOND * phone_count / max(frame_count, 1))


@njit(cache=True, nogil=True)
def _assemble_features(
    inputs: RecordArray,
    spans: RecordArray,
    matches: RecordArray,
    is_covered: BoolArray,
    loop_likelihoods: Float64Array,
    sas: Float64Array,
    utterance_input: RecordArray,
) -> Float32Array:
    """Return the feature matrix, except for the columns that `_complete_features` sets."""
    word_count, utterance = len(spans), utterance_input[0]
    repetitions = count_repetitions(inputs["text_hash"].astype(np.int64), inputs["symbol"] > 0)
    rows = np.empty(word_count, FEATURE_ROW)
    utterance_rate = _compute_phone_rate(spans, 0, word_count - 1) if word_count else 0.0
    for i in range(word_count):
        row, word, span, match = rows[i], inputs[i], spans[i], matches[i]
        before, after = max(i - 1, 0), min(i + 1, word_count - 1)
        frame_count = max(span["end_frame"] - span["start_frame"], 1)
        phone_count = max(span["end_phone"] - span["start_phone"], 1)

        has_confidence = not np.isnan(word["confidence"])
        confidence = word["confidence"] if has_confidence else utterance["confidence"]
        row["recognizer"] = confidence
        row["phrase"] = utterance["confidence"] if has_confidence else np.nan
        row["no_speech"], row["compression"] = utterance["no_speech"], utterance["compression"]
        row["repetition"], row["agreement"] = repetitions[i], word["agreement"]
        clipped = confidence if np.isnan(confidence) else min(max(confidence, 1e-4), 1 - 1e-4)
        row["recognizer_odds"] = np.log(clipped / (1 - clipped))

        likelihood = word["log_likelihood"] / frame_count
        row["lsr"] = lsr = likelihood - loop_likelihoods[i]
        row["lsr_total"], row["lsr_for_word"] = lsr * frame_count, lsr - word["lsr_offset"]
        row["likelihood"] = np.nan if np.isnan(lsr) else likelihood
        row["sas"] = sas[i]
        row["rsr"] = utterance_rate - _compute_phone_rate(spans, before, after)

        stream_count = is_covered[i].sum()
        row["streams"] = stream_count if stream_count else np.nan
        row["match"] = match["match"]
        row["match_for_word"] = match["match"] - word["match_offset"]
        row["match_total"], row["match_worst"] = match["match_total"], match["match_worst"]
        row["match_path"], row["squeezed"] = match["match_path"], match["squeezed"]
        row["silence"], row["silence_before"] = match["silence"], match["silence_before"]

        row["length"], row["pace"] = np.log(phone_count), np.log(frame_count / phone_count)
        row["stretch"] = np.log(frame_count / word["expected_frames"]) - word["stretch_offset"]
        pause = span["start_frame"] - spans[before]["end_frame"] if i else FRAMES_PER_SECOND
        row["pause"] = np.log(1 + min(max(pause, 0), FRAMES_PER_SECOND))

        rows[before]["pause_after"], row["pause_after"] = row["pause"], rows[0]["pause"]

        row["word_count"], row["symbol"] = np.log(word_count), word["symbol"]
        row["characters"] = np.log1p(word["character_count"])
        row["unknown"], row["prior"] = word["unknown"], word["prior_offset"]
        row["frequency"] = word["frequency"]
        row["fit_before"] = max(word["trigram_score"] * _NATS_PER_UNIT, _MIN_LOG_PROBABILITY)
        next_fit = max(inputs[after]["trigram_score"] * _NATS_PER_UNIT, _MIN_LOG_PROBABILITY)
        fit_after = next_fit - inputs[after]["frequency"]
        row["fit_after"] = fit_after if after > i else utterance["last_fit_after"]
    return rows.view(np.float32).reshape(word_count, _FEATURE_COUNT)


@njit(cache=True, nogil=True)
def _complete_features(
    features: Float32Array, domain: Float64Array, speech: Float64Array, is_spotted: bool
) -> None:
    """Set the in-domain, `speech`, `spotted` and context columns of `features`."""
    for i in range(len(features)):
        for source, column in enumerate(_DOMAIN_COLUMNS):
            features[i, column] = domain[i, source]
        features[i, _SPEECH_COLUMN] = speech[i]
        features[i, _SPOTTED_COLUMN] = 1 if is_spotted else np.nan
    _fill_context_features(features)


@njit(cache=True, nogil=True)
def _fill_context_features(features: Float32Array) -> None:
    """Set the context features. At either end, the utterance's mean replaces the neighbor."""
    for source, before, after, around in _CONTEXT_COLUMNS:
        total, present_count = 0.0, 0
        for value in features[:, source]:
            if not np.isnan(value):
                total, present_count = total + value, present_count + 1
        mean = total / present_count if present_count else np.nan
        for i in range(len(features)):
            features[i, before] = features[i - 1, source] if i else mean
            features[i, after] = features[i + 1, source] if i + 1 < len(features) else mean
            features[i, around] = mean

"""The word confidence model: features in the phone worker, inference in the fusion worker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib.resources import files
from itertools import starmap
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numba import njit

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, Int64Array, RecordArray
from phonoprint.confidence.extraction import FeatureExtractor
from phonoprint.confidence.features import FEATURE_COLUMNS, FEATURE_NAMES, decode_features
from phonoprint.confidence.lexicon import ARPABET, Lexicon
from phonoprint.confidence.options import ConfidenceOptions
from phonoprint.confidence.perceptron import Perceptron
from phonoprint.confidence.rules import RuleBase
from phonoprint.confidence.runs import JointCalibration, Run, find_runs
from phonoprint.confidence.sugeno import SugenoSystem
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import PhoneArray
from phonoprint.errors import BadInput
from phonoprint.formats.text import read_text
from phonoprint.schemas.messages import Utterance

_FORMAT_VERSION = 2  # format 1 has no in-domain language model and no joint calibration
_DEFAULT_JOINT_CALIBRATION = JointCalibration()
# Each source of evidence: the feature that is missing without it, and its features' name prefixes.
_EVIDENCE_PREFIXES = {
    "recognizer": ("recognizer",),
    "lsr": ("lsr", "likelihood"),
    "sas": ("sas",),
    "streams": ("streams", "match", "squeezed", "silence", "speech"),
}
_EVIDENCE_COLUMNS = tuple(FEATURE_COLUMNS[name] for name in _EVIDENCE_PREFIXES)


class WordMeasurements(NamedTuple):
    """One entry per word of an utterance."""

    features: Float32Array
    evidence: list[list[str]]  # the sources that its confidence depends on
    phones: list[list[str]]
    phone_confidences: list[list[float]]


class UtteranceScores(NamedTuple):
    """The confidences of an utterance's words, of all of them together, and of its runs."""

    features: Float32Array
    word_confidences: list[float]
    confidence: float | None  # None if there are no words
    runs: list[Run]


class PhoneCalibration(NamedTuple):
    """Maps a phone's score to the log-odds that it is correct although its word is not."""

    intercept: float = -1.0
    slope: float = 0.8


@dataclass(frozen=True, eq=False)
class ConfidenceModel:
    """A feature extractor, and a classifier that maps its features to a probability."""

    extractor: FeatureExtractor
    classifier: SugenoSystem | Perceptron
    phone_calibration: PhoneCalibration
    utterance_calibration: JointCalibration = _DEFAULT_JOINT_CALIBRATION
    run_calibration: JointCalibration = _DEFAULT_JOINT_CALIBRATION
    feature_names: ClassVar[tuple[str, ...]] = FEATURE_NAMES

    def measure_words(
        self, utterance: Utterance, phones: PhoneArray, origin_frame: int
    ) -> WordMeasurements:
        """Measure the words of `utterance`. The frames of `phones` count from `origin_frame`."""
        words = self.extractor.extract_features(utterance, phones, origin_frame)
        confidences, block_indices = self.classifier.evaluate_features(words.features)
        masks = _compute_evidence_masks(
            words.features, words.is_covered, self._is_source_used, block_indices
        )
        intercept, slope = self.phone_calibration
        phone_confidences = _compute_phone_confidences(
            confidences, words.spans, words.phone_scores, intercept, slope
        ).tolist()
        ranges = zip(
            words.spans["start_phone"].tolist(), words.spans["end_phone"].tolist(), strict=True
        )
        return WordMeasurements(
            features=words.features,
            evidence=[self._get_evidence_names(mask).copy() for mask in masks.tolist()],
            phones=[entry.phones.copy() for entry in words.entries],
            phone_confidences=[phone_confidences[start:end] for start, end in ranges],
        )

    def compute_confidences(self, features: Float32Array) -> Float64Array:
        """Return the probability that each word, a row of `features`, is correct."""
        confidences, _ = self.classifier.evaluate_features(features)
        return confidences

    def score_utterance(self, utterance: Utterance, features: bytes) -> UtteranceScores:
        """Score `utterance` from the bytes of the feature matrix that `measure_words` returned."""
        matrix = decode_features(features, len(utterance.words))
        confidences = self.compute_confidences(matrix).tolist()
        runs = [
            Run(kind, start, end, self.run_calibration.combine_confidences(confidences[start:end]))
            for kind, start, end in find_runs([word.word for word in utterance.words])
        ]
        joint = self.utterance_calibration.combine_confidences(confidences) if confidences else None
        return UtteranceScores(matrix, confidences, joint, runs)

    def with_inventory(self, inventory: Inventory) -> Self:
        """Return a copy for `inventory`. It ignores the streams that it was not trained on."""
        return replace(self, extractor=self.extractor.with_inventory(inventory))

    def require_rules(self) -> RuleBase:
        """Return the rule base. Raises BadInput if the classifier is an MLP."""
        if not isinstance(self.classifier, SugenoSystem):
            raise BadInput("this model's word confidence is an MLP, which has no rules")
        return self.classifier.rule_base

    def with_rules(self, path: Path) -> Self:
        """Return a copy that classifies with the rule file at `path`. Raises BadFile."""
        return replace(self, classifier=SugenoSystem(RuleBase.parse(read_text(path), path)))

    def to_parts(self) -> dict[str, Any]:
        """Return the arrays and strings to store, by archive key."""
        parts = self.extractor.to_parts()
        parts["format"] = np.array(_FORMAT_VERSION)
        parts["phone_curve"] = np.array(self.phone_calibration)
        parts["joint_exponents"] = np.array([self.utterance_calibration, self.run_calibration])
        if isinstance(self.classifier, SugenoSystem):
            return parts | {"rules": str(self.classifier.rule_base)}
        return parts | {f"mlp_{name}": part for name, part in self.classifier._asdict().items()}

    @classmethod
    def from_parts(cls, inventory: Inventory, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`. Raises BadInput for damaged parts or an unsupported format."""
        try:
            if (version := int(parts["format"])) > _FORMAT_VERSION:
                raise BadInput(f"word confidence format {version} needs a newer phonoprint")
            classifier = (
                SugenoSystem(RuleBase.parse(parts["rules"], "the model's rules"))
                if "rules" in parts
                else Perceptron(**{name: parts[f"mlp_{name}"] for name in Perceptron._fields})
            )
            intercept, slope = parts["phone_curve"].tolist()
            extractor = FeatureExtractor.from_parts(inventory, parts)
            exponents = parts["joint_exponents"].tolist() if version > 1 else []
            joint = starmap(JointCalibration, exponents)
            return cls(extractor, classifier, PhoneCalibration(intercept, slope), *joint)
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"the model's word confidence is damaged ({error})") from None

    @cached_property
    def _is_source_used(self) -> BoolArray:
        """[block, source]: whether a block reads a feature of that source of evidence."""
        sources = _EVIDENCE_PREFIXES.values()
        return np.array(
            [
                [any(name.startswith(prefixes) for name in names) for prefixes in sources]
                for names in self.classifier.features_by_block
            ]
        )

    @cached_property
    def _get_evidence_names(self) -> Callable[[int], list[str]]:
        return lru_cache(1024)(self._decode_evidence_mask)

    def _decode_evidence_mask(self, mask: int) -> list[str]:
        extractor, source_count = self.extractor, len(_EVIDENCE_PREFIXES)
        is_used = {source: mask >> bit & 1 for bit, source in enumerate(_EVIDENCE_PREFIXES)}
        streams = [
            f"phones:{name}"
            for stream, name in enumerate(extractor.inventory.streams)
            if (is_used["streams"] and mask >> (source_count + stream) & 1)
            or (is_used["lsr"] and stream == extractor.lsr_stream)
            or (is_used["sas"] and stream == extractor.sas_stream)
        ]
        return ["recognizer"] * is_used["recognizer"] + ["likelihood"] * is_used["lsr"] + streams


@njit(cache=True, nogil=True)
def _compute_evidence_masks(
    features: Float32Array, is_covered: BoolArray, is_used: BoolArray, block_indices: Int64Array
) -> Int64Array:
    """Return per word a bit for each source that is present and used, then one for each stream."""
    masks = np.zeros(len(features), np.int64)
    for word in range(len(features)):
        for source, column in enumerate(_EVIDENCE_COLUMNS):
            if is_used[block_indices[word], source] and not np.isnan(features[word, column]):
                masks[word] |= 1 << source
        for stream in range(is_covered.shape[1]):
            if is_covered[word, stream]:
                masks[word] |= 1 << (len(_EVIDENCE_COLUMNS) + stream)
    return masks


@njit(cache=True, nogil=True)
def _compute_phone_confidences(
    word_confidences: Float64Array,
    spans: RecordArray,
    phone_scores: Float64Array,
    intercept: float,
    slope: float,
) -> Float64Array:
    """Return P(word correct) + P(word incorrect) * P(phone correct | word incorrect), rounded."""
    confidences = np.empty(len(phone_scores))
    for word, confidence in enumerate(word_confidences):
        for i in range(spans[word]["start_phone"], spans[word]["end_phone"]):
            conditional = 1 / (1 + np.exp(-intercept - slope * phone_scores[i]))
            confidences[i] = np.rint(1e4 * (confidence + (1 - confidence) * conditional)) / 1e4
    return confidences


def load_built_in_rules(name: str) -> RuleBase:
    """Load `default` (for no training), `adapted` (for no references) or `failure`."""
    resource = files("phonoprint.confidence") / f"{name}.rules"
    return RuleBase.parse(resource.read_text(encoding="utf-8"), resource.name)


def create_default_inventory() -> Inventory:
    """Return one English stream in ARPAbet, as PocketSphinx and Kaldi's recipes write it."""
    stressed = [phone + stress for phone in ARPABET if phone[0] in "AEIOU" for stress in "012"]
    labels = [*ARPABET, *stressed]
    return Inventory({ConfidenceOptions.lsr_stream: [*labels, *map(str.lower, labels), "SIL"]})


def create_default_confidence_model(inventory: Inventory) -> ConfidenceModel:
    """Return a model with the built-in rules, which need no training."""
    return ConfidenceModel(
        FeatureExtractor.create_untrained(inventory, Lexicon(), ConfidenceOptions.lsr_stream),
        SugenoSystem(load_built_in_rules("default")),
        PhoneCalibration(),
    )

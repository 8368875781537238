"""Trains word confidence on cross-fitted features.

No training word is scored by a table or network that was fitted to its speaker.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

from phonoprint.arrays import BoolArray, Float32Array, Float64Array
from phonoprint.confidence import baselines
from phonoprint.confidence.domain_training import (
    NO_FOLD,
    Sentence,
    find_shared_words,
    fit_domain_models,
)
from phonoprint.confidence.examples import (
    EncodedCall,
    LabeledWords,
    concatenate_labels,
    read_examples,
)
from phonoprint.confidence.extraction import NO_STREAM, FeatureExtractor
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.joint_training import fit_joint_calibration
from phonoprint.confidence.labeling import CORRECT, INCORRECT, UNLABELED
from phonoprint.confidence.lexicon import Lexicon
from phonoprint.confidence.model import ConfidenceModel, PhoneCalibration, load_built_in_rules
from phonoprint.confidence.network_training import AlignedSegment, NetworkTrainer
from phonoprint.confidence.normalization import NUMBER_WORDS, is_identifier, normalize_word
from phonoprint.confidence.options import ConfidenceOptions
from phonoprint.confidence.perceptron import Perceptron
from phonoprint.confidence.phone_loop import AlignmentInput, fit_confusion_scores, select_stream
from phonoprint.confidence.rules import RuleBase
from phonoprint.confidence.runs import find_runs
from phonoprint.confidence.sugeno import SugenoSystem
from phonoprint.confidence.tuning import tune_rules
from phonoprint.confidence.word_statistics import WordStatistics
from phonoprint.data.inventory import Inventory
from phonoprint.errors import BadInput
from phonoprint.folder import DataFolder
from phonoprint.formats.stm import flatten_transcript
from phonoprint.progress import track

log = logging.getLogger(__name__)
_MIN_CLASS_SIZE = 10  # correct, and incorrect, words or phones needed for a supervised fit
_NETWORK_FOLDS, _STATISTICS_FOLDS = 4, 12  # the second must be a multiple of the first
# Speakers who must say a word or N-gram for it to be stored. If no speaker has several calls, the
# names may be those of calls, and two of them one person.
_MIN_SPEAKERS, _MIN_SINGLE_CALL_SPEAKERS = 2, 3
_LOW_CONFIDENCE_QUANTILE = 0.4  # unlabeled words below it train neither the network nor SAS


class ConfidenceTrainer:
    """Trains the feature extractor once; `fit_model` then fits any method to its features."""

    def __init__(
        self,
        directories: Sequence[DataFolder],
        inventory: Inventory,
        options: ConfidenceOptions,
        *,
        use_references: bool = True,
        untrained: FeatureExtractor | None = None,
    ) -> None:
        self._examples = examples = [
            example
            for directory in directories
            for example in read_examples(directory, inventory, use_references=use_references)
        ]
        self.labels = concatenate_labels(examples)
        self.is_labeled = self.labels != UNLABELED
        counts = [int((self.labels == label).sum()) for label in (CORRECT, INCORRECT)]
        self._is_supervised = min(counts) >= _MIN_CLASS_SIZE
        if any(counts) and not self._is_supervised:
            log.warning("%d correct and %d incorrect words are too few to tune rules on", *counts)
        lexicon = Lexicon.from_file(options.lexicon) if options.lexicon else Lexicon()
        self._untrained = untrained or FeatureExtractor.create_untrained(
            inventory, lexicon, options.lsr_stream
        )
        lexicon = self._untrained.lexicon
        self._word_counts = [len(example.labels) for example in examples]
        words = [word for example in examples for word in example.utterance.words]
        self._texts = np.array([normalize_word(word.word) for word in words], object)
        if self._untrained.lsr_stream == NO_STREAM and any(word.log_likelihood for word in words):
            log.warning(
                "lsr_stream %s is not in the data; ignoring likelihoods", options.lsr_stream
            )
        speakers = [example.call.speaker for example in examples]
        speaker_count, call_count = len(set(speakers)), len({example.call for example in examples})
        has_repeat_callers = speaker_count < call_count
        self._min_speaker_count = _MIN_SPEAKERS if has_repeat_callers else _MIN_SINGLE_CALL_SPEAKERS
        if speaker_count == 1 and has_repeat_callers:
            log.warning("all calls have one speaker, so no words are stored; is utt2spk missing?")
            speakers = [example.call.name for example in examples]
            self._min_speaker_count = call_count + 1
        _, self._speaker_ids = np.unique(speakers, return_inverse=True)

        self._extracted = [example.extract_features(self._untrained) for example in examples]
        estimates, _ = SugenoSystem(load_built_in_rules("default")).evaluate_features(self.features)
        self._correct_probabilities = np.where(self.is_labeled, self.labels, estimates)
        is_confident = estimates >= np.quantile(estimates, _LOW_CONFIDENCE_QUANTILE)
        is_assumed_correct = np.where(self.is_labeled, self.labels == CORRECT, is_confident)
        self._word_masks = self._split_by_example(is_assumed_correct)
        self._network_trainer = NetworkTrainer(examples, self._word_masks, inventory, lexicon)
        self.extractor = self._cross_fit_extractor()

    @property
    def features(self) -> Float32Array:
        """The cross-fitted features of all training words."""
        return np.concatenate([words.features for words in self._extracted])

    def fit_model(self, method: str) -> ConfidenceModel:
        """Fit one of `options.METHODS`. Raises BadInput if the data lacks what `method` needs."""
        fitted = self._fit_classifier(method)
        classifier = SugenoSystem(fitted) if isinstance(fitted, RuleBase) else fitted
        model = ConfidenceModel(self.extractor, classifier, self._phone_calibration)
        return self._calibrate_joint_confidences(model) if self._is_supervised else model

    def _calibrate_joint_confidences(self, model: ConfidenceModel) -> ConfidenceModel:
        confidences = self._split_by_example(model.compute_confidences(self.features))
        rows = list(zip(self._examples, confidences, strict=True))
        runs = (
            (values[start:end], example.labels[start:end])
            for example, values in rows
            for _, start, end in find_runs([word.word for word in example.utterance.words])
        )
        utterances = ((values, example.labels) for example, values in rows)
        return replace(
            model,
            utterance_calibration=fit_joint_calibration(utterances),
            run_calibration=fit_joint_calibration(runs),
        )

    def _split_by_example[T: np.generic](self, values: NDArray[T]) -> list[NDArray[T]]:
        return np.split(values, np.cumsum(self._word_counts)[:-1])

    def _fit_classifier(self, method: str) -> RuleBase | Perceptron:
        if method in ("paper", "paper3"):
            if method == "paper3" and not self._is_continuous:
                log.warning("the speech is not continuous, so RSR is excluded")
            include_rsr = method == "paper3" and self._is_continuous
            return baselines.build_paper_rules(self.features, include_rsr=include_rsr)
        if not self._is_supervised:
            if method == "best":
                return load_built_in_rules("adapted")
            raise BadInput(
                f"the method {method} needs a reference.stm that labels at least "
                f"{_MIN_CLASS_SIZE} words correct and {_MIN_CLASS_SIZE} incorrect"
            )
        features = self.features[self.is_labeled]
        is_correct = self.labels[self.is_labeled] == CORRECT
        if method == "best":
            weights = self._compute_word_weights()[self.is_labeled]
            words = LabeledWords(features, is_correct.astype(float), weights)
            excluded = () if self._is_continuous else ("rsr",)
            rule_base = tune_rules(words, excluded, use_conjunctions=self._is_narrow_domain)
            return _add_recognizer_blocks(rule_base)
        names = baselines.select_input_features(method, features, is_continuous=self._is_continuous)
        fit = baselines.fit_perceptron if method == "mlp" else baselines.fit_bayesian_classifier
        return fit(features, is_correct, names)

    @cached_property
    def _is_continuous(self) -> bool:
        """Whether most words are in runs of three or more, with pauses under 0.3 s."""
        continues_run = self.features[:, FEATURE_COLUMNS["pause"]] < np.log(30)
        run_lengths = np.bincount(np.cumsum(~continues_run))
        return bool(run_lengths[run_lengths >= 3].sum() > run_lengths.sum() / 2)

    @property
    def _is_narrow_domain(self) -> bool:
        """Whether most words are in phrases that other speakers say too.

        Otherwise, rules with several conditions fit the training words and not new ones.
        """
        support = self.features[:, FEATURE_COLUMNS["domain_trigram"]]
        return self._is_continuous and bool((support > support.min()).mean() > 0.5)

    def _compute_word_weights(self) -> Float64Array:
        """Down-weight a word that one speaker repeats: repeats say little about other speakers."""
        speaker_ids = self._speaker_ids.repeat(self._word_counts).tolist()
        keys = list(zip(speaker_ids, self._texts, strict=True))
        counts = Counter(keys)
        return np.array([counts[key] ** -0.5 for key in keys])

    def _cross_fit_extractor(self) -> FeatureExtractor:
        """Recompute each fold's features from the other folds; return the extractor of all data."""
        folds = self._speaker_ids % _NETWORK_FOLDS
        extractors = {}
        for fold in track([NO_FOLD, *np.unique(folds).tolist()], "Training phone networks"):
            is_held_out = folds == fold
            extractors[fold] = self._fit_phone_models(is_held_out & ~is_held_out.all())
            self._update_features(is_held_out, extractors[fold])
        features, folds = self.features, self._speaker_ids % _STATISTICS_FOLDS
        sentences = list(self._iterate_sentences())
        domain_models = fit_domain_models(sentences, _STATISTICS_FOLDS, self._min_speaker_count)
        for fold in [*np.unique(folds).tolist(), NO_FOLD]:
            extractor = replace(
                extractors[fold if fold == NO_FOLD else fold % _NETWORK_FOLDS],
                statistics=self._fit_word_statistics(features, is_held_out=folds == fold),
                domain_model=domain_models[fold],
            )
            self._update_features(folds == fold, extractor)
        return extractor

    def _iterate_sentences(self) -> Iterator[Sentence]:
        """Yield the recognizer's utterances, then the reference segments."""
        speaker_ids = {}
        for example, words, speaker_id in zip(
            self._examples, self._extracted, self._speaker_ids.tolist(), strict=True
        ):
            speaker_ids[example.call], texts = speaker_id, [entry.text for entry in words.entries]
            yield Sentence(speaker_id, texts, not example.call.references, example.labels)
        for call, speaker_id in speaker_ids.items():
            for reference in call.references:
                if texts := [*map(normalize_word, flatten_transcript(reference.transcript or []))]:
                    yield Sentence(speaker_id, texts, is_transcript=True)

    def _update_features(self, example_mask: BoolArray, extractor: FeatureExtractor) -> None:
        for i in np.flatnonzero(example_mask):
            self._extracted[i] = self._examples[i].extract_features(extractor)

    def _fit_phone_models(self, is_held_out: BoolArray) -> FeatureExtractor:
        """Fit the phone network and SAS's confusion scores without the held-out examples."""
        untrained = self._untrained
        held_out_calls = {example.call for example in compress(self._examples, is_held_out)}
        if (network := self._network_trainer.fit_network(held_out_calls)) is None:
            return untrained
        streams = np.flatnonzero(network.first_inputs).tolist()
        stream = untrained.lsr_stream if untrained.lsr_stream in streams else streams[0]
        rows = zip(self._examples, self._extracted, self._word_masks, strict=True)
        utterances = [
            AlignmentInput(
                select_stream(example.phones, stream), words.spans[mask], words.phone_ids
            )
            for example, words, mask in compress(rows, ~is_held_out)
        ]
        is_silence = untrained.inventory.is_silence[stream]
        scores = fit_confusion_scores(utterances, is_silence, len(untrained.lexicon.phones))
        return replace(untrained, network=network, sas_stream=stream, confusion_scores=scores)

    def _fit_word_statistics(
        self, features: Float32Array, is_held_out: BoolArray
    ) -> WordStatistics:
        rows = ~is_held_out.repeat(self._word_counts) & (
            self.is_labeled | (not self._is_supervised)
        )
        if not rows.any():
            return self._untrained.statistics
        spans = np.concatenate([words.spans for words in self._extracted])[rows]
        texts = self._texts[rows].tolist()
        speaker_ids = self._speaker_ids.repeat(self._word_counts)[rows].tolist()
        shared = find_shared_words(zip(speaker_ids, texts, strict=True), self._min_speaker_count)
        return WordStatistics.fit(
            words=texts,
            stored_words={text for text in shared if not is_identifier(text)} | NUMBER_WORDS,
            correct_probabilities=self._correct_probabilities[rows],
            phone_counts=self._phone_counts[rows],
            frame_counts=(spans["end_frame"] - spans["start_frame"]).clip(1).astype(float),
            lsr=features[rows, FEATURE_COLUMNS["lsr"]].astype(float),
            match=features[rows, FEATURE_COLUMNS["match"]].astype(float),
        )

    @cached_property
    def _phone_counts(self) -> Float64Array:
        """[word, phone]: the occurrences of each phone in each word's pronunciation."""
        id_count = len(self._untrained.lexicon.phones) + 1
        entries = (entry for words in self._extracted for entry in words.entries)
        phone_ids = (np.frombuffer(entry.phone_ids, np.uint8) for entry in entries)
        return np.array([np.bincount(ids, minlength=id_count)[1:] for ids in phone_ids], float)

    @cached_property
    def _phone_calibration(self) -> PhoneCalibration:
        """A regression on the phones of incorrect words, against the aligned reference."""
        segments_by_call: dict[EncodedCall, list[AlignedSegment]] = {}
        for segment in self._network_trainer.segments:
            segments_by_call.setdefault(segment.call, []).append(segment)
        scores, is_correct = [], []
        for example, words in zip(self._examples, self._extracted, strict=True):
            word_mask = (example.labels == INCORRECT) & words.is_covered.any(axis=1)
            phone_mask = word_mask.repeat(words.spans["end_phone"] - words.spans["start_phone"])
            for segment in segments_by_call.get(example.call, ()) if phone_mask.any() else ():
                frames = words.phone_center_frames - segment.start_frame
                mask = phone_mask & (frames >= 0) & (frames < len(segment.targets))
                scores += words.phone_scores[mask].tolist()
                is_correct += (segment.targets[frames[mask]] == words.phone_ids[mask]).tolist()
        if min(is_correct.count(True), is_correct.count(False)) < _MIN_CLASS_SIZE:
            return PhoneCalibration()
        regression = LogisticRegression().fit(np.array(scores)[:, None], is_correct)
        intercept, slope = regression.intercept_.item(), regression.coef_.item()
        return PhoneCalibration(round(intercept, 3), round(slope, 3))


def _add_recognizer_blocks(rule_base: RuleBase) -> RuleBase:
    """Insert built-in blocks for the recognizer's confidence, if the training words had none.

    They follow the LSR blocks: that confidence is better evidence than anything but LSR.
    """
    blocks = rule_base.blocks
    if any("recognizer" in block.required_features for block in blocks):
        return rule_base
    built_in_blocks = [
        block
        for block in load_built_in_rules("adapted").blocks
        if "recognizer" in block.required_features and "lsr" not in block.required_features
    ]
    index = sum("lsr" in block.required_features for block in blocks)
    return RuleBase([*blocks[:index], *built_in_blocks, *blocks[index:]])

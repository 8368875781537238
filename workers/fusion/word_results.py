"""Converts an utterance's confidence features to scored words and runs."""

from math import isnan
from typing import TypedDict

from phonoprint.schemas.evidence import WordEvidence
from phonoprint.schemas.results import ScoredRun, ScoredWord
lazy from phonoprint.confidence import ConfidenceModel


class ConfidenceFields(TypedDict):
    """The fields of a `Confidences` result that the model computes."""

    words: list[ScoredWord]
    confidence: float | None
    runs: list[ScoredRun]


def build_confidence_fields(model: ConfidenceModel, evidence: WordEvidence) -> ConfidenceFields:
    """Score an utterance, and attach each word's features if the session requested them."""
    context, words, names = evidence.context, evidence.utterance.words, model.feature_names
    scores = model.score_utterance(evidence.utterance, evidence.features)
    features, confidences = scores.features, scores.word_confidences
    scored_words = [
        ScoredWord(
            word=word.word,
            start=word.start,
            end=word.end,
            confidence=confidences[index],
            accepted=confidences[index] >= context.word_threshold,
            evidence=evidence.evidence[index],
            phones=evidence.phones[index],
            phone_confidences=evidence.phone_confidences[index],
            features=_name_features(names, features[index].tolist()) if context.features else None,
        )
        for index, word in enumerate(words)
    ]
    runs = [ScoredRun(**run._asdict()) for run in scores.runs]
    return ConfidenceFields(words=scored_words, confidence=scores.confidence, runs=runs)


def _name_features(names: tuple[str, ...], values: list[float]) -> dict[str, float | None]:
    return {
        name: None if isnan(value) else value for name, value in zip(names, values, strict=True)
    }

"""Explains a word's confidence: its features, and the rules that fired."""

from collections.abc import Iterator
from math import isnan

from phonoprint.confidence.examples import read_examples
from phonoprint.confidence.features import FEATURE_DESCRIPTIONS
from phonoprint.confidence.model import ConfidenceModel, WordMeasurements
from phonoprint.confidence.normalization import normalize_word
from phonoprint.confidence.sugeno import SugenoSystem
from phonoprint.errors import BadInput
from phonoprint.evaluation.report import Table
from phonoprint.folder import DataFolder


def explain_words(
    model: ConfidenceModel,
    directory: DataFolder,
    call_name: str | None = None,
    text: str | None = None,
    seconds: float | None = None,
) -> Iterator[list[str]]:
    """Yield the explanation of each word in the call `call_name`, with `text`, spoken at `seconds`.

    A filter that is None matches every word. Raises BadInput if no word matches.
    """
    has_match = False
    examples = read_examples(directory, model.extractor.inventory, use_references=False)
    for call, utterance, phones, _ in examples:
        matches = [
            (index, word)
            for index, word in enumerate(utterance.words)
            if call_name in (None, call.name)
            and (text is None or normalize_word(text) == normalize_word(word.word))
            and (seconds is None or word.start <= seconds < word.end or word.start == seconds)
        ]
        if not matches:
            continue
        has_match, measurements = True, model.measure_words(utterance, phones, call.origin_frame)
        confidences = model.compute_confidences(measurements.features)
        for index, word in matches:
            location = f"{call.name} {word.start:.2f}-{word.end:.2f} s {word.word!r}"
            heading = f"{location}: confidence {confidences[index]:.6f}"
            yield [heading, *_format_details(model, measurements, index)]
    if not has_match:
        raise BadInput(f"no word in {directory.path} matches the given call, text and time")


def _format_details(model: ConfidenceModel, words: WordMeasurements, index: int) -> Iterator[str]:
    phones = zip(words.phones[index], words.phone_confidences[index], strict=True)
    yield f"Evidence: {', '.join(words.evidence[index]) or 'its text and times alone'}"
    yield f"Phones: {', '.join(f'{phone} {value:.2f}' for phone, value in phones) or 'unknown'}"
    yield ""
    features = words.features[index]
    for (name, description), value in zip(FEATURE_DESCRIPTIONS.items(), features, strict=True):
        yield f"{name:<18}{'-' if isnan(value) else f'{float(value):.4g}':>10}  {description}"
    if isinstance(model.classifier, SugenoSystem):
        block, fired_rules = model.classifier.trace_rules(features)
        divisor = 1 if block.is_log_odds else sum(fired.weight for fired in fired_rules)
        fired_rules.sort(key=lambda fired: -abs(fired.weight * fired.value / divisor))
        contributions = [fired.weight * fired.value / divisor for fired in fired_rules]
        rows = [
            [str(fired.rule), f"{fired.weight:.3f}", f"{contribution:+.3f}"]
            for fired, contribution in zip(fired_rules, contributions, strict=True)
        ]
        rows.append(["Total", "", f"{sum(contributions):+.3f}"])
        yield ""
        yield from Table((block.heading, "Weight", "Adds"), rows).format_lines()

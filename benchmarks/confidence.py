"""Measures the CPU time of word confidence.

python -m benchmarks.confidence ../shared

pyfuzzylite requires NumPy 1 but runs on 2, so install it with `pip install --no-deps pyfuzzylite`.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from phonoprint.arrays import Float32Array, Float64Array
from phonoprint.confidence import ConfidenceModel, ConfidenceOptions
from phonoprint.confidence.examples import extract_feature_matrix, read_examples
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.rules import Block
from phonoprint.confidence.training import ConfidenceTrainer
from phonoprint.data.inventory import Inventory
from phonoprint.folder import DataFolder

Row = tuple[str, str, str]  # title, result and target
_TARGETS_BY_BATCH_SIZE = {10: "10x or more", 100_000: "2x or more"}


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of one call: the median of five timings, after a warm-up."""
    function()
    timings = []
    for _ in range(5):
        start, call_count = time.process_time(), 0
        while (elapsed := time.process_time() - start) < 0.05:
            function()
            call_count += 1
        timings.append(elapsed / call_count)
    return float(np.median(timings))


def _build_fuzzylite_engine(block: Block) -> Callable[[Float32Array], Float64Array]:
    """Return pyfuzzylite's inference for `block`, whose consequents must be constants."""
    import fuzzylite as fl

    inputs = {name: fl.InputVariable(name) for name in sorted(block.input_features)}
    for term, membership in block.memberships.items():
        inputs[term.feature].terms.append(fl.Trapezoid(term.name, *membership.corners))
    output = fl.OutputVariable(
        "out",
        defuzzifier=fl.WeightedSum() if block.is_log_odds else fl.WeightedAverage(),
        terms=[fl.Constant(f"c{i}", rule.constant) for i, rule in enumerate(block.rules)],
    )
    always = f"{next(iter(inputs))} is any"
    rules = [
        fl.Rule.create(f"if {' and '.join(map(str, rule.conditions)) or always} then out is c{i}")
        for i, rule in enumerate(block.rules)
    ]
    rule_block = fl.RuleBlock(
        conjunction=fl.AlgebraicProduct(), activation=fl.General(), rules=rules
    )
    engine = fl.Engine(
        input_variables=inputs.values(), output_variables=[output], rule_blocks=[rule_block]
    )

    def compute_confidences(features: Float32Array) -> Float64Array:
        for name, variable in inputs.items():
            variable.value = features[:, FEATURE_COLUMNS[name]].astype(float)
        engine.process()
        return 1 / (1 + np.exp(-output.value)) if block.is_log_odds else output.value

    return compute_confidences


def _measure_inference(model: ConfidenceModel, features: Float32Array) -> Iterator[Row]:
    block = model.require_rules().blocks[0]
    for size, target in _TARGETS_BY_BATCH_SIZE.items():
        batch = np.resize(features, (size, features.shape[1]))
        word_us = 1e6 * _measure_cpu_seconds(partial(model.compute_confidences, batch)) / size
        result = f"{word_us:.3f} µs a word; pyfuzzylite is not installed"
        if find_spec("fuzzylite"):
            baseline = _build_fuzzylite_engine(block)
            np.testing.assert_allclose(baseline(batch), model.compute_confidences(batch), atol=1e-9)
            baseline_us = 1e6 * _measure_cpu_seconds(partial(baseline, batch)) / size
            speedup = baseline_us / word_us
            result = f"{speedup:.1f}x: {word_us:.3f} µs a word against {baseline_us:.2f}"
        title = f"Fuzzy inference beside pyfuzzylite, {len(block.rules)} rules, {size:,} words"
        yield title, result, target


def measure_confidence(shared_directory: Path) -> Iterator[Row]:
    """Time inference alone, then with feature extraction, on the dictation task."""
    task_directory = shared_directory / "corpus/words/dictation"
    train, dev = DataFolder(task_directory / "train"), DataFolder(task_directory / "dev")
    inventory = Inventory.from_calls(train.calls.values())
    trainer = ConfidenceTrainer([train], inventory, ConfidenceOptions())
    model, examples = trainer.fit_model("best"), read_examples(dev, inventory, use_references=False)
    features = extract_feature_matrix(model.extractor, examples)

    def score_utterances() -> None:
        for call, utterance, phones, _ in examples:
            measurements = model.measure_words(utterance, phones, call.origin_frame)
            model.score_utterance(utterance, measurements.features.tobytes())

    rate = len(features) / _measure_cpu_seconds(score_utterances)
    complete_rows = features[np.isfinite(features[:, FEATURE_COLUMNS["lsr"]])]
    complete_rows = np.nan_to_num(complete_rows)  # pyfuzzylite has no missing values
    yield from _measure_inference(trainer.fit_model("paper"), complete_rows)
    yield from _measure_inference(model, complete_rows)
    yield "Word confidence with features, five streams", f"{rate:,.0f} words/s", "30,000 or more"


if __name__ == "__main__":
    for row in measure_confidence(Path(sys.argv[1])):
        print(*row, sep=" | ")

"""Adapts word confidence to a deployment's own calls, with or without references."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from phonoprint.arrays import Float32Array
from phonoprint.confidence.examples import extract_feature_matrix, read_examples
from phonoprint.confidence.model import ConfidenceModel, load_built_in_rules
from phonoprint.confidence.options import ConfidenceOptions
from phonoprint.confidence.sugeno import SugenoSystem
from phonoprint.confidence.training import ConfidenceTrainer
from phonoprint.data.inventory import Inventory
from phonoprint.folder import DataFolder

log = logging.getLogger(__name__)
_MAX_SAMPLED_WORDS = 5_000
_MAX_FEATURE_SHIFT = 0.3  # of a feature's mean contribution, in log-odds
_MIN_FIRST_BLOCK_FRACTION = 0.5


def adapt_confidence_model(
    directories: Sequence[DataFolder], inventory: Inventory, base: ConfidenceModel | None
) -> ConfidenceModel:
    """Fit a model to the words of `directories`, with the lexicon and LSR stream of `base`.

    Without references, a `base` that was tuned on references of similar calls is more accurate
    than a new fit, and is kept.
    """
    base = base and base.with_inventory(inventory)
    has_references = any(directory.find_file("reference.stm") for directory in directories)
    if base and not has_references and isinstance(base.classifier, SugenoSystem):
        examples = [
            item for directory in directories for item in read_examples(directory, inventory)
        ]
        if _matches_tuning_data(base.classifier, extract_feature_matrix(base.extractor, examples)):
            log.info("word confidence was tuned on references of similar calls; keeping it")
            return base
    untrained = base.extractor.without_training() if base else None
    trainer = ConfidenceTrainer(directories, inventory, ConfidenceOptions(), untrained=untrained)
    return trainer.fit_model("best")


def _matches_tuning_data(system: SugenoSystem, features: Float32Array) -> bool:
    """Return whether `system` was tuned on words whose features are distributed like `features`.

    Tuning centers each feature's rules, so their mean contribution is 0 on the tuning data.
    """
    blocks, built_in_blocks = system.rule_base.blocks, load_built_in_rules("adapted").blocks
    tuned_blocks = [block for block in blocks if block not in built_in_blocks]
    if not tuned_blocks or not all(block.is_log_odds for block in blocks):
        return False
    sample = features[:: 1 + len(features) // _MAX_SAMPLED_WORDS]
    totals, word_count = defaultdict[str, float](float), 0
    for block, fired_rules in map(system.trace_rules, sample):
        if block is tuned_blocks[0]:
            word_count += 1
            for rule, weight, value in fired_rules:
                if len(rule.conditions) == 1:
                    totals[rule.conditions[0].feature] += weight * value
    if word_count < _MIN_FIRST_BLOCK_FRACTION * len(sample) or not totals:
        return False
    return bool(np.abs([*totals.values()]).max() <= _MAX_FEATURE_SHIFT * word_count)

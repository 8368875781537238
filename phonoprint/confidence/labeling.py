"""Labels recognized words as correct or incorrect, by sclite's alignment with a reference."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from phonoprint.arrays import Int8Array
from phonoprint.confidence.normalization import NUMBER_WORDS, normalize_word
from phonoprint.errors import BadFile
from phonoprint.formats.stm import Reference, Transcript
from phonoprint.schemas.messages import Word

CORRECT, INCORRECT, UNLABELED = 1, 0, -1
_MAX_ALIGNMENT_CELLS = 50_000_000  # reference words times recognized words, in one segment
_GAP_COST, _SUBSTITUTION_COST = 3, 4
_normalize_word = partial(normalize_word, fold_spelling=False)


class _Node(NamedTuple):
    """A node of the reference graph. Without a word it is the start, or joins alternatives."""

    word: str | None
    parents: list[int]


def label_call(words: Sequence[Word], references: Sequence[Reference], source: Path) -> Int8Array:
    """Label each word in the first segment that ends after its midpoint, as sclite does.

    Raises BadFile, naming `source`, for a segment that is too long to align.
    """
    labels = np.full(len(words), UNLABELED, np.int8)
    if not references:
        return labels
    segments = sorted(references, key=lambda segment: segment.start)
    ends = list(accumulate((segment.end for segment in segments), max))
    words_by_segment: dict[int, list[int]] = {}
    for i in sorted(range(len(words)), key=lambda i: words[i].start):
        midpoint = (words[i].start + words[i].end) / 2
        words_by_segment.setdefault(min(bisect_right(ends, midpoint), len(ends) - 1), []).append(i)
    for segment_index, indices in words_by_segment.items():
        if (segment := segments[segment_index]).transcript is not None:
            try:
                labels[indices] = label_words([words[i].word for i in indices], segment.transcript)
            except ValueError as error:
                raise BadFile(source, str(error), segment.line) from None
    return labels


def label_words(words: Sequence[str], transcript: Transcript) -> Int8Array:
    """Label `words`, except punctuation, and unmatched numerals if `transcript` may spell them.

    >>> label_words(["A", "cap,", "12"], ["a", [["cat"], ["hat"]], "twelve"]).tolist()
    [1, 0, -1]
    """
    texts = np.array(list(map(_normalize_word, words)), object)
    is_spoken = texts != ""
    nodes = [_Node(None, [])]
    _append_nodes(nodes, transcript, parent=0)
    if len(nodes) * len(words) > _MAX_ALIGNMENT_CELLS:
        raise ValueError(f"a segment of {len(nodes)} words is too long to align; split it")
    labels = np.full(len(words), UNLABELED, np.int8)
    labels[is_spoken] = _align_words(texts[is_spoken], nodes)
    reference_words = {node.word for node in nodes if node.word}
    if reference_words & NUMBER_WORDS or not any(map(_is_numeral, reference_words)):
        is_numeral = np.array(list(map(_is_numeral, texts)), bool)
        labels[is_numeral & (labels == INCORRECT)] = UNLABELED
    return labels


def _is_numeral(text: str) -> bool:
    return any(map(str.isdigit, text))


def _append_nodes(nodes: list[_Node], transcript: Transcript, parent: int) -> int:
    """Append the graph of `transcript` after the node `parent`, and return its last node."""
    for item in transcript:
        if isinstance(item, str):
            nodes.append(_Node(_normalize_word(item) or None, [parent]))
        else:
            nodes.append(_Node(None, [_append_nodes(nodes, branch, parent) for branch in item]))
        parent = len(nodes) - 1
    return parent


def _align_words(texts: NDArray[np.object_], nodes: list[_Node]) -> Int8Array:
    """Label `texts` by their minimum-edit-distance alignment with the graph `nodes`."""
    insertion_costs = _GAP_COST * np.arange(len(texts) + 1, dtype=np.int32)
    costs = np.empty((len(nodes), len(insertion_costs)), np.int32)
    costs[0] = insertion_costs
    for index, node in enumerate(nodes[1:], 1):
        row = costs[node.parents].min(axis=0)
        if node.word is not None:
            diagonal = row[:-1] + _SUBSTITUTION_COST * (texts != node.word)
            row += _GAP_COST
            row[1:] = np.minimum(row[1:], diagonal)
        costs[index] = np.minimum.accumulate(row - insertion_costs) + insertion_costs
    labels = np.full(len(texts), INCORRECT, np.int8)
    index, column = len(nodes) - 1, len(texts)
    while index and column:
        word, parents = nodes[index]
        cost, is_match = costs[index, column], texts[column - 1] == word
        if word is None:
            index = parents[costs[parents, column].argmin()]
        elif cost == costs[parents[0], column - 1] + (0 if is_match else _SUBSTITUTION_COST):
            index, column = parents[0], column - 1
            labels[column] = is_match
        elif cost == costs[index, column - 1] + _GAP_COST:
            column -= 1
        else:
            index = parents[0]
    return labels

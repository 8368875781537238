"""Labeling of recognized words against STM references."""

import re
import shutil
import subprocess
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phonoprint.confidence import create_default_inventory
from phonoprint.confidence.examples import concatenate_labels, read_examples
from phonoprint.confidence.labeling import label_call, label_words
from phonoprint.errors import BadFile
from phonoprint.evaluation.metrics import compute_normalized_cross_entropy
from phonoprint.folder import DataFolder
from phonoprint.formats import stm
from phonoprint.schemas.messages import Word


@pytest.mark.parametrize(
    ("reference", "words", "labels"),
    [
        ("A B C", "a x c", [1, 0, 1]),
        ("A C", "a b c", [1, 0, 1]),
        ("", "a", [0]),
        ("MISTER SMITH AND", "Mr. Smith, and(2)", [1, 1, 1]),
        ("{ um / uh } yes", "uh yes", [1, 1]),
        ("a { @ / { b / c d } } e", "a c d e", [1, 1, 1, 1]),
        ("a (uh) b;tag", "a uh b", [1, 1, 1]),
        ("TWELVE 7 MEN", "12 7 ... men", [-1, 1, -1, 1]),
        ("card 4111 1234", "card 4111 1284", [1, 1, 0]),
        ("the {card/cart} and/or {a b/@}", "the cart and/or b", [1, 1, 1, 1]),
        ("राम का किताब मेरी हो", "राम की किताब मेरा हो।", [1, 0, 1, 0, 1]),
        ("ไม่ ดี", "ไม้ ดี", [0, 1]),
        ("Maße ΟΔΟΣ caf\u00e9", "Masse οδος cafe\u0301", [0, 1, 1]),
    ],
)
def test_words_are_labeled_by_alignment(reference, words, labels):
    assert label_words(words.split(), stm.parse_transcript(reference)).tolist() == labels


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=20))
def test_a_subsequence_of_the_reference_is_all_correct(reference):
    words = [word for word, is_recognized in reference if is_recognized]
    assert label_words(words, [word for word, _ in reference]).tolist() == [1] * len(words)


def test_a_word_is_labeled_in_the_segment_of_its_midpoint(tmp_path):
    path = tmp_path / "reference.stm"
    path.write_text("c 1 s 2 4 IGNORE_TIME_SEGMENT_IN_SCORING\nc 1 s 0 2 <o> yes\nc 1 s 4 6 no\n")
    words = [Word("yes", 1, 2.5), Word("um", 2.5, 3), Word("yes", 4, 5), Word("no", 6, 7)]
    assert label_call(words, stm.read_references(path), path).tolist() == [1, -1, 0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("c 1 s 0", "expected `call channel"),
        ("c 1 s 2 1 a", "cannot run from"),
        ("c 1 s nan 1 a", "cannot run from"),
        ("c 1 s 0 1 { a", "has no }"),
        ("c 1 s 0 1 a }", "has no {"),
        ("c 1 s 0 1" + " {" * 17, "nest deeper"),
    ],
)
def test_an_invalid_reference_reports_its_line_and_cause(tmp_path, line, cause):
    (path := tmp_path / "reference.stm").write_text(f";; title\n{line}\n")
    with pytest.raises(BadFile) as exc_info:
        stm.read_references(path)
    assert exc_info.value.line == 2
    assert cause in exc_info.value.cause


def test_each_side_of_a_recording_is_labeled_against_its_channel(tmp_path):
    words = '[{"word": "yes", "start": 0.2, "end": 0.6}]'
    line = f'{{"call": "NAME", "start": 0, "end": 1, "words": {words}}}\n'
    (tmp_path / "reference.stm").write_text("c A s 0 1 yes\nc B t 0 1 no\n")

    def read_labels(*names):
        (tmp_path / "words.jsonl").write_text("".join(line.replace("NAME", name) for name in names))
        return concatenate_labels(
            read_examples(DataFolder(tmp_path), create_default_inventory())
        ).tolist()

    assert read_labels("c-a", "c-b", "d") == [1, 0, -1]
    with pytest.raises(BadFile, match="two channels"):
        read_labels("c")
    with pytest.raises(BadFile, match="names none of the calls"):
        read_labels("d")


@pytest.mark.skipif(not shutil.which("sctk"), reason="sclite (the package sctk) is not installed")
def test_random_segments_get_the_labels_of_sclite(tmp_path):
    rng, vocabulary = np.random.default_rng(0), ["का", "की", "ไม่", "ไม้", "да", "是", "no"]
    stm_lines, ctm_lines, words = [], [], []
    for start in range(0, 6000, 20):
        reference = " ".join(rng.choice(vocabulary, rng.integers(8)))
        stm_lines.append(f"c A s {start} {start + 8} {reference}\n")
        for time in start + np.sort(rng.choice(12, rng.integers(8), replace=False)):
            words.append(Word(str(rng.choice(vocabulary)), time + 0.25, time + 0.75))
            ctm_lines.append(f"c A {time + 0.25} 0.5 {words[-1].word} 0.5\n")
    (path := tmp_path / "r.stm").write_text("".join(stm_lines))
    (tmp_path / "h.ctm").write_text("".join(ctm_lines))
    command = "sctk sclite -r r.stm stm -h h.ctm ctm -e utf-8 -o sgml stdout"
    output = subprocess.check_output(command.split(), cwd=tmp_path, text=True)
    expected = [int(kind == "C") for kind in re.findall(r"(?m)(?:^|:)([CSI]),", output)]
    assert label_call(words, stm.read_references(path), path).tolist() == expected


def test_nce_agrees_with_sclite_on_the_sclite_sample(shared_directory):
    """The CTM contains three pairs of alternatives, and sclite takes the second of each."""
    path = shared_directory / "formats/sclite-lvc_ref.stm"
    words, is_skipping = defaultdict(list), False
    for line in (shared_directory / "formats/sclite-lvc_hypc.ctm").read_text().splitlines():
        call, channel, start, duration, text, confidence = line.split()
        if start == "*":
            is_skipping = text == "<ALT_BEGIN>"
        elif not is_skipping:
            end, text = float(start) + float(duration), stm.parse_transcript(text)[0]
            words[call, channel.lower()].append(
                Word(text, float(start), end, None, float(confidence))
            )
    references = defaultdict(list)
    for segment in stm.read_references(path):
        references[segment.call, segment.channel].append(segment)
    labels = np.concatenate(
        [label_call(side_words, references[side], path) for side, side_words in words.items()]
    )
    confidences = np.array([word.confidence for side in words for word in words[side]])
    nce = compute_normalized_cross_entropy(labels[labels >= 0], confidences[labels >= 0])
    assert nce == pytest.approx(0.205, abs=0.0005)

"""Word features, reported evidence and pronunciations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from phonoprint.confidence import create_default_confidence_model, create_default_inventory
from phonoprint.confidence.features import FEATURE_COLUMNS
from phonoprint.confidence.lexicon import Lexicon
from phonoprint.confidence.phone_loop import cluster_confusable_phones
from phonoprint.data.call import Call, Phones
from phonoprint.errors import BadFile
from phonoprint.schemas.messages import Utterance, Word

UNTRAINED_MODEL = create_default_confidence_model(create_default_inventory())
LOOP_PHONES = Phones.from_labels(
    ["SIL", "K", "AE1", "T", "SIL"],
    [0, 0.2, 0.3, 0.4, 0.5],
    [0.2, 0.3, 0.4, 0.5, 1],
    [-9, -10, -20, -30, -9],
)
CAT_PHONES = create_default_inventory().encode_call(Call({"en": LOOP_PHONES}))


def measure_words(*words, phones=CAT_PHONES):
    return UNTRAINED_MODEL.measure_words(Utterance(0, 1, words), phones, 0)


def test_lsr_subtracts_the_fraction_of_each_phone_that_overlaps_the_word():
    features = measure_words(Word("cat", 0.25, 0.5, -80)).features[0]
    assert features[FEATURE_COLUMNS["lsr_total"]] == pytest.approx(-80 + 5 + 20 + 30)
    assert features[FEATURE_COLUMNS["lsr"]] == pytest.approx(-1)


def test_rsr_is_the_utterance_rate_minus_the_local_rate():
    words = Word("cat", 0, 0.1), Word("cat", 0.1, 0.3), Word("cat", 0.3, 1)
    rsr = measure_words(*words).features[:, FEATURE_COLUMNS["rsr"]]
    assert rsr == pytest.approx([9 - 20, 0, 9 - 6 / 0.9])


def test_context_features_are_the_neighbors_and_the_mean_of_the_present_values():
    confidences = (0.25, None, 0.75)
    words = [Word("cat", i / 4, (i + 1) / 4, None, value) for i, value in enumerate(confidences)]
    features = measure_words(*words).features
    expected = {"before": [0.5, 0.25, np.nan], "after": [np.nan, 0.75, 0.5], "around": [0.5] * 3}
    for suffix, values in expected.items():
        np.testing.assert_array_equal(features[:, FEATURE_COLUMNS[f"recognizer_{suffix}"]], values)


def test_untrained_rules_prefer_the_word_that_the_loop_recognized():
    cat, cap, moon = (
        measure_words(Word(text, 0.2, 0.5, None, 0.5)) for text in ("cat", "cap", "moon")
    )
    matches = [word.features[0, FEATURE_COLUMNS["match"]] for word in (cat, cap, moon)]
    assert matches[0] > matches[1] > matches[2]
    compute_confidences = UNTRAINED_MODEL.compute_confidences
    assert compute_confidences(cat.features) > compute_confidences(moon.features)
    assert cap.phones == [["K", "AE", "P"]]
    assert np.argmin(cap.phone_confidences[0]) == 2


def test_results_name_only_the_evidence_that_was_present_and_used(trainer, tuned_model, examples):
    utterance, phones = examples[0].utterance, examples[0].phones
    streams = tuned_model.extractor.inventory.streams

    def get_evidence(model, available_phones, **changes):
        words = tuple(replace(word, **changes) for word in utterance.words)
        return model.measure_words(replace(utterance, words=words), available_phones, 0).evidence[0]

    zh_phones = phones[phones["stream"] == streams.index("zh")]
    assert get_evidence(tuned_model, phones) == [
        "recognizer",
        "likelihood",
        *(f"phones:{name}" for name in streams),
    ]
    assert get_evidence(tuned_model, zh_phones) == ["recognizer", "phones:zh"]
    assert get_evidence(tuned_model, phones[:0]) == ["recognizer"]
    assert get_evidence(tuned_model, phones[:0], confidence=None) == []
    paper = trainer.fit_model("paper")
    assert get_evidence(paper, phones) == ["likelihood", "phones:en"]
    assert get_evidence(paper, phones, log_likelihood=None) == ["recognizer", "phones:en"]


def test_words_after_the_last_received_phone_are_scored_without_phones():
    words = Word("cat", 0.2, 0.5, -60, 0.9), Word("dog", 0.6, 0.9, -60, 0.9)
    evidence = measure_words(*words, phones=CAT_PHONES[:4]).evidence
    assert evidence == [["recognizer", "likelihood", "phones:en"], ["recognizer"]]


def test_measurements_depend_on_neither_the_origin_nor_earlier_calls(tuned_model, examples):
    baseline = [
        tuned_model.measure_words(example.utterance, example.phones, 0) for example in examples[:30]
    ]
    for example, expected in zip(examples[29::-1], baseline[::-1], strict=True):
        shifted = example.phones.copy()
        shifted["start"] -= 100_000_000
        shifted["end"] -= 100_000_000
        actual = tuned_model.measure_words(example.utterance, shifted, 100_000_000)
        assert actual.features.tobytes() == expected.features.tobytes()
        assert actual._replace(features=None) == expected._replace(features=None)


@st.composite
def draw_edge_case_word(draw):
    text = st.sampled_from(["The", "and(2)", "42", "...", "Kara's", "a" * 1000]) | st.text(
        min_size=1
    )
    start = draw(st.floats(0, 5) | st.floats(0, 1e10))
    duration = draw(st.sampled_from([0, 0.004, 0.01, 0.3, 1e5]))
    log_likelihood = draw(st.none() | st.floats(-1e12, 1e12))
    confidence = draw(st.none() | st.floats(0, 1.01))
    return Word(draw(text), start, start + duration, log_likelihood, confidence)


@given(words=st.lists(draw_edge_case_word(), max_size=6), seed=st.integers(0, 99))
def test_any_words_with_any_subset_of_the_phones_get_confidences(
    tuned_model, examples, words, seed
):
    rng, phones = np.random.default_rng(seed), examples[0].phones
    phones = phones[rng.random(len(phones)) < rng.random()]
    phones["start"] += rng.integers(-20, 20, len(phones))
    phones["start"] = np.minimum(phones["start"], phones["end"])
    measurements = tuned_model.measure_words(Utterance(0, 5, tuple(words)), phones, 0)
    confidences = tuned_model.compute_confidences(measurements.features)
    assert len(confidences) == len(measurements.evidence) == len(words)
    assert not np.isinf(measurements.features).any()
    assert list(map(len, measurements.phones)) == list(map(len, measurements.phone_confidences))
    for word, phone_confidences in zip(confidences, measurements.phone_confidences, strict=True):
        assert 0 <= word <= 1
        assert all(word - 1e-4 <= phone <= 1 for phone in phone_confidences)


@pytest.mark.parametrize(
    ("word", "phones", "is_listed"),
    [
        ("And,", "AH N D", True),
        ("and(2)", "AE N D", True),
        ("cat(9)", "K AE T", True),
        ("42", "F AO R T IY T UW", False),
        ("snuff-boxxz", "S N AH F B AA K S Z", False),
        ("你好", "", False),
    ],
)
def test_words_are_pronounced_as_recognizers_write_them(word, phones, is_listed):
    pronunciation = Lexicon().pronounce_word(word)
    assert (pronunciation.phones, pronunciation.is_listed) == (phones.split(), is_listed)


def test_a_lexicon_may_have_stress_comments_probabilities_and_repeats(tmp_path):
    path = tmp_path / "lexicon.txt"
    path.write_bytes(b"\xef\xbb\xbf;;; mine\r\nREAD\t0.9 R IY1 D # now\r\n\r\nread r eh1 d\r\n")
    assert Lexicon.from_file(path).entries == {"read": "R IY D", "read(2)": "R EH D"}
    path.write_text("ja j a:\nnein\n")
    with pytest.raises(BadFile, match=":2: expected `word phone"):
        Lexicon.from_file(path)


def test_phones_with_similar_label_distributions_share_a_confusability_group():
    groups = cluster_confusable_phones(
        np.eye(8).repeat(2, axis=0) + np.linspace(0, 0.01, 16)[:, None]
    )
    assert groups[::2].tolist() == groups[1::2].tolist()
    assert len(set(groups)) == 8

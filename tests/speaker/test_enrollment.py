from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from sklearn.feature_extraction import DictVectorizer
from sklearn.preprocessing import normalize
from sklearn.svm import SVC
from support.speaker import enroll_phones, replace_fields, score_phones

from phonoprint.data.phone_array import select_ending_between
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.model import Model
from phonoprint.speaker import EvidenceScores
from phonoprint.speaker.enrollment import validate_speech_without_model


def score_calls(model, enrollment_calls, test_calls):
    """Return a row per test call, against the voiceprint of `enrollment_calls`."""
    voiceprints = [enroll_phones(model, enrollment_calls)]
    return EvidenceScores(
        np.vstack([score_phones(model, c, voiceprints).table for c in test_calls])
    )


def compute_probabilities(inventory, *calls):
    """Return the first stream's unigram and bigram probabilities, by a reference algorithm."""
    unigrams, bigrams, is_silence = Counter(), Counter(), inventory.is_silence[0]
    for call in calls:
        tokens, pause = [], 0
        for phone in call[call["stream"] == 0]:
            duration = phone["end"] - phone["start"]
            if is_silence[phone["label"]] or not phone["speech"]:
                pause += duration
            elif duration >= 3:
                markers = ["end", "start"] if pause > 50 else ["pause"] * int(pause >= 3)
                tokens += [*(markers if tokens else ["start"]), str(phone["label"])]
                pause = 0
        unigrams.update(tokens)
        bigrams.update(map(" ".join, pairwise(tokens)))
    return {
        term: n / counts.total() for counts in (unigrams, bigrams) for term, n in counts.items()
    }


@pytest.mark.parametrize("weighting", ["tfllr", "tfidf"])
def test_the_paper_method_scores_as_scikit_learn_does(
    train_model, inventory, training_calls, callers, weighting
):
    tests, enrollment = [call for calls in callers for call in calls[3:6]], callers[0][:3]
    background = [call.window.phones for call in training_calls]
    vectorizer = DictVectorizer(sparse=False)
    weights = vectorizer.fit_transform([compute_probabilities(inventory, *background)]) ** -0.5
    vectors = vectorizer.transform(
        compute_probabilities(inventory, call) for call in enrollment + background + tests
    )
    if weighting == "tfidf":
        document_counts = np.count_nonzero(vectors[3 : -len(tests)], axis=0)
        vectors = normalize(vectors * np.log(len(background) / document_counts))
    else:
        vectors *= weights
    training, test = vectors[: -len(tests)], vectors[-len(tests) :]
    labels = np.arange(len(training)) < 3
    svm = SVC(kernel="precomputed", C=1).fit(training @ training.T + 1, labels)
    scores = score_calls(train_model("paper", weighting), enrollment, tests)
    expected = svm.decision_function(test @ training.T + 1)
    assert scores.stream_scores[:, 0] == pytest.approx(expected, abs=0.01)


def test_the_bigram_baseline_is_a_discounted_likelihood_ratio(
    train_model, inventory, training_calls, callers
):
    enrollment, test = callers[0][2:4]
    prior = compute_probabilities(inventory, *(call.window.phones for call in training_calls))
    bigrams = {t: p for t, p in compute_probabilities(inventory, enrollment).items() if " " in t}
    discount = 0.9 * min(bigrams.values())  # the rarest bigram occurs once
    discounted = {term: p - discount for term, p in bigrams.items() if term in prior}
    expected = sum(
        p * np.log(discounted.get(term, 0) / prior[term] + 1 - sum(discounted.values()))
        for term, p in compute_probabilities(inventory, test).items()
        if " " in term and term in prior
    )
    scores = score_calls(train_model("llr-bigram"), [enrollment], [test])
    assert scores.stream_scores[0, 0] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("options", [("llr-trigram",), ("paper", "tfllr", True)])
def test_trigrams_distinguish_speakers(train_model, callers, options):
    scores = score_calls(train_model(*options), callers[4][:3], [calls[5] for calls in callers])
    assert scores.raw_score.argmax() == 4


@pytest.mark.parametrize("method", ["best", "paper", "llr-bigram"])
def test_the_background_excludes_the_speaker_by_name_call_id_or_content(
    train_model, training_calls, callers, method
):
    model, known = train_model(method), training_calls[7]

    def enroll_call(phones, person="x", call_id="y"):
        template = model.enroll_windows({call_id: SpeechWindow(phones)}, person).template
        return template.to_bytes()

    new = callers[0][0]
    assert enroll_call(new, known.speaker) == enroll_call(new, call_id=known.name)
    assert enroll_call(new, known.speaker) != enroll_call(new)
    for phones in (known.window.phones, select_ending_between(known.window.phones, 700, 3500)):
        assert enroll_call(phones) == enroll_call(phones, known.speaker)


def test_a_training_speaker_can_enroll_and_is_distinguished(default_model, training_calls):
    calls = [call.window.phones for call in training_calls]
    genuine, *impostors = score_calls(default_model, calls[:4], calls[5::6]).normalized_score
    assert genuine > max(impostors) + 4


def test_short_speech_or_an_unknown_phone_set_is_refused(default_model, callers):
    for calls, outcome in (
        ([], "not_enough_speech"),
        ([replace_fields(callers[0][0], label=0)], "phone_set_mismatch"),
        ([select_ending_between(callers[0][0], 0, 1200)], "not_enough_speech"),
    ):
        with pytest.raises(EnrolmentRefused) as refusal:
            enroll_phones(default_model, calls)
        assert refusal.value.outcome == outcome


def test_the_same_short_call_five_times_is_not_enough_speech(default_model, inventory, callers):
    phones = select_ending_between(callers[0][0], 0, 700)
    with pytest.raises(EnrolmentRefused, match=r"there are [3-7]\.\d s"):
        enroll_phones(default_model, [phones] * 5)
    with pytest.raises(EnrolmentRefused, match=r"there are [3-7]\.\d s"):
        validate_speech_without_model(dict.fromkeys("abcde", inventory.decode_phones(phones)))
    validate_speech_without_model({"a": inventory.decode_phones(callers[0][0])})


def test_a_stored_voiceprint_recognizes_its_calls_by_id_and_by_audio(
    default_model, callers, voiceprints
):
    voiceprint = default_model.load_voiceprint(voiceprints[0].to_bytes())
    assert [voiceprint.contains_call(f"call-{index}") for index in (2, 3)] == [True, False]
    windows = [SpeechWindow(call) for call in callers[0][2:4]]
    assert [default_model.is_replay(w, [voiceprint.fingerprint]) for w in windows] == [True, False]


def test_only_calls_of_other_speakers_conflict_with_a_voiceprint(
    default_model, inventory, callers, voiceprints
):
    calls = [inventory.decode_phones(calls[8]) for calls in callers]
    results = [default_model.is_other_speaker(voiceprints[1], call) for call in calls]
    assert results == [True, False, True, True, True, True]


def test_a_saved_model_creates_the_same_voiceprints_on_any_thread(
    default_model, inventory, callers, voiceprints
):
    loaded = Model.from_bytes(Model.from_components(inventory, default_model).to_bytes()).speaker
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda calls: enroll_phones(loaded, calls[:3]).to_bytes(), callers))
    assert actual == [voiceprint.to_bytes() for voiceprint in voiceprints]


def test_a_voiceprint_of_another_model_or_a_damaged_one_is_never_scored(
    default_model, train_model, voiceprints
):
    data = voiceprints[0].to_bytes()
    with pytest.raises(BadInput, match="another model"):
        train_model("paper").load_voiceprint(data)
    with pytest.raises(BadInput, match="another model"):
        train_model("paper").stack_voiceprints(voiceprints[:1])
    template = voiceprints[0].template.to_bytes()
    for damaged in (data[:-1], data.replace(template, template[:-4] + b"\xff" * 4)):
        with pytest.raises(BadInput, match="damaged"):
            default_model.load_voiceprint(damaged)

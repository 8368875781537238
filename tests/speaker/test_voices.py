import numpy as np
import pytest

from phonoprint.speaker.voices import compute_pair_means, infer_voice_labels


def simulate_scores(persons, seed, shift=0.0):
    """Return account scores in which even and odd persons are the two sexes."""
    rng, sexes = np.random.default_rng(seed), persons % 2
    scores = rng.normal(shift, 0.7, (len(persons), len(persons)))
    return scores + 1.2 * (sexes[:, None] == sexes) + 4 * (persons[:, None] == persons)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shift", [0, 5])
def test_sexes_and_the_accounts_of_one_person_are_found_under_any_shift(seed, shift):
    persons = np.array([*range(24), 0, 0, 1, 2])
    labels = infer_voice_labels(simulate_scores(persons, seed, shift))
    assert len(set(zip(labels.sex, persons % 2, strict=True))) == 2
    is_same_voice = labels.voice[:, None] == labels.voice
    assert is_same_voice[persons[:, None] == persons].all()
    assert len(set(labels.voice)) >= 21


def test_a_large_group_of_similar_accounts_is_not_one_person():
    scores = simulate_scores(np.arange(40), seed=0)
    scores[:8, :8] += 5
    assert len(set(infer_voice_labels(scores).voice[:8])) == 8


def test_pair_means_ignore_missing_scores():
    pairs = np.array([0, 0, 0, 1]), np.array([1, 1, 1, 0])
    means = compute_pair_means(2, pairs, np.array([1, 3, np.nan, np.nan]))
    assert np.array_equal(means, [[np.nan, 2], [np.nan, np.nan]], equal_nan=True)

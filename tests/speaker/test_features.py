from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import PHONE
from phonoprint.speaker import SpeakerOptions
from phonoprint.speaker.phonetic import features
from phonoprint.speaker.phonetic.count_packing import pack_counts, unpack_counts
from phonoprint.speaker.phonetic.vocabulary import Vocabulary

INVENTORY = Inventory({name: ["a", "b", "sil"] for name in "vwxyz"})
LABELS = INVENTORY.labels[0]
TOKENS = ["start", "end", "pause", *LABELS]
OPTIONS = SpeakerOptions(trigrams=True)
INDEX = Vocabulary.from_terms(
    INVENTORY, OPTIONS, np.tile(np.float32([4, 8, 12]), (25, 2, 1)), np.empty(0, int)
).index

phone_sequences = st.lists(
    st.tuples(st.sampled_from(["a", "b", "sil"]), st.integers(3, 20) | st.just(70)), max_size=25
)


def build_phones(*streams):
    """Build phones from (label, frames) or (label, frames, speech). A None label is a gap."""
    records = []
    for stream, items in enumerate(streams):
        frame = 0
        for label, frames, *speech in items:
            if label:
                records.append(
                    (frame, frame + frames, -1, LABELS.index(label), stream, all(speech))
                )
            frame += frames
    return np.array(records, PHONE)


def count_terms(*windows):
    state, counts = features.create_stream_states(5), Counter()
    for window in windows:
        for event in features.extract_events(window, INDEX, *state).tolist():
            counts[event >> features.WEIGHT_BITS] += event % (1 << features.WEIGHT_BITS)
    return counts


@pytest.mark.parametrize(
    ("phones", "tokens"),
    [
        ([("sil", 90), ("a", 5), ("b", 5), ("sil", 20)], "start a b"),
        ([("a", 5), ("sil", 50), ("b", 5)], "start a pause b"),
        ([("a", 5), ("sil", 51), ("b", 5)], "start a end start b"),
        ([("a", 5), ("sil", 30), ("b", 2), ("<sil>", 30), ("b", 5)], "start a end start b"),
        ([("a", 5), ("b", 2), ("a", 3)], "start a a"),
        ([("a", 5), ("b", 60, False), ("a", 5)], "start a end start a"),
        ([("a", 5), (None, 60), ("b", 5), (None, 1), ("a", 5)], "start a end start b a"),
        ([("sil", 500), ("a", 9, False)], ""),
    ],
)
def test_phones_are_post_processed_as_in_the_paper(phones, tokens):
    offset = INDEX.term_offsets[0, features.BIGRAM]
    counts = {
        (TOKENS[(term - offset) // len(TOKENS)], TOKENS[(term - offset) % len(TOKENS)]): count
        for term, count in count_terms(build_phones(phones)).items()
        if term < INDEX.term_offsets[0, features.TRIGRAM]
    }
    assert counts == Counter(pairwise(tokens.split()))


@given(st.lists(phone_sequences, min_size=5, max_size=5), st.data())
def test_any_windowing_with_late_streams_gives_the_counts_of_the_whole_call(streams, data):
    phones = build_phones(*streams)
    stream_windows = [
        sorted(data.draw(st.lists(st.integers(0, 5), min_size=len(stream), max_size=len(stream))))
        for stream in streams
    ]
    window_indices = np.array([index for stream in stream_windows for index in stream])
    assert count_terms(*(phones[window_indices == index] for index in range(6))) == count_terms(
        phones
    )


@given(st.lists(st.lists(st.tuples(st.just("a"), st.integers(3, 40))), min_size=5, max_size=5))
def test_every_two_streams_count_their_overlapping_phones(streams):
    phones, expected = build_phones(*streams), 0
    for one, other in combinations(phones, 2):
        frames = min(one["end"], other["end"]) - max(one["start"], other["start"])
        expected += min(round(max(frames, 0) ** 0.5), 4)
    offsets = INDEX.term_offsets[:, features.OVERLAP :].ravel()
    both_a = LABELS.index("a") * (len(LABELS) + 1)
    assert sum(count_terms(phones)[offset + both_a] for offset in offsets) == expected


def test_phones_that_are_not_grouped_by_stream_are_refused():
    with pytest.raises(ValueError, match="grouped by stream"):
        count_terms(build_phones([("a", 5)], [("a", 5)])[::-1].copy())


def test_a_label_id_from_another_inventory_counts_as_unknown():
    known = build_phones([("a", 5), ("<unknown>", 5)])
    foreign = known.copy()
    foreign["label"][1] = 60_000
    assert count_terms(foreign) == count_terms(known)


@given(st.lists(st.tuples(*[st.integers(0, 20) | st.integers(0, 65535)] * 4), min_size=1))
def test_packed_counts_round_trip(rows):
    counts = np.array(rows, np.uint16).ravel()
    packed, unpacked = pack_counts(counts), np.ones_like(counts)
    assert unpack_counts(packed, unpacked) == len(packed)
    assert unpacked.tolist() == counts.tolist()

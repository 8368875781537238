import numpy as np
import pytest
from support.speaker import (
    accumulate_phones,
    enroll_phones,
    evaluate_final_scores,
    replace_fields,
    score_phones,
)

from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.speaker.decision import ACCEPT, REJECT, UNDECIDED
from phonoprint.speaker.evidence import RECENT_SCORE
from phonoprint.speaker.trials import split_into_windows


def score_each_window(model, phones, voiceprints, *, reload_state=False):
    """Return the scores as [scoring point, voiceprint, column]."""
    accumulator, batch, tables = (
        model.create_accumulator(),
        model.stack_voiceprints(voiceprints),
        [],
    )
    for window in split_into_windows(SpeechWindow(phones)):
        accumulator.add_window(window)
        if reload_state:
            accumulator = model.create_accumulator(accumulator.to_bytes())
        tables.append(accumulator.score_voiceprints(batch, include_recent=True).table)
    return np.array(tables)


@pytest.mark.parametrize("method", ["best", "paper"])
def test_a_row_depends_neither_on_the_batch_nor_on_serialization(train_model, callers, method):
    model, call = train_model(method), callers[0][5]
    voiceprints = [enroll_phones(model, calls[:2]) for calls in callers]
    voiceprints[1] = enroll_phones(model, [call[call["stream"] > 1] for call in callers[1][:2]])
    batched = score_each_window(model, call, voiceprints)
    assert batched[..., RECENT_SCORE].any()
    for index in range(3):
        voiceprint = model.load_voiceprint(voiceprints[index].to_bytes())
        single = score_each_window(model, call, [voiceprint], reload_state=True)
        assert single[:, 0].tobytes() == batched[:, index].tobytes()


def test_incremental_scoring_ends_at_the_score_of_the_whole_call(
    default_model, callers, voiceprints
):
    incremental = score_each_window(default_model, callers[2][4], voiceprints)[-1]
    whole = score_phones(default_model, callers[2][4], voiceprints).table
    assert np.array_equal(incremental[:, :RECENT_SCORE], whole[:, :RECENT_SCORE])


def test_a_call_of_twenty_hours_keeps_its_decision_and_its_state_size(
    default_model, callers, voiceprints
):
    accumulator, frame = default_model.create_accumulator(), 0
    while frame < 20 * 360_000:
        for call in callers[0][3:]:
            phones = replace_fields(call, start=call["start"] + frame, end=call["end"] + frame)
            frame = phones["end"].max()
            accumulator.add_window(SpeechWindow(phones))
    batch = default_model.stack_voiceprints(voiceprints)
    scores = accumulator.score_voiceprints(batch, include_recent=True)
    assert evaluate_final_scores(default_model, scores).decision.tolist() == [ACCEPT] + [REJECT] * 5
    assert accumulator.speech_seconds > 12 * 3600 > scores.test_seconds[0]  # counts were halved
    state = accumulator.to_bytes()
    assert len(state) < 80_000
    restored = default_model.create_accumulator(state).score_voiceprints(batch, include_recent=True)
    assert np.array_equal(restored.table, scores.table)


@pytest.mark.parametrize("method", ["best", "paper"])
@pytest.mark.parametrize("relabel", [lambda ids: ids * 0, lambda ids: ids % 3 + 2])
def test_another_phone_set_is_reported_and_never_accepted(train_model, callers, method, relabel):
    model, call = train_model(method), callers[0][0].copy()
    voiceprints, is_english = [enroll_phones(model, callers[0][:3])], call["stream"] == 1
    original = accumulate_phones(model, call)
    assert original.find_mismatched_streams() == []
    call["label"][is_english] = relabel(call["label"][is_english])
    assert accumulate_phones(model, call).find_mismatched_streams() == ["en"]
    results = evaluate_final_scores(model, score_phones(model, call, voiceprints))
    assert np.isnan(results.stream_scores[0]).tolist() == [False, True, False, False, False]
    scores = score_phones(model, call[is_english], voiceprints)
    assert evaluate_final_scores(model, scores, 0.5).decision == [UNDECIDED]
    drift = accumulate_phones(model, call[is_english]).compute_drift()
    assert drift["en"] > 0.3 > max(original.compute_drift().values())


def test_a_state_of_another_model_or_a_damaged_one_is_refused(default_model, train_model, callers):
    state = accumulate_phones(default_model, callers[0][0]).to_bytes()
    with pytest.raises(BadInput, match="another model"):
        train_model("paper").create_accumulator(state)
    for damaged in (state[:100], state[:-2], state + b"xx", state[:16] + b"\x7f" * 4 + state[20:]):
        with pytest.raises(BadInput, match="damaged"):
            default_model.create_accumulator(damaged)

"""The calibration check and adaptation, on the phones of real speech."""

from dataclasses import replace
from functools import cache

import pytest

from phonoprint.adaptation import adapt_to_customers
from phonoprint.data.call import Call
from phonoprint.data.inventory import Inventory
from phonoprint.errors import AdaptationError
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker import SpeakerOptions
from phonoprint.speaker.calibration_check import check_calibration, check_live_calls
from phonoprint.speaker.customers import Customer
from phonoprint.speaker.training import collect_training_calls, fit_speaker_model

pytestmark = pytest.mark.slow


def delay_english(stream, phones):
    delay = 0.05 if stream == "en" else 0
    return replace(phones, starts=phones.starts + delay, ends=phones.ends + delay)


def round_times(_, phones):
    starts, ends = ((times / 0.03).round() * 0.03 for times in (phones.starts, phones.ends))
    return replace(phones, starts=starts, ends=ends)


def scale_likelihoods(_, phones):
    return replace(phones, log_likelihoods=phones.log_likelihoods * 1.1)


def keep_phones(_, phones):
    return phones


@pytest.fixture(scope="module")
def read_corpus(shared_directory):
    return cache(lambda name: DataFolder(shared_directory / "corpus" / name))


@pytest.fixture(scope="module")
def calls_model(read_corpus):
    train = read_corpus("calls/train")
    inventory = Inventory.from_calls(train.calls.values())
    calls = collect_training_calls([train], inventory)
    phone_calls = [call._replace(window=call.window._replace(embeddings={})) for call in calls]
    return fit_speaker_model(phone_calls, inventory, SpeakerOptions())


def select_calls(directory, names, distort=keep_phones):
    calls = {name: directory.calls[name] for name in names}
    return {
        name: Call({key: distort(key, value) for key, value in call.streams.items()}, call.speech)
        for name, call in calls.items()
    }


def enroll_customers(model, directory, distort=keep_phones):
    """Enroll one four-call account per speaker. Two other calls are its live calls."""
    customers = {}
    for name, call_ids in directory.enroll.items():
        speaker = directory.utt2spk[call_ids[0]]
        if len(call_ids) == 4 and speaker not in customers:
            calls = select_calls(directory, call_ids, distort)
            others = [c for c, s in directory.utt2spk.items() if s == speaker and c not in calls]
            live_calls = list(select_calls(directory, others[:2], distort).values())
            voiceprint = model.enroll_speaker(calls, name, check_voices=False)
            customers[speaker] = Customer(name, name, calls, voiceprint, live_calls)
    return list(customers.values())


def test_input_like_the_training_data_passes_with_a_margin_that_shrinks(calls_model, read_corpus):
    customers = enroll_customers(calls_model, read_corpus("calls/dev"))
    assert check_calibration(calls_model, []).threshold_offset is None
    assert check_calibration(calls_model, customers[:1]).threshold_offset == pytest.approx(0.9)
    check = check_calibration(calls_model, customers)
    assert check.threshold_offset < 0.1 and check.measured_rate < 0.01
    assert check.repeated_voice_fraction < 0.1
    assert check_calibration(calls_model, customers[::-1]) == check
    assert check_live_calls(calls_model, customers).threshold_offset < 0.1


@pytest.mark.parametrize("distort", [delay_english, round_times, scale_likelihoods])
def test_a_changed_recognizer_fails_with_any_number_of_customers(calls_model, read_corpus, distort):
    customers = enroll_customers(calls_model, read_corpus("calls/dev"), distort)
    for count in (1, 2, 4, len(customers)):
        check = check_calibration(calls_model, customers[:count])
        assert check.threshold_offset is None and "adapt the model" in check.reason
    assert check_live_calls(calls_model, customers).threshold_offset is None


def test_a_minority_on_a_changed_recognizer_fails_the_check(calls_model, read_corpus):
    plain = enroll_customers(calls_model, read_corpus("calls/dev"))
    changed = enroll_customers(calls_model, read_corpus("calls/dev"), delay_english)
    assert check_calibration(calls_model, plain[8:] + changed[:8]).threshold_offset is None


def test_bank_calls_fail_until_the_model_is_adapted_to_other_customers(calls_model, read_corpus):
    dev, train = read_corpus("bank/dev"), read_corpus("bank/train")
    customers = enroll_customers(calls_model, dev)
    for count in (1, 4, len(customers)):
        assert check_calibration(calls_model, customers[:count]).threshold_offset is None
    accounts = [
        Customer(
            name, name, select_calls(train, [c for c, s in train.utt2spk.items() if s == name])
        )
        for name in sorted(set(train.utt2spk.values()))
    ]
    with pytest.raises(AdaptationError, match="there are 14, so enroll 1 more"):
        adapt_to_customers(accounts[:14])
    adapted = Model.from_bytes(adapt_to_customers(accounts).to_bytes()).speaker
    assert adapted.adapted_customer_count == 21
    assert [adapted.contains_customer(name) for name in ("03", "00")] == [True, False]
    check = check_calibration(adapted, enroll_customers(adapted, dev))
    assert check.threshold_offset < 0.3
    assert check.measured_rate < 0.02  # fourteen customers give only 368 correlated trials


def test_customers_with_one_call_each_are_enough_to_adapt(read_corpus):
    train = read_corpus("calls/train")
    call_by_speaker = list({speaker: call for call, speaker in train.utt2spk.items()}.items())
    accounts = [Customer(s, s, select_calls(train, [call])) for s, call in call_by_speaker[:20]]
    adapted = adapt_to_customers(accounts).speaker
    check = check_calibration(adapted, enroll_customers(adapted, read_corpus("calls/dev")))
    assert check.threshold_offset is not None and check.measured_rate <= 0.015

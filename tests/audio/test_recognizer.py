import math
from functools import partial

import numpy as np
import pytest
import soundfile
import soxr
from pocketsphinx import Decoder

from phonoprint.audio import recognizer as recognizer_module
from phonoprint.audio.live import LiveTranscriber
from phonoprint.audio.recognizer import Recognizer, RecognizerOptions, read_lattice_scores
from phonoprint.audio.sources import Audio, open_file
from phonoprint.schemas.codec import INPUTS
from phonoprint.schemas.messages import Open, PhoneChunk, WordChunk
from phonoprint.schemas.writer import SessionWriter


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer(RecognizerOptions())


def list_words(utterances):
    return [word for utterance in utterances for word in utterance.words]


@pytest.mark.parametrize(
    ("sample_rate", "subtype"),
    [(8000, "PCM_16"), (8000, "ULAW"), (8000, "ALAW"), (16000, "PCM_16"), (44100, "FLOAT")],
)
def test_times_are_relative_to_the_call_start_in_every_encoding(
    recognizer, speech_samples, write_audio, sample_rate, subtype
):
    samples = soxr.resample(speech_samples, 8000, sample_rate)
    path = write_audio("call.wav", samples, sample_rate, subtype)
    call, utterances = recognizer.recognize_call(open_file(path), "en")
    assert [start for start, _ in call.speech] == pytest.approx([1.9, 4.85], abs=0.25)
    assert len(call.streams["en"]) > 15
    word_starts = [utterance.words[0].start for utterance in utterances]
    assert word_starts == pytest.approx([2.1, 5.05], abs=0.25)


def test_at_least_10_of_32_words_of_telephone_prompts_are_correct(recognizer, prompt_directory):
    references = {
        "conf-onlyperson": "you are currently the only person in this conference",
        "vm-nomore": "no more messages",
        "agent-pass": "please enter your password followed by the pound key",
        "pbx-invalid": "i am sorry that's not a valid extension please try again",
    }
    correct_count = 0
    for name, reference in references.items():
        _, utterances = recognizer.recognize_call(open_file(prompt_directory / f"{name}.wav"), "en")
        hypothesis = {word.word.partition("(")[0] for word in list_words(utterances)}
        correct_count += len(hypothesis & set(reference.split()))
    assert correct_count >= 10


def test_word_and_phone_likelihoods_share_a_scale_and_calls_are_independent(
    recognizer, prompt_directory
):
    path = prompt_directory / "vm-intro.wav"
    call, utterances = recognizer.recognize_call(open_file(path), "en")
    phones, words = call.streams["en"], list_words(utterances)
    is_in_word = np.any(
        [(phones.ends > word.start) & (phones.ends <= word.end) for word in words], axis=0
    )
    ratio = sum(word.log_likelihood for word in words) / phones.log_likelihoods[is_in_word].sum()
    assert 0.8 < ratio < 1.3
    assert recognizer.recognize_call(open_file(path), "en").utterances == utterances


def test_a_word_score_that_underflows_is_read_from_the_lattice(
    prompt_directory, write_audio, tmp_path
):
    # The vocabulary is one long word that does not match the audio.
    dictionary, model = tmp_path / "words.dict", tmp_path / "words.lm"
    dictionary.write_text("long " + "K AH N G R AE CH AH L EY SH AH N Z " * 2 + "\n")
    ngrams = "-0.5 <s> 0\n-0.5 </s> 0\n-0.1 long 0\n\n\\2-grams:\n-0.1 <s> long\n"
    model.write_text(f"\\data\\\nngram 1=3\nngram 2=1\n\n\\1-grams:\n{ngrams}\n\\end\\\n")
    prompt, _ = soundfile.read(prompt_directory / "demo-congrats.wav", frames=11500)
    path = write_audio("call.wav", np.concatenate([prompt[:10500], prompt[2000:], np.zeros(4000)]))
    recognizer = Recognizer(RecognizerOptions(dictionary=dictionary, language_model=model))
    (word,) = recognizer.recognize_call(open_file(path), "en").utterances[0].words
    assert -5000 < word.log_likelihood < -745
    first, second, *_ = recognizer._word_decoder.seg()
    arc_scores = read_lattice_scores(recognizer._word_decoder)
    arc_score = arc_scores[first.word, 0, second.word, second.start_frame]
    assert arc_score == pytest.approx(math.log(first.ascore))


def test_live_transcription_of_20_ms_packets_matches_whole_call_recognition(
    recognizer, speech_samples
):
    samples, messages = speech_samples.astype(np.float32), []
    session = SessionWriter(
        Open(session="call", streams=("en",), words=True),
        lambda message: messages.append(INPUTS.validate_message(message).message),
    )
    transcriber = LiveTranscriber(session, "en", recognizer, 8000)
    for offset in range(0, len(samples), 160):
        transcriber.add_samples(samples[offset : offset + 160])
    assert any(isinstance(message, WordChunk) for message in messages)
    transcriber.flush()
    phone_chunks = [message for message in messages if isinstance(message, PhoneChunk)]
    word_chunks = [message for message in messages if isinstance(message, WordChunk)]
    call, utterances = recognizer.recognize_call(Audio([samples], 8000), "en")
    assert [label for chunk in phone_chunks for label in chunk.labels] == call.streams["en"].labels
    assert [utterance for chunk in word_chunks for utterance in chunk.utterances] == utterances
    assert phone_chunks[-1].until == pytest.approx(len(samples) / 8000, abs=0.03)


def test_the_silence_probability_does_not_change_word_log_likelihoods(
    speech_samples, write_audio, monkeypatch
):
    path, scores = write_audio("call.wav", speech_samples), []
    for probability in (0.005, 0.05):
        monkeypatch.setattr(recognizer_module, "Decoder", partial(Decoder, silprob=probability))
        utterances = (
            Recognizer(RecognizerOptions()).recognize_call(open_file(path), "en").utterances
        )
        scores.append([word.log_likelihood for item in utterances for word in item.words])
    assert scores[0] == pytest.approx(scores[1], abs=0.25)


def test_line_noise_that_passes_the_detector_is_not_speech(shared_directory):
    audio = open_file(
        shared_directory / "cases" / "noise-poisons-folder" / "calls" / "open-line.wav"
    )
    call, utterances = Recognizer(RecognizerOptions()).recognize_call(audio, "en")
    assert (len(call.streams["en"]), len(call.speech), utterances) == (0, 0, [])

"""Seeded, simulated callers and recognizers, for the demo, the docs and the tests.

Callers speak call-center sentences. Five phone recognizers each map the words' pronunciations
through a confusion matrix that is perturbed by the speaker and, less, by the recording.
Accuracy on this data does not predict accuracy on real speech.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from phonoprint.arrays import Float64Array, IntArray
from phonoprint.data.call import Call, Phones
from phonoprint.formats.writing import format_mlf, format_rttm, format_table, format_utterances
from phonoprint.schemas.messages import Utterance, Word

_LEXICON = """
zero Z IH R OW, one W AH N, two T UW, three TH R IY, four F AO R, five F AY V, six S IH K S,
seven S EH V AH N, eight EY T, nine N AY N, i AY, would W UH D, like L AY K, to T UW,
check CH EH K, my M AY, balance B AE L AH N S, account AH K AW N T, number N AH M B ER, is IH Z,
please P L IY Z, change CH EY N JH, the DH AH, address AE D R EH S, on AA N, card K AA R D,
was W AA Z, lost L AO S T, yesterday Y EH S T ER D EY, can K AE N, you Y UW, send S EH N D,
a AH, new N UW, payment P EY M AH N T, did D IH D, not N AA T, go G OW, through TH R UW,
thank TH AE NG K, for F AO R, your Y AO R, help HH EH L P, need N IY D, cancel K AE N S AH L,
order AO R D ER, there DH EH R, charge CH AA R JH, this DH IH S, invoice IH N V OY S,
should SH UH D, usual Y UW ZH AH W AH L, be B IY, amount AH M AW N T, phone F OW N, when W EH N,
will W IH L, refund R IH F AH N D, arrive ER AY V, have HH AE V, question K W EH S CH AH N,
about AH B AW T, bill B IH L, savings S EY V IH NG Z, move M UW V, dollars D AA L ER Z
"""
PRONUNCIATIONS = {word: phones for word, *phones in map(str.split, _LEXICON.split(","))}
_SENTENCES = (
    "i would like to check my balance",
    "my account number is # # # # # #",
    "please change the address on my account",
    "my card was lost yesterday",
    "can you send a new card",
    "the payment did not go through",
    "thank you for your help",
    "i need to cancel order # # # #",
    "there is a new charge on this invoice",
    "this should be the usual amount",
    "my phone number is # # # # # # #",
    "when will the refund arrive",
    "i have a question about my bill",
    "please move # dollars to my savings",
)
_VOCABULARY = list(PRONUNCIATIONS)
_DIGITS = _VOCABULARY[:10]
_ARPABET = ["SIL", *sorted({phone for phones in PRONUNCIATIONS.values() for phone in phones})]
_PHONE_SETS = {  # silence first
    "en": " ".join(_ARPABET),
    "de": "sil a a: e: E I i: O o: U u: Y 2: @ 6 aI aU p b t d k g f v s z S C x h m n N l r j ts",
    "ja": "sil a i u e o a: i: u: e: o: k g s z sh j t d ch ts n h f b p m y r w N q",
    "zh": "sil a o e i u v ai ei ao ou an en ang eng b p m f d t n l g k h j q x zh ch sh r z c s",
    "es": "sil a e i o u p b B t d D k g G f T s x tS m n J l L r rr j w",
}
_PHONES = {stream: labels.split() for stream, labels in _PHONE_SETS.items()}
_RECORDINGS_PER_SPEAKER, _WORD_ERROR_RATE = 3, 0.15
_SPEAKER_SPREAD, _RECORDING_SPREAD = 1.0, 0.3


@dataclass(frozen=True)
class _Voice:
    """How each recognizer decodes each spoken phone, and the phone's mean duration."""

    confusions: dict[str, Float64Array]  # by stream: log odds [spoken phone, decoded phone]
    frame_scores: dict[str, Float64Array]  # by stream: log-likelihood per frame [decoded phone]
    duration_frames: Float64Array  # [spoken phone]

    @classmethod
    def create_average(cls, rng: np.random.Generator) -> _Voice:
        """Draw the population's mean voice."""
        confusions, spoken_ids = {}, np.arange(1, len(_ARPABET))
        for stream, labels in _PHONES.items():
            log_odds = rng.normal(0, 1, (len(_ARPABET), len(labels)))
            nearest_ids = np.resize(rng.permutation(len(labels) - 1) + 1, len(spoken_ids))
            decoded_ids, peak = (spoken_ids, 5.5) if stream == "en" else (nearest_ids, 4.5)
            log_odds[spoken_ids, decoded_ids] = peak
            log_odds[0, 0], log_odds[1:, 0] = 50, -50  # only silence is decoded as silence
            confusions[stream] = log_odds
        scores = {stream: rng.normal(-8, 0.5, len(labels)) for stream, labels in _PHONES.items()}
        durations = np.array([10 if phone[0] in "AEIOU" else 7 for phone in _ARPABET], float)
        return cls(confusions, scores, durations)

    def draw_variant(self, rng: np.random.Generator, spread: float) -> _Voice:
        """Return this voice with noise whose standard deviation is proportional to `spread`."""
        return _Voice(
            {stream: rng.normal(mean, 0.9 * spread) for stream, mean in self.confusions.items()},
            {stream: rng.normal(mean, 0.4 * spread) for stream, mean in self.frame_scores.items()},
            self.duration_frames * rng.lognormal(0, 0.15 * spread, len(self.duration_frames)),
        )


def write_simulated_data(output_directory: Path, seed: int = 0) -> None:
    """Write the data directories `train` and `dev`, which share no speaker."""
    rng, dev_directory = np.random.default_rng(seed), output_directory / "dev"
    write_directory = partial(_write_directory, _Voice.create_average(rng), rng)
    write_directory(
        output_directory / "train", range(1, 31), calls_per_recording=2, transcribed_count=1
    )
    speakers = write_directory(
        dev_directory, range(31, 37), calls_per_recording=3, transcribed_count=9
    )
    # A speaker's first recording, of three calls, is the enrollment.
    enrollments = [[speaker, *call_ids[:3]] for speaker, call_ids in speakers.items()]
    trials = [
        (model, call_id, "target" if speaker == model else "nontarget")
        for model in speakers
        for speaker, call_ids in speakers.items()
        for call_id in (call_ids[3:] if speaker == model else call_ids[3:5])
    ]
    _write_lines(dev_directory / "enroll", format_table(enrollments))
    _write_lines(dev_directory / "trials", format_table(trials))


def _write_directory(
    average_voice: _Voice,
    rng: np.random.Generator,
    directory: Path,
    speaker_numbers: range,
    *,
    calls_per_recording: int,
    transcribed_count: int,
) -> dict[str, list[str]]:
    """Write all files but `enroll` and `trials`, and return each speaker's call ids.

    Each speaker's first `transcribed_count` calls have words and a reference transcript.
    """
    speakers: dict[str, list[str]] = {f"caller-{number:02}": [] for number in speaker_numbers}
    calls, utt2spk, utt2session, utterances, references = {}, [], [], [], []
    for speaker, call_ids in speakers.items():
        speaker_voice = average_voice.draw_variant(rng, _SPEAKER_SPREAD)
        for recording in (f"{speaker}-r{i + 1}" for i in range(_RECORDINGS_PER_SPEAKER)):
            recording_voice = speaker_voice.draw_variant(rng, _RECORDING_SPREAD)
            for call_id in (f"{recording}-{i + 1}" for i in range(calls_per_recording)):
                calls[call_id], sentences = _simulate_call(recording_voice, rng)
                call_ids.append(call_id)
                utt2spk.append((call_id, speaker))
                utt2session.append((call_id, recording))
                for words in sentences if len(call_ids) <= transcribed_count else ():
                    utterance = _recognize_words(words, calls[call_id].streams["en"], rng)
                    utterances.append((call_id, utterance))
                    times = (f"{utterance.start:.2f}", f"{utterance.end:.2f}")
                    transcript = [word.word for word in words]
                    references.append([call_id, "1", speaker, *times, *transcript])
    directory.mkdir(parents=True, exist_ok=True)
    for stream in _PHONES:
        phones = {call_id: call.streams[stream] for call_id, call in calls.items()}
        _write_lines(directory / f"phones.{stream}.mlf", format_mlf(phones))
    speech = {call_id: call.speech for call_id, call in calls.items() if call.speech is not None}
    genders = [(speaker, "fm"[i % 2]) for i, speaker in enumerate(speakers)]
    _write_lines(directory / "speech.rttm", format_rttm(speech))
    _write_lines(directory / "utt2spk", format_table(utt2spk))
    _write_lines(directory / "utt2session", format_table(utt2session))
    _write_lines(directory / "spk2gender", format_table(genders))
    _write_lines(directory / "words.jsonl", format_utterances(utterances))
    _write_lines(directory / "reference.stm", format_table(references))
    return speakers


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(lines), encoding="utf-8")


def _simulate_call(voice: _Voice, rng: np.random.Generator) -> tuple[Call, list[list[Word]]]:
    """Return the recognizers' phones for 40 to 60 s of speech, and each sentence's true words."""
    spoken_ids, end_frames, sentences = [0], [int(rng.integers(20, 50))], []
    min_frames = rng.integers(4000, 5400)
    while end_frames[-1] < min_frames:
        template = _SENTENCES[rng.integers(len(_SENTENCES))].split()
        words = [_DIGITS[rng.integers(10)] if word == "#" else word for word in template]
        ids = [_ARPABET.index(phone) for word in words for phone in PRONUNCIATIONS[word]]
        durations = np.rint(voice.duration_frames[ids] * rng.lognormal(0, 0.25, len(ids)))
        boundaries = np.cumsum([end_frames[-1], *np.maximum(3, durations).astype(int).tolist()])
        word_offsets = np.cumsum([0, *(len(PRONUNCIATIONS[word]) for word in words)])
        times = (boundaries[word_offsets] / 100).tolist()
        sentences.append([Word(word, times[i], times[i + 1]) for i, word in enumerate(words)])
        spoken_ids += [*ids, 0]
        end_frames += [*boundaries[1:].tolist(), int(boundaries[-1] + rng.integers(30, 90))]
    streams = {
        stream: _recognize_phones(stream, voice, np.array(spoken_ids), np.array(end_frames), rng)
        for stream in _PHONES
    }
    speech = np.array([(words[0].start - 0.1, words[-1].end + 0.1) for words in sentences])
    return Call(streams, speech.round(2)), sentences


def _recognize_phones(
    stream: str, voice: _Voice, spoken_ids: IntArray, end_frames: IntArray, rng: np.random.Generator
) -> Phones:
    """Draw the output of the phone recognizer of `stream`."""
    if stream != "en":  # a foreign recognizer deletes some phones and shifts the others' ends
        is_retained = (spoken_ids == 0) | (rng.random(len(spoken_ids)) > 0.08)
        spoken_ids = spoken_ids[is_retained]
        end_frames = end_frames[is_retained] + rng.integers(-1, 2, is_retained.sum())
    cumulative_odds = np.exp(voice.confusions[stream]).cumsum(axis=1)[spoken_ids]
    draws = cumulative_odds[:, -1:] * rng.random((len(spoken_ids), 1))
    ids = (cumulative_odds < draws).sum(axis=1).astype(np.int32)
    start_frames = np.append(0, end_frames[:-1])
    scores = rng.normal(voice.frame_scores[stream][ids], 0.8) * (end_frames - start_frames)
    return Phones(_PHONES[stream], ids, start_frames / 100, end_frames / 100, scores.round(1))


def _recognize_words(reference: list[Word], phones: Phones, rng: np.random.Generator) -> Utterance:
    """Draw a word recognizer's output. Errors tend to have lower likelihood and confidence."""
    assert phones.log_likelihoods is not None
    words = []
    for word in reference:
        is_error = rng.random() < _WORD_ERROR_RATE
        text = _VOCABULARY[rng.integers(len(_VOCABULARY))] if is_error else word.word
        is_in_word = (phones.ends > word.start) & (phones.ends <= word.end)
        penalty = rng.normal(1.4 if is_error else 0.4, 0.5) * 100 * (word.end - word.start)
        score = round(float(phones.log_likelihoods[is_in_word].sum()) - penalty, 1)
        confidence = round(rng.beta(3, 2) if is_error else rng.beta(5, 1.2), 3)
        words.append(Word(text, word.start, word.end, score, confidence))
    return Utterance(round(words[0].start - 0.1, 2), round(words[-1].end + 0.1, 2), tuple(words))

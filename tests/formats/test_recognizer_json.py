"""Detection, events, errors and scores in the JSON formats."""

import json
import math

import pytest
from formats import samples
from formats.samples import WORD_SAMPLES, WORDS, to_json_lines
from formats.test_parsers import list_speaker_turns, list_tokens, parse_text

from phonoprint.errors import BadFile
from phonoprint.formats import FORMATS, Options, select_caller_segments
from phonoprint.formats.detection import detect_json_format

JSON_SAMPLES = [key for key, sample in WORD_SAMPLES.items() if sample.text[0] in "{["]


def parse_documents(name, *documents, **options):
    return parse_text(name, to_json_lines(*documents), **options)


def get_sample_text(format_name):
    return next(text for name, text, _ in WORD_SAMPLES.values() if name == format_name)


def list_utterances(segments):
    return [utterance for segment in segments for utterance in segment.utterances]


@pytest.mark.parametrize("sample", JSON_SAMPLES)
def test_the_format_of_every_json_sample_is_detected(sample):
    name, text, _ = WORD_SAMPLES[sample]
    assert FORMATS[detect_json_format(text.encode(), Options())] == FORMATS[name]
    assert list_tokens(parse_text("json", text)) == WORDS


def test_json_that_fits_two_formats_or_none_is_an_error():
    both = json.loads(WORD_SAMPLES["transformers"].text) | {"result": samples.make_word_dicts("c")}
    with pytest.raises(BadFile, match=r"several formats \(vosk, transformers\)"):
        parse_documents("json", both)
    with pytest.raises(BadFile, match="no word times in any JSON format"):
        parse_documents("json", {"text": "hello"})


@pytest.mark.parametrize("sample", ["transformers", "sherpa-onnx", "assemblyai", "jsonl"])
def test_the_error_for_a_wrong_format_names_the_right_one(sample):
    name, text, _ = WORD_SAMPLES[sample]
    with pytest.raises(BadFile, match=f"set the format to {name}"):
        parse_text("whisper", text)


@pytest.mark.parametrize(
    ("name", "event"),
    [
        ("aws", {"CategoryEvent": {"MatchedCategories": ["billing"]}}),
        ("aws", {"detail-type": "CallAnalyticsMetadata", "Metadata": "{}"}),
        ("aws", {"UtteranceEvent": {"IsPartial": True, "Transcript": ""}}),
        ("azure", {"context": {"serviceTag": "a"}}),
        ("azure", {"RecognitionStatus": "InitialSilenceTimeout", "Offset": 0, "Duration": 5}),
        ("azure", {}),
        ("google", {"totalBilledTime": "3s", "requestId": "1"}),
        ("google", {"metadata": {"requestId": "1"}}),
        ("deepgram", {"type": "UtteranceEnd", "channel": [0, 1], "last_word_end": 2}),
        ("whisper", {"uid": "a", "status": "WAIT", "message": 1.5}),
        ("whisper", {"uid": "a", "message": "DISCONNECT"}),
        ("assemblyai", {"type": "Begin", "id": "a", "expires_at": 1}),
        ("assemblyai", {"type": "Warning", "warning_code": 1, "warning": "slow"}),
        ("speechmatics", {"message": "Info", "type": "recognition_quality", "reason": "phone"}),
    ],
)
def test_a_normal_event_is_skipped(name, event):
    assert parse_documents(name, event, is_whole_file=False) == []
    text = to_json_lines(event) + get_sample_text(name) + to_json_lines(event)
    assert list_tokens(parse_text("json", text)) == WORDS


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("deepgram", {"type": "Error", "code": "NET-0001", "description": "idle"}, "NET-0001"),
        ("deepgram", {"err_code": "INVALID_AUTH", "err_msg": "no"}, "INVALID_AUTH"),
        ("aws", {"LimitExceededException": {"Message": "quota"}}, "LimitExceededException"),
        ("aws", {"Error": {"Code": "ThrottlingException"}}, "ThrottlingException"),
        ("aws", {"TranscriptionJob": {"FailureReason": "bad rate"}}, "bad rate"),
        ("azure", {"RecognitionStatus": "TooManyRequests"}, "TooManyRequests"),
        ("azure", {"RecognitionStatus": 4}, "RecognitionStatus Error"),
        ("azure", {"error": {"code": "InvalidPayload", "message": "no"}}, "InvalidPayload"),
        ("google", {"error": {"code": 11, "status": "OUT_OF_RANGE"}}, "OUT_OF_RANGE: 11"),
        ("whisper", {"uid": "a", "status": "ERROR", "message": "no model"}, "no model"),
        ("whisper", {"error": {"code": "invalid_api_key", "message": "no"}}, "invalid_api_key"),
        ("assemblyai", {"type": "Error", "error_code": 3007, "error": "chunk"}, "3007"),
        ("speechmatics", {"message": "Error", "type": "quota_exceeded"}, "quota_exceeded"),
        ("transformers", {"error": "the model is loading"}, "the model is loading"),
    ],
)
def test_a_recognizer_error_is_reported_by_name(name, message, expected, caplog):
    error_line, words_line = to_json_lines(message), get_sample_text(name)
    for format_name, text in [(name, error_line), ("json", words_line + error_line)]:
        with pytest.raises(BadFile, match=f"reported an error.*{expected}"):
            parse_text(format_name, text, is_whole_file=format_name == "json")
    assert list_tokens(parse_text(name, error_line + words_line)) == WORDS
    assert expected in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"result": [{"word": "a", "start": 0,5, "end": 1,5}]}', "decimal commas.*locale"),
        ('{"segments": [{"start": "0,5", "end": "1,5"}]}', "decimal commas"),
        ('{"result": [{"word": "1,000", "start": 1', "truncated"),
        ('{"result": [{"word": "a", "start": "N/A", "end": 1}]}', r"Vosk.*result\[0\].start"),
        ("{'text': 'hello'}", "Python's repr"),
        (json.dumps([json.dumps({"text": ""})]), "encoded twice"),
        ('{"duration": 2, "segments": [{"text": "a b"}]}', "timestamp_granularities"),
        ('{"chunks": [{"text": " a b", "timestamp": [0, 1]}]}', 'return_timestamps="word"'),
        ('{"transcription": [{"text": " a b"}]}', "--output-json-full"),
        ('{"text": "a", "tokens": ["a"], "timestamps": []}', "model that reports timestamps"),
        ('{"status": "queued", "audio_url": "a"}', "still queued"),
        (
            '{"recognizedPhrases": [{"offsetInTicks": 0, "nBest": [{"lexical": "a"}]}]}',
            "wordLevelTimestampsEnabled",
        ),
        (
            to_json_lines(*({"jobName": name, "results": {"items": []}} for name in "ab")),
            "several recordings",
        ),
    ],
)
def test_a_refusal_names_the_cause(text, cause):
    with pytest.raises(BadFile, match=cause):
        parse_text("json", text)


def test_a_google_message_without_final_markers_is_interim_unless_it_is_a_batch_response():
    response = {"results": [samples.make_google_result(resultEndOffset="2.25s")]}
    assert parse_documents("google", response, is_whole_file=False) == []
    response["metadata"] = {"totalBilledDuration": "3s"}
    assert list_tokens(parse_documents("google", response, is_whole_file=False)) == WORDS


def test_azure_ticks_may_be_strings():
    words = [
        {"Word": text, "Offset": f"{start * 1e7:.0f}", "Duration": f"{(end - start) * 1e7:.0f}"}
        for text, start, end in WORDS
    ]
    assert list_tokens(parse_documents("azure", {"NBest": [{"Words": words}]})) == WORDS


def test_an_unknown_speaker_is_neither_a_second_speaker_nor_the_selected_one():
    words = samples.make_azure_words("Word", "Offset", "Duration", 1e7)
    results = [
        {"SpeakerId": label, "NBest": [{"Words": [word]}]}
        for label, word in zip(("Unknown", "Guest-1"), words, strict=True)
    ]
    segments = parse_documents("azure", *results)
    assert list_tokens(select_caller_segments(segments, "file", None, None)) == WORDS
    assert list_tokens(select_caller_segments(segments, "file", None, "Guest-1")) == WORDS[1:]


def test_phrase_scores_and_alternatives_are_kept_on_the_utterance():
    words = samples.make_azure_words("Word", "Offset", "Duration", 1e7)
    ranked = [{"Confidence": 0.25, "Words": words}, {"Lexical": "hello bear"}]
    (azure,) = list_utterances(parse_documents("azure", {"NBest": ranked}))
    assert (azure.confidence, azure.alternatives) == (0.25, ("hello bear",))
    ranked = [{"result": samples.make_word_dicts("other"), "text": "a", "confidence": 200}]
    ranked.append({"text": "b", "confidence": 200 - math.log(3)})
    (vosk,) = list_utterances(parse_documents("vosk", {"alternatives": ranked}))
    assert (vosk.confidence, vosk.alternatives) == (pytest.approx(0.75), ("b",))


def test_the_words_of_openais_api_get_the_scores_of_their_segments():
    parts = [
        {"start": start, "end": end, "text": text, "no_speech_prob": start / 10}
        | {"compression_ratio": end, "avg_logprob": math.log(0.5)}
        for text, start, end in WORDS
    ]
    response = {"segments": parts, "words": samples.make_word_dicts("other")}
    assert [
        (item.words[0].word, item.no_speech_prob, item.compression_ratio, item.confidence)
        for item in list_utterances(parse_documents("whisper", response))
    ] == [("hello", 0.1, 1.5, 0.5), ("there", 0.15, 2.25, 0.5)]


def test_untimed_words_at_the_edges_of_segments_share_the_pause():
    hello, there = ({"word": "w", "start": start, "end": start + 1} for start in (1, 5))
    parts = [
        {"start": 1, "end": 2, "words": [hello, {"word": "1"}, {"word": "2"}]},
        {"start": 5, "end": 6, "words": [{"word": "3"}, there, {"word": "4"}]},
    ]
    tokens = list_tokens(parse_documents("whisperx", {"segments": parts}))
    assert [token for token in tokens if token[0] != "w"] == [
        *[("1", 2, 3), ("2", 3, 4), ("3", 4, 5), ("4", 6, 7)]
    ]


def test_characters_that_span_byte_tokens_are_decoded():
    result = {"tokens": [" caf", "<0xC3>", "<0xA9>"], "timestamps": [0, 0.1, 0.2]}
    assert list_tokens(parse_documents("sherpa-onnx", result)) == [("café", 0, 0.5)]
    tokens = [
        {"text": text, "offsets": {"from": 100 * index, "to": 100 * index + 100}}
        for index, text in enumerate([" caf\xc3", "\xa9"])
    ]
    output = {"transcription": [{"text": " caf\xc3\xa9", "tokens": tokens}]}
    data = json.dumps(output, ensure_ascii=False).encode("latin-1")
    assert list_tokens(parse_text("json", data)) == [("café", 0, 0.2)]


def test_a_sherpa_onnx_file_without_final_results_yields_the_last_of_each_segment():
    results = [
        {"tokens": [f" {text}"], "timestamps": [0], "segment": index, "start_time": index}
        | {"is_final": False, "ys_probs": [math.log(0.5)]}
        for text, index in [("for", 0), ("forty", 0), ("two", 1)]
    ]
    utterances = list_utterances(parse_text("sherpa-onnx", to_json_lines(*results) + "Done!"))
    words = [(word.word, word.start, word.confidence) for u in utterances for word in u.words]
    assert words == [("forty", 0, 0.5), ("two", 1, 0.5)]


def test_the_channels_and_speakers_of_the_new_formats_stay_separate():
    words = [
        {"text": text, "start": 0, "end": 500, "channel": channel, "speaker": "A"}
        for text, channel in [("hello", "1"), ("there", "2")]
    ]
    expected = [("1", "A", "hello"), ("2", "A", "there")]
    transcript = {"status": "completed", "words": words}
    assert list_speaker_turns(parse_documents("assemblyai", transcript)) == expected
    messages = [
        {"message": "AddTranscript", "channel": channel}
        | {"results": [{"start_time": 0, "end_time": 1, "alternatives": [alternative]}]}
        for channel, speaker, text in expected
        for alternative in [{"content": text, "speaker": speaker}]
    ]
    assert list_speaker_turns(parse_documents("speechmatics", *messages)) == expected


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("aws-category-event.jsonl", "lost card"),
        ("aws-chime-itemtype.jsonl", "lost card"),
        ("azure-unknown-speaker.jsonl", "hello my card is lost"),
        ("google-interim-no-stability.jsonl", "forty two"),
        ("whisperlive-status.jsonl", "good morning"),
        ("whisperlive-wordless-final.jsonl", "good morning yes my card is lost"),
        ("whispercpp-subwords/call-1.json", "I'd like my overdraft."),
        ("other-json/sherpa.json", "GOOD MORNING"),
        ("other-json/transformers.json", "Good morning"),
    ],
)
def test_files_from_bug_reports_yield_their_words(shared_directory, file, text):
    segments = parse_text("json", (shared_directory / "cases" / file).read_bytes())
    selected = select_caller_segments(segments, file, None, None)
    assert " ".join(word for word, _, _ in list_tokens(selected)) == text

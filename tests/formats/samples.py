"""Small documents of every format, each with the same two words or three phones."""

import json
from typing import NamedTuple


class Sample(NamedTuple):
    format_name: str
    text: str
    kind: str


WORDS = [("hello", 1.0, 1.5), ("there", 1.5, 2.25)]
PHONES = [("HH", 1.0, 1.1), ("AH", 1.1, 1.25), ("L", 1.25, 1.5)]


def to_json_lines(*documents):
    return "".join(json.dumps(document) + "\n" for document in documents)


def map_words(convert):
    return [convert(text, start, end) for text, start, end in WORDS]


def make_word_dicts(confidence_key, **fields):
    return map_words(
        lambda word, start, end: {
            "word": word,
            "start": start,
            "end": end,
            confidence_key: 0.5,
            **fields,
        }
    )


def make_aws_items(**fields):
    punctuation = {"type": "punctuation", "alternatives": [{"content": ".", "confidence": "0.0"}]}
    timed_words = map_words(
        lambda word, start, end: {
            "type": "pronunciation",
            "start_time": str(start),
            "end_time": str(end),
            "alternatives": [{"content": word, "confidence": "0.5"}],
            **fields,
        }
    )
    return [*timed_words, punctuation]


def make_aws_event(is_partial):
    items = map_words(
        lambda word, start, end: {
            "Type": "pronunciation",
            "Content": word,
            "StartTime": start,
            "EndTime": end,
        }
    )
    items.append({"Type": "punctuation", "Content": ".", "StartTime": 2.25, "EndTime": 2.25})
    best = {"Transcript": "hello there.", "Items": items[is_partial:]}
    result = {"IsPartial": is_partial, "StartTime": 1, "EndTime": 2.25, "Alternatives": [best]}
    return {"Transcript": {"Results": [result]}}


def make_deepgram_event(is_final, channel=0):
    best = {
        "transcript": "hello there",
        "words": make_word_dicts("confidence")[: 2 if is_final else 1],
    }
    return {
        **{"type": "Results", "is_final": is_final, "channel_index": [channel, 2]},
        **{"start": 0.5, "duration": 2, "channel": {"alternatives": [best]}},
    }


def make_google_result(
    start_key="startTime", end_key="endTime", format_time="{}s".format, **fields
):
    timed_words = map_words(
        lambda word, start, end: {
            "word": word,
            start_key: format_time(start),
            end_key: format_time(end),
        }
    )
    return {"alternatives": [{"transcript": "hello there", "words": timed_words}], **fields}


def make_azure_words(text_key, offset_key, duration_key, scale):
    return map_words(
        lambda word, start, end: {
            text_key: word,
            offset_key: start * scale,
            duration_key: (end - start) * scale,
        }
    )


def make_sphinx_units(units):
    return [
        {"t": text, "b": start, "d": round(end - start, 3), "p": 0.5} for text, start, end in units
    ]


def make_textgrid(tiers):
    text = f'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n3\n<exists>\n{len(tiers)}\n'
    for name, intervals in tiers.items():
        text += f'"IntervalTier"\n"{name}"\n0\n3\n{len(intervals)}\n'
        text += "".join(f'{start}\n{end}\n"{label}"\n' for label, start, end in intervals)
    return text


_REC = "".join(
    f"{round(start * 1e7)} {round(end * 1e7)} {label} -20.5\n" for label, start, end in PHONES
)
_LONG_TEXTGRID = """File type = "ooTextFile"
Object class = "TextGrid"
xmin = 0
xmax = 3
tiers? <exists>
size = 2
item []:
    item [1]:
        class = "TextTier"
        name = "notes"
        xmin = 0
        xmax = 3
        points: size = 1
        points [1]:
            number = 0.5 ! 7 is a comment
            mark = "a ""quoted"" 12
second line"
    item [2]:
        class = "IntervalTier"
        name = "Phones"
        xmin = 0
        xmax = 3
        intervals: size = 3
""" + "".join(
    f'intervals [{index}]:\n xmin = {start}\n xmax = {end}\n text = "{label}"\n'
    for index, (label, start, end) in enumerate(PHONES, 1)
)

_PHONE_DOCUMENTS = {
    "mlf": ("mlf", f'#!MLF!#\n"*/call.rec"\n{_REC}15000000 15000000 sp -0.1\n.\n'),
    "mlf-alternatives": ("mlf", f'#!MLF!#\n"call.lab"\n{_REC}///\n0 900000 M -3\n.\n'),
    "rec": ("rec", _REC),
    "rec-in-context": (
        "rec",
        "10000000 11000000 HH+AH -1 HELLO\n11000000 12500000 HH-AH+L -1\n12500000 1.5e7 AH-L -1",
    ),
    "kaldi-ctm": ("ctm", ";; phones\nc 1 1.0 0.1 HH_B\nc 1 1.25 0.25 L_E\nc 1 1.1 0.15 AH_I\n"),
    "allosaurus": ("allosaurus", "1.000 0.100 HH\n1.100 0.150 AH\n1.250 0.250 L"),
    "allosaurus-top-k": (
        "allosaurus",
        "c.wav 1 0.1 HH (0.9) F (0.1)\n1.1 0.15 AH (0.5) E (0.2)\n1.25 0.25 L (0.7) R (0.1)\n",
    ),
    "textgrid-short": ("textgrid", make_textgrid({"words": WORDS, "phones": PHONES})),
    "textgrid-long": ("textgrid", _LONG_TEXTGRID),
    "pocketsphinx-allphone": (
        "pocketsphinx",
        to_json_lines({"b": 1, "d": 1, "t": "", "w": make_sphinx_units(PHONES)}),
    ),
    "pocketsphinx-aligned": (
        "pocketsphinx",
        to_json_lines(
            {
                "b": 1,
                "d": 1,
                "t": "",
                "w": [{"b": 1, "d": 1, "t": "hul", "w": make_sphinx_units(PHONES)}],
            }
        ),
    ),
}

_SEGMENT = {"start": 1, "end": 2.25, "text": " hello there"}
_AZURE = {"RecognitionStatus": "Success", "Offset": 10_000_000, "Duration": 12_500_000}
_AZURE["NBest"] = [
    {"Lexical": "hello there", "Words": make_azure_words("Word", "Offset", "Duration", 1e7)}
]
_VOSK = {"result": make_word_dicts("conf"), "text": "hello there"}
_NANOS = make_google_result(
    format_time=lambda time: {"seconds": str(int(time)), "nanos": round(time % 1 * 1e9)}
)

_WORD_DOCUMENTS = {
    "ctm": (
        "ctm",
        "c A 1.0 0.5 hello 0.5\nc A * * <ALT_BEGIN>\nc A 1.5 0.75 there 1.00\nc A * * <ALT>\n"
        "c A 1.5 0.75 their 0.2\nc A * * <ALT_END>\nc A 2.25 0.1 <eps> 1.00\n",
    ),
    "jsonl": (
        "jsonl",
        to_json_lines({"call": "c", "start": 1, "end": 2, "words": make_word_dicts("confidence")}),
    ),
    "textgrid": ("textgrid", make_textgrid({"words": [("", 0, 1), *WORDS], "phones": PHONES})),
    "pocketsphinx": (
        "pocketsphinx",
        to_json_lines(
            {
                "b": 0,
                "d": 3,
                "t": "",
                "w": make_sphinx_units([("<s>", 0, 1), *WORDS, ("[NOISE]", 2.25, 3)]),
            }
        ),
    ),
    "vosk-stream": ("vosk", to_json_lines({"partial": "hel"}, _VOSK, _VOSK, {"text": ""})),
    "vosk-printed": ("vosk", json.dumps({"partial": ""}, indent=2) + json.dumps(_VOSK, indent=2)),
    "vosk-alternatives": (
        "vosk",
        to_json_lines([{"alternatives": [_VOSK | {"confidence": 210.5}]}]),
    ),
    "whisper": (
        "whisper",
        to_json_lines({"segments": [_SEGMENT | {"words": make_word_dicts("probability")}]}),
    ),
    "whisper-api": (
        "whisper",
        to_json_lines({"segments": [_SEGMENT], "words": make_word_dicts("other")}),
    ),
    "faster-whisper": (
        "faster-whisper",
        to_json_lines(
            _SEGMENT | {"words": map_words(lambda word, start, end: [start, end, f" {word}", 0.5])}
        ),
    ),
    "whisper-live": (
        "whisper",
        to_json_lines(
            {
                "segments": [
                    _SEGMENT | {"completed": False, "words": make_word_dicts("probability")[:1]}
                ]
            },
            {"segments": [_SEGMENT | {"completed": True, "words": make_word_dicts("probability")}]},
        ),
    ),
    "whisperx-untimed": (
        "whisperx",
        to_json_lines(
            {"segments": [_SEGMENT | {"words": [make_word_dicts("score")[0], {"word": "there"}]}]}
        ),
    ),
    "whisperx-nan": (
        "whisperx",
        to_json_lines(
            {"segments": [_SEGMENT | {"words": make_word_dicts("other", score=float("nan"))}]}
        ),
    ),
    "deepgram": (
        "deepgram",
        to_json_lines(
            {
                "results": {
                    "channels": [{"alternatives": [{"words": make_word_dicts("confidence")}]}]
                }
            }
        ),
    ),
    "deepgram-live": (
        "deepgram",
        to_json_lines(
            {"type": "SpeechStarted", "channel": [0, 1], "timestamp": 1},
            *map(make_deepgram_event, (False, True, True)),
            {"type": "Metadata", "duration": 3, "channels": 1},
        ),
    ),
    "deepgram-flux": (
        "deepgram",
        to_json_lines(
            *(
                {"type": "TurnInfo", "event": event, "words": make_word_dicts("c")}
                for event in ("Update", "EndOfTurn")
            )
        ),
    ),
    "aws": ("aws", to_json_lines({"results": {"items": make_aws_items()}})),
    "aws-live": (
        "aws",
        to_json_lines(make_aws_event(True), {"TranscriptEvent": make_aws_event(False)}),
    ),
    "aws-call-analytics": (
        "aws",
        to_json_lines(
            {
                "UtteranceEvent": {
                    "IsPartial": False,
                    "ParticipantRole": "CUSTOMER",
                    "Transcript": "hello there",
                    "Items": map_words(
                        lambda word, start, end: {
                            "Content": word,
                            "BeginOffsetMillis": start * 1000,
                            "EndOffsetMillis": end * 1000,
                        }
                    ),
                }
            }
        ),
    ),
    "google": ("google", to_json_lines({"results": [make_google_result()]})),
    "google-operation": (
        "google",
        to_json_lines({"done": True, "response": {"results": [_NANOS]}}),
    ),
    "google-v2-batch": (
        "google",
        to_json_lines(
            {
                "results": {
                    "uri": {
                        "transcript": {"results": [make_google_result("startOffset", "endOffset")]}
                    }
                }
            }
        ),
    ),
    "google-live": (
        "google",
        to_json_lines(
            {"results": [{"alternatives": [{"transcript": "hel"}], "stability": 0.01}]},
            *[{"results": [make_google_result("start_time", "end_time", is_final=True)]}] * 2,
            {"speechEventType": "END_OF_SINGLE_UTTERANCE"},
        ),
    ),
    "azure-live": (
        "azure",
        to_json_lines(
            {"Text": "hel", "Offset": 10_000_000, "Duration": 2_000_000},
            _AZURE,
            {"RecognitionStatus": "EndOfDictation", "Offset": 30_000_000, "Duration": 0},
        ),
    ),
    "azure-batch": (
        "azure",
        to_json_lines(
            {
                "duration": "PT3S",
                "recognizedPhrases": [
                    {
                        "recognitionStatus": "Success",
                        "offset": "PT1S",
                        "nBest": [
                            {
                                "words": make_azure_words(
                                    "word", "offsetInTicks", "durationInTicks", 1e7
                                )
                            }
                        ],
                    }
                ],
            }
        ),
    ),
    "azure-fast": (
        "azure",
        to_json_lines(
            {
                "phrases": [
                    {
                        "words": make_azure_words(
                            "text", "offsetMilliseconds", "durationMilliseconds", 1000
                        )
                    }
                ]
            }
        ),
    ),
}

_MILLISECOND_WORDS = map_words(
    lambda word, start, end: {"text": word, "start": start * 1000, "end": end * 1000}
)
_TURN = {"type": "Turn", "end_of_turn": True, "words": _MILLISECOND_WORDS}
_FORMATTED_WORDS = [word | {"text": word["text"].title()} for word in _MILLISECOND_WORDS]
_SPEECHMATICS_RESULTS = [
    *map_words(
        lambda word, start, end: {
            **{"type": "word", "start_time": start, "end_time": end},
            "alternatives": [{"content": word, "confidence": 0.5, "speaker": "UU"}],
        }
    ),
    {"type": "punctuation", "start_time": 3, "end_time": 3, "alternatives": [{"content": "%"}]},
]
_SUBWORDS = [(" hel", 1.0, 1.25), ("lo", 1.25, 1.5), (" there", 1.5, 2.25)]
_CPP_TOKENS = [
    {"text": text, "offsets": {"from": start * 1000, "to": end * 1000}, "p": 0.5}
    for text, start, end in [("[_BEG_]", 1, 1), *_SUBWORDS, ("[_TT_112]", 2.25, 2.25)]
]
_CPP_SEGMENT = {"text": " hello there", "offsets": {"from": 1000, "to": 2250}}
_SHERPA = {"text": "hello there", "tokens": [text for text, _, _ in _SUBWORDS], "start_time": 1}
_SHERPA |= {"timestamps": [0, 0.25, 0.5], "durations": [0.25, 0.25, 0.75]}
_CHUNKS = map_words(lambda word, start, end: {"text": f" {word}", "timestamp": [start, end]})
_WORD_DOCUMENTS |= {
    "assemblyai": (
        "assemblyai",
        to_json_lines({"status": "completed", "text": "hello there", "words": _MILLISECOND_WORDS}),
    ),
    "assemblyai-live": (
        "assemblyai",
        to_json_lines(
            _TURN | {"end_of_turn": False, "words": _FORMATTED_WORDS[:1]},
            _TURN,
            _TURN | {"turn_is_formatted": True, "words": _FORMATTED_WORDS},
            {"type": "Termination", "audio_duration_seconds": 3},
        ),
    ),
    "speechmatics": ("speechmatics", to_json_lines({"results": _SPEECHMATICS_RESULTS})),
    "speechmatics-live": (
        "speechmatics",
        to_json_lines(
            {"message": "AddPartialTranscript", "results": _SPEECHMATICS_RESULTS[:1]},
            {"message": "AddTranscript", "results": _SPEECHMATICS_RESULTS},
            {"message": "EndOfTranscript"},
        ),
    ),
    "whisper.cpp": (
        "whisper.cpp",
        to_json_lines({"transcription": [_CPP_SEGMENT | {"tokens": _CPP_TOKENS}]}),
    ),
    "whisper.cpp-max-len": ("whisper.cpp", to_json_lines({"transcription": _CPP_TOKENS[1:-1]})),
    "sherpa-onnx": ("sherpa-onnx", to_json_lines(_SHERPA)),
    "sherpa-onnx-live": (
        "sherpa-onnx",
        to_json_lines(
            {"text": "hel", "tokens": [" hel"], "timestamps": [1], "is_final": False},
            _SHERPA | {"is_final": True},
        ),
    ),
    "transformers": ("transformers", to_json_lines({"text": " hello there", "chunks": _CHUNKS})),
}

PHONE_SAMPLES = {
    key: Sample(name, text, "phones") for key, (name, text) in _PHONE_DOCUMENTS.items()
}
WORD_SAMPLES = {key: Sample(name, text, "words") for key, (name, text) in _WORD_DOCUMENTS.items()}
SAMPLES = {f"phones-{key}": sample for key, sample in PHONE_SAMPLES.items()}
SAMPLES |= {f"words-{key}": sample for key, sample in WORD_SAMPLES.items()}

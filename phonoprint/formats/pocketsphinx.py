"""The JSON lines of the `pocketsphinx` program (programs/pocketsphinx_main.c).

An utterance has a start `b`, a duration `d`, a probability `p`, a text `t` and its words `w`,
each of the same shape. `-phone_align yes` nests phones in the words, and `p` is then an acoustic
score, not a confidence. With `-allphone` the words are phones.
"""

import re

import msgspec

from phonoprint.formats.documents import DocumentDecoder
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import Token, build_phones, build_word_segments, compute_end_time

FILLER = re.compile(r"<.*>|\[.*\]|\+.*\+")
_WORD_PATTERN = re.compile(r"</?s>|<sil>|.*\(\d+\)|[a-z']{5,}")  # matches no phone label


class _Unit(msgspec.Struct, gc=False):
    """An utterance, a word or a phone."""

    start: float = msgspec.field(name="b")
    duration: float = msgspec.field(name="d")
    text: str = msgspec.field(name="t")
    probability: float | None = msgspec.field(default=None, name="p")
    children: tuple[_Unit, ...] = msgspec.field(default=(), name="w")


_DECODER = DocumentDecoder(_Unit, "PocketSphinx")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the phones or words (`options.kind`) of PocketSphinx's utterances."""
    if options.kind == "words":
        return _DECODER.decode_segments(data, options, _convert_words)
    labels = {}  # keyed by interval, which deduplicates a repeated utterance
    for utterance in _DECODER.decode_documents(data, options):
        for word in utterance.children:
            if not word.children and _WORD_PATTERN.fullmatch(word.text):
                cause = "contains words, not phones; use -allphone or -phone_align yes"
                raise options.create_error(cause)
            for phone in word.children or (word,):
                end = compute_end_time(phone.start, phone.duration, options)
                labels[phone.start, end] = phone.text
    starts, ends = [start for start, _ in labels], [end for _, end in labels]
    return [Segment(phones=build_phones(list(labels.values()), starts, ends, None, options))]


def _convert_words(utterance: _Unit, options: Options) -> list[Segment]:
    tokens = []
    for word in utterance.children:
        if not FILLER.fullmatch(word.text):
            end = compute_end_time(word.start, word.duration, options)
            confidence = None if word.children else word.probability
            tokens.append(Token(word.text, word.start, end, confidence))
    end = compute_end_time(utterance.start, utterance.duration, options)
    return build_word_segments(tokens, options, (utterance.start, end))

"""JSON input in the forms that recognizers emit: one document, a list, or a sequence."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from phonoprint.errors import BadFile
from phonoprint.formats.clock import join_streams
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.text import decode_text
from phonoprint.schemas.limits import MAX_ALTERNATIVE_CHARACTERS, MAX_ALTERNATIVES

log = logging.getLogger(__name__)

# Python's json module writes these, and WhisperX's output contains them.
_NON_FINITE_NUMBER = re.compile(rb'(?P<string>"(?:[^"\\]|\\.)*+"?)|NaN|-?Infinity')
_EMPTY_DOCUMENT = re.compile(rb"^\{\}$", re.MULTILINE)  # Google's and Azure's, for no speech
# Each pattern is searched only in JSON that failed to decode.
_SYNTAX_CAUSES = {
    rb'("\s*:\s*|"(start|end)(_time)?"\s*:\s*")-?\d+,\d': (
        "the numbers have decimal commas, from the recognizer's locale; "
        "run the recognizer with LC_NUMERIC=C (or LC_ALL=C)"
    ),
    rb"\A[\s\[]*\{\s*'": "is Python's repr, not JSON; save it with json.dump",
    rb'\A[\s\[]*"\{': "is JSON that was encoded twice, as strings; save the strings unquoted",
}
_UNKNOWN_SPEAKERS = frozenset({"Unknown", "UNKNOWN", "unknown", "UU", "?", ""})
_MAX_ERROR_CHARACTERS = 200
_MAX_COMPRESSION_RATIO = 1e6


class FormatMismatchError(BadFile):
    """Valid JSON that has no evidence of being this recognizer's output."""


class RecognizerError(BadFile):
    """A message in which the recognizer reports its own failure."""


class ErrorDetails(msgspec.Struct, gc=False):
    """The error object of an HTTP or gRPC API."""

    status: str | int | None = None
    code: str | int | None = None
    message: str | None = None

    def create_error(self, options: Options) -> RecognizerError:
        """Return the error that names `status`, `code` and `message`."""
        return create_recognizer_error(options, self.status, self.code, self.message)


class Document(msgspec.Struct, gc=False):
    """The base of a recognizer's messages: the error fields that most services share."""

    error: ErrorDetails | str | None = None
    error_code: str | int | None = None
    code: str | int | None = None

    def validate_status(self, options: Options) -> None:
        """Raise `RecognizerError` if the `error` field is set."""
        if isinstance(self.error, ErrorDetails):
            if self.error.code or self.error.message:
                raise self.error.create_error(options)
        elif self.error:
            raise create_recognizer_error(options, self.error_code, self.code, self.error)


class DocumentDecoder[T]:
    """Decodes one recognizer's JSON documents. Error messages cite `recognizer_name`.

    A `document_type` that can be the transcript of a whole recording has a `recording_id`.
    """

    def __init__(self, document_type: type[T], recognizer_name: str) -> None:
        self._recognizer_name = recognizer_name
        value_type = document_type | list[document_type | None]  # type: ignore[valid-type]
        self._decoder = msgspec.json.Decoder(value_type, strict=False)  # numbers may be strings

    def decode_documents(self, data: bytes, options: Options) -> list[T]:
        """Return every document in `data`. Non-finite numbers become null. Raises `BadFile`."""
        text = decode_text(data, options.source).encode()
        if b"NaN" in text or b"Infinity" in text:
            text = _NON_FINITE_NUMBER.sub(lambda match: match["string"] or b"null", text)
        if b"\n{}" in text or text.startswith(b"{}"):
            text = _EMPTY_DOCUMENT.sub(b"", text)
        try:
            values = self._decoder.decode_lines(text)
        except msgspec.DecodeError as error:
            raise self._explain_decode_error(error, text, options) from None
        except RecursionError:
            raise options.create_error("the JSON is nested too deeply") from None
        lists = (value if isinstance(value, list) else (value,) for value in values)
        documents = [document for items in lists for document in items if document is not None]
        if len(documents) > 1:
            ids = {getattr(document, "recording_id", None) for document in documents}
            if len(ids - {None}) > 1:
                raise options.create_error("has results of several recordings; save one per file")
        return documents

    def decode_segments(
        self, data: bytes, options: Options, convert: Callable[[T, Options], list[Segment]]
    ) -> list[Segment]:
        """Return the segments that `convert` returns for each document, on the call's clock."""
        documents = self.decode_documents(data, options)
        return join_results(convert_documents(documents, options, convert), options)

    def create_format_error(self, options: Options, detail: str) -> BadFile:
        """Return the error for valid JSON that does not match this recognizer's schema."""
        cause = f"is not {self._recognizer_name}'s output: {detail}"
        return FormatMismatchError(options.source, cause)

    def _explain_decode_error(self, error: Exception, text: bytes, options: Options) -> BadFile:
        is_valid_json = isinstance(error, msgspec.ValidationError)
        if not is_valid_json or "got `str`" in str(error):
            for pattern, cause in _SYNTAX_CAUSES.items():
                if match := re.search(pattern, text):
                    return options.create_error(cause, text.count(b"\n", 0, match.end()) + 1)
        if is_valid_json:
            return self.create_format_error(options, str(error))
        position = re.search(r"\(byte (\d+)\)", str(error))
        line_number = text.count(b"\n", 0, int(position[1]) if position else len(text.rstrip())) + 1
        return options.create_error(str(error).partition(" (byte")[0], line_number)


def convert_documents[T, R](
    documents: Iterable[T], options: Options, convert: Callable[[T, Options], list[R]]
) -> list[list[R]]:
    """Return the non-empty output of `convert` for each document.

    Raises a `RecognizerError`, unless a file has results after it: then it is only logged.
    """
    results = []
    errors: list[RecognizerError] = []
    for document in documents:
        try:
            if isinstance(document, Document) and document.error:
                document.validate_status(options)
            if result := convert(document, options):
                results.append(result)
                while errors and (error := errors.pop(0)):
                    if not options.is_probe:
                        log.warning("%s; results resume after it", error)
        except RecognizerError as recognizer_error:
            if not options.is_whole_file:
                raise
            errors.append(recognizer_error)
    if errors:
        raise errors[0]
    return results


def join_results(results: Sequence[list[Segment]], options: Options) -> list[Segment]:
    """Return the segments of consecutive final `results`, without placeholder speaker labels."""
    for segments in results:
        for index, segment in enumerate(segments):
            if segment.speaker in _UNKNOWN_SPEAKERS:
                segments[index] = replace(segment, speaker=None, is_diarized=True)
    return results[0] if len(results) == 1 else join_streams(results, options)


def add_phrase_scores(
    segments: list[Segment],
    confidence: float | None = None,
    alternatives: Sequence[str] = (),
    *,
    no_speech_prob: float | None = None,
    compression_ratio: float | None = None,
) -> list[Segment]:
    """Return the `segments` of one phrase with its scores on each utterance.

    A `confidence` of 0 is a placeholder, and a score outside its range is not one that is defined.
    `alternatives` are the lower-ranked transcripts, which apply only to an unsplit phrase.
    """
    if not (confidence or alternatives or no_speech_prob is not None or compression_ratio):
        return segments
    is_unsplit = len(segments) == 1 and len(segments[0].utterances) == 1
    texts = alternatives[:MAX_ALTERNATIVES] if is_unsplit else ()
    scores = {
        "confidence": _select_in_range(confidence or None, 1.0),
        "no_speech_prob": _select_in_range(no_speech_prob, 1.0),
        "compression_ratio": _select_in_range(compression_ratio, _MAX_COMPRESSION_RATIO),
        "alternatives": tuple([text.strip()[:MAX_ALTERNATIVE_CHARACTERS] for text in texts]),
    }
    return [
        replace(segment, utterances=[replace(item, **scores) for item in segment.utterances])
        for segment in segments
    ]


def _select_in_range(value: float | None, maximum: float) -> float | None:
    return value if value is not None and 0 <= value <= maximum else None


def create_recognizer_error(options: Options, *details: object) -> RecognizerError:
    """Return the error for a recognizer's failure. `details` are its names, codes and text."""
    text = ": ".join(str(detail)[:_MAX_ERROR_CHARACTERS] for detail in details if detail)
    return RecognizerError(options.source, f"the recognizer reported an error: {text or 'unnamed'}")


def create_word_times_error(
    options: Options, setting: str, *, is_text_only: bool = False
) -> BadFile:
    """Return the error for output without word times, which the recognizer's `setting` enables.

    A document that `is_text_only` could be any recognizer's, so format detection ignores it.
    """
    error_type = FormatMismatchError if is_text_only else BadFile
    return error_type(
        options.source, f"has text but no word times; run the recognizer with {setting}"
    )

"""The native `words.jsonl`: one utterance per line, as in a `words` message, with its `call`."""

import msgspec

from phonoprint.formats.segments import Options, Segment, normalize_call_id
from phonoprint.formats.text import decode_text
from phonoprint.schemas.messages import Name, Utterance


class _Record(Utterance, frozen=True):
    call: Name | None = None


_DECODER = msgspec.json.Decoder(_Record)


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return one segment for each line."""
    segments = []
    for line_number, line in enumerate(decode_text(data, options.source).split("\n"), 1):
        if line.strip():
            try:
                record = _DECODER.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise options.create_error(str(error), line_number) from None
            call_id = record.call and normalize_call_id(record.call, options, line_number)
            utterance = Utterance(*(getattr(record, name) for name in Utterance.__struct_fields__))
            segments.append(Segment(call_id, utterances=[utterance]))
    return segments

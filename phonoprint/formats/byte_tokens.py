"""Decodes the tokens of byte-level vocabularies, in which a character can span several tokens."""

import codecs
from collections.abc import Iterable

from msgspec.structs import replace

from phonoprint.formats.tokens import Token


def decode_byte_tokens(tokens: Iterable[Token], pieces: Iterable[bytes]) -> list[Token]:
    """Return `tokens` with their UTF-8 `pieces` as text, merged until each character is complete.

    >>> tokens = [Token("", 0, 1), Token("", 1, 2)]
    >>> decode_byte_tokens(tokens, [b" \\xc3", b"\\xa9"])
    [Token(text=' é', start=0, end=2, confidence=None, speaker=None)]
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoded: list[Token] = []
    for token, piece in zip(tokens, pieces, strict=True):
        pending_bytes, _ = decoder.getstate()
        text = decoder.decode(piece)
        if pending_bytes:
            decoded[-1] = replace(decoded[-1], text=decoded[-1].text + text, end=token.end)
        else:
            decoded.append(replace(token, text=text))
    return decoded

"""The input of speaker verification: a call, or an interval of one, in encoded form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import PhoneArray


class SpeechWindow(NamedTuple):
    """The records that end within an interval of a call, with one field per evidence kind."""

    phones: PhoneArray  # grouped by stream
    embeddings: Mapping[str, Embeddings] = frozendict()  # seconds from the phones' origin frame

    @classmethod
    def concatenate(cls, windows: Sequence[SpeechWindow]) -> SpeechWindow:
        """Join consecutive intervals of one call."""
        phones = np.concatenate([window.phones for window in windows])
        parts_by_stream: dict[str, list[Embeddings]] = {}
        for window in windows:
            for stream, part in window.embeddings.items():
                parts_by_stream.setdefault(stream, []).append(part)
        return cls(
            phones[np.argsort(phones["stream"], kind="stable")],
            {stream: Embeddings.concatenate(parts) for stream, parts in parts_by_stream.items()},
        )

    @property
    def is_empty(self) -> bool:
        """Whether the interval has no record of any kind."""
        return not len(self.phones) and not any(self.embeddings.values())

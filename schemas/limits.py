"""Size limits of one message or session. Input that exceeds one goes to the rejects queue."""

from typing import Final

MAX_MESSAGE_BYTES: Final = 1 << 20
MAX_PHONES_PER_CHUNK: Final = 10_000
MAX_WORDS_PER_UTTERANCE: Final = 5_000
MAX_UTTERANCES_PER_CHUNK: Final = 100
MAX_EMBEDDINGS_PER_CHUNK: Final = 1_000
MAX_EMBEDDING_DIMENSION: Final = 2_048
MAX_CLAIMS_PER_SESSION: Final = 3  # the first claim and its corrections
MAX_STREAMS: Final = 32
MAX_EMBEDDING_STREAMS: Final = 8
MAX_LABELS_PER_STREAM: Final = 256
MAX_NAME_CHARACTERS: Final = 200
MAX_LABEL_CHARACTERS: Final = 64
MAX_WORD_CHARACTERS: Final = 1_000
MAX_ALTERNATIVES: Final = 10
MAX_ALTERNATIVE_CHARACTERS: Final = 10_000
MAX_TIME_SECONDS: Final = 1e10  # large enough for Unix timestamps
MAX_CALL_SECONDS: Final = 24 * 3600
# Tokens are phones and words; they are buffered while earlier input is missing.
MAX_BUFFERED_TOKENS_PER_SESSION: Final = 200_000
MAX_BUFFERED_TOKENS_PER_PARTITION: Final = 1_000_000

"""A session's ordered speech of every kind, as windows for the model and as calls to store."""

from dataclasses import replace

from phonoprint.data.call import Call
from phonoprint.data.phone_array import MIN_FRAME
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.model import Model
from phonoprint.schemas.messages import PhoneChunk
from phonoprint.workers.phone.chunks import StreamChunk
from phonoprint.workers.phone.embedding_buffer import EmbeddingBuffer
from phonoprint.workers.phone.phone_buffer import PhoneBuffer
from phonoprint.workers.phone.rows import SavedInput
from phonoprint.workers.phone.window_cropping import crop_embeddings


class SpeechBuffer:
    """Arguments are frames of the call's clock; windows count from `phones.origin_frame`."""

    __slots__ = ("embedding_stream_names", "embeddings", "phone_stream_names", "phones")

    def __init__(self, model: Model, saved: SavedInput) -> None:
        inventory = model.inventory
        names = model.speaker.stream_names if model.speaker else inventory.streams
        # The model's streams of each kind.
        self.phone_stream_names = tuple(name for name in names if name in inventory.streams)
        self.embedding_stream_names = tuple(name for name in names if name not in inventory.streams)
        self.phones = PhoneBuffer(inventory, saved.phones)
        self.embeddings = EmbeddingBuffer(self.embedding_stream_names, saved.embeddings)

    def count_unread_tokens(self) -> int:
        """Return the size of the speech that `pop_window` has yet to return."""
        return self.phones.unread_count + self.embeddings.count_unread_tokens()

    def add_chunk(self, chunk: StreamChunk, previous_frame: int, watermark_frame: int) -> None:
        """Append a chunk that advances its stream from `previous_frame` to `watermark_frame`.

        Raises `BadInput` if an embedding stream changes its dimension.
        """
        if isinstance(chunk, PhoneChunk):
            self.phones.add_chunk(chunk, watermark_frame)
        else:
            self.embeddings.add_chunk(chunk, previous_frame, self.phones.origin_frame)

    def pop_window(self, end_frame: int) -> SpeechWindow:
        """Return the speech that ends by `end_frame` and is in no earlier window."""
        embeddings = self.embeddings.pop_embeddings(end_frame - self.phones.origin_frame)
        return SpeechWindow(self.phones.pop_phones(end_frame), embeddings)

    def find_next_end_frame(self) -> int:
        """Return the lowest `end_frame` that gives a nonempty window, or `INFINITE_FRAME`."""
        origin_frame = self.phones.origin_frame
        end_frames = [origin_frame + frame for frame in self.embeddings.list_next_end_frames()]
        return min([self.phones.find_next_end_frame(), *end_frames])

    def select_scored_window(self) -> SpeechWindow:
        """Return about the last minute of the speech that `pop_window` has returned."""
        phones = self.phones.select_recent(include_unread=False)
        return SpeechWindow(phones, self.embeddings.select_scored())

    def select_recent_window(self) -> SpeechWindow:
        """Return `select_scored_window` and the speech after it."""
        phones = self.phones.select_recent(include_unread=True)
        return SpeechWindow(phones, self.embeddings.select_all())

    def decode_recent_call(self, window_start_frame: int = MIN_FRAME) -> Call:
        """Return the recent speech after `window_start_frame`, independent of the model."""
        embeddings = crop_embeddings(self.embeddings.select_all(), window_start_frame)
        return replace(self.phones.decode_recent(window_start_frame), embeddings=embeddings)

"""A session's phones: those not yet scored, those that words still need, and enough to enroll."""

from collections.abc import Callable
from functools import lru_cache
from struct import Struct

import numpy as np
from numba import njit

from phonoprint.arrays import BoolArray, Int64Array
from phonoprint.data.call import Call
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import (
    MAX_FRAME,
    MIN_FRAME,
    PHONE,
    PhoneArray,
    compute_origin_frame,
    select_ending_between,
    select_new_phones,
)
from phonoprint.data.phone_packing import pack_chunk, unpack_phones
from phonoprint.schemas.messages import PhoneChunk
from phonoprint.workers.phone.rows import SavedPhones
from phonoprint.workers.phone.unknown_labels import UnknownLabels, convert_to_model_ids

INFINITE_FRAME = 2**62
_RECENT_PHONES_PER_STREAM = 600  # about a minute of speech, for screening and enrollment
_SPARE_CAPACITY = 384
_DOUBLE_BYTES = 8
_PACKED_BUFFER_BYTES = 6 << 10


class PhoneBuffer:
    """Arguments and results are frames of the call's clock; records count from `origin_frame`."""

    __slots__ = (
        *("_count", "_cursors", "_inventory", "_packed", "_packed_bytes", "_packed_phone_count"),
        *("_records", "_retain_after_frame", "_unread_index", "_watermarks", "origin_frame"),
        "_unknown_labels",
    )

    def __init__(self, inventory: Inventory, saved: SavedPhones | None) -> None:
        saved = saved or SavedPhones(
            origin_frame=0,
            records=memoryview(b""),
            watermarks=[0] * len(inventory.streams),
            cursors=[MIN_FRAME] * len(inventory.streams),
            retain_after_frame=INFINITE_FRAME,
        )
        self.origin_frame = saved.origin_frame
        self._inventory, self._unknown_labels = inventory, saved.unknown_labels
        self._retain_after_frame = saved.retain_after_frame  # words may need the phones after it
        self._records = np.frombuffer(saved.records, PHONE).copy()
        self._count = len(self._records)
        self._watermarks = np.array(saved.watermarks, np.int64)
        self._cursors = np.array(saved.cursors, np.int64)  # by stream, the last end that was read
        self._unread_index = 0  # `pop_phones` has returned every record before this index
        self._packed = bytearray(_PACKED_BUFFER_BYTES)
        self._packed_bytes = self._packed_phone_count = 0

    def save_state(self) -> SavedPhones:
        """Return the state to store. It shares memory with this buffer, so encode it at once."""
        self._unpack_chunks()
        return SavedPhones(
            origin_frame=self.origin_frame,
            records=self._records[: self._count].view(np.uint8).data,
            watermarks=self._watermarks.tolist(),
            cursors=self._cursors.tolist(),
            retain_after_frame=self._retain_after_frame,
            unknown_labels=self._unknown_labels,
        )

    @property
    def unread_count(self) -> int:
        """The approximate number of records that `pop_phones` has yet to return."""
        return self._count - self._unread_index

    def set_start_time(self, seconds: float) -> None:
        """Choose `origin_frame` from the call's first time. Call it before `add_chunk`."""
        self.origin_frame = compute_origin_frame(seconds)

    def retain_all(self) -> None:
        """Keep phones for `select_retained` even after `pop_phones` has returned them."""
        self._retain_after_frame = 0

    def release_until(self, end_frame: int) -> None:
        """Stop retaining the phones that end by `end_frame`."""
        self._retain_after_frame = max(self._retain_after_frame, end_frame)

    def add_chunk(self, chunk: PhoneChunk, watermark_frame: int) -> None:
        """Append the next chunk of a stream.

        The chunk is only packed here; one kernel call later converts all packed chunks to records.
        Against one kernel call per chunk, that saves 1.3 µs of CPU per message, 4% of the
        service's total (`time.process_time`, 0.5 s chunks of five streams).
        """
        inventory = self._inventory
        index = inventory.stream_indices.get(chunk.stream)
        if index is not None and (label_ids := inventory.label_ids[index]).keys() >= {
            *chunk.labels
        }:
            values = pack_chunk(chunk, index, label_ids, watermark_frame)
        else:
            values = self._pack_unknown_labels(chunk, watermark_frame)
        byte_count = _DOUBLE_BYTES * len(values)
        if self._packed_bytes + byte_count > len(self._packed):
            self._unpack_chunks()
            if byte_count > len(self._packed):
                self._packed = bytearray(byte_count)
        _get_double_writer(len(values))(self._packed, self._packed_bytes, *values)
        self._packed_bytes += byte_count
        self._packed_phone_count += len(chunk.labels)

    def pop_phones(self, end_frame: int) -> PhoneArray:
        """Return the phones that end by `end_frame` and that no earlier call returned."""
        self._unpack_chunks()
        unread = self._records[self._unread_index : self._count]
        relative_end = min(end_frame - self.origin_frame, MAX_FRAME)
        phones = select_new_phones(unread, self._cursors, relative_end)
        self._unread_index += _find_first_unread(unread, self._cursors)
        return self._convert_for_model(phones)

    def find_next_end_frame(self) -> int:
        """Return the earliest end of an unread phone, or `INFINITE_FRAME` if there is none."""
        self._unpack_chunks()
        unread = self._records[self._unread_index : self._count]
        ends = unread["end"][unread["end"] > self._cursors[unread["stream"]]]
        return int(ends.min()) + self.origin_frame if len(ends) else INFINITE_FRAME

    def select_retained(self, end_frame: int) -> PhoneArray:
        """Return the retained phones that end by `end_frame`."""
        self._unpack_chunks()
        phones = select_ending_between(
            self._records[: self._count],
            self._retain_after_frame - self.origin_frame,
            end_frame - self.origin_frame,
        )
        return self._convert_for_model(phones)

    def select_recent(self, *, include_unread: bool) -> PhoneArray:
        """Return the last phones that `pop_phones` returned, which do not depend on chunking."""
        return self._convert_for_model(self._select_recent_records(include_unread=include_unread))

    def decode_recent(self, relative_start_frame: int) -> Call:
        """Return the recent and unread phones of every stream, with the recognizer's labels."""
        records = self._select_recent_records(include_unread=True)
        records = records[records["end"] > relative_start_frame]
        if self._unknown_labels:
            return self._unknown_labels.decode_phones(self._inventory, records)
        return self._inventory.decode_phones(records)

    def _select_recent_records(self, *, include_unread: bool) -> PhoneArray:
        self._unpack_chunks()
        records = self._records[: self._count]
        is_selected = _mark_recent(records, self._cursors, include_unread)
        return select_ending_between(records[is_selected], MIN_FRAME, MAX_FRAME)

    def _convert_for_model(self, phones: PhoneArray) -> PhoneArray:
        return convert_to_model_ids(self._inventory, phones) if self._unknown_labels else phones

    def _pack_unknown_labels(self, chunk: PhoneChunk, watermark_frame: int) -> list[float]:
        unknown_labels = self._unknown_labels = self._unknown_labels or UnknownLabels()
        index = unknown_labels.assign_stream_index(self._inventory, chunk.stream)
        if index == len(self._cursors):  # the model never reads this stream, so none is unread
            self._watermarks = np.append(self._watermarks, 0)
            self._cursors = np.append(self._cursors, INFINITE_FRAME)
        label_ids = unknown_labels.assign_label_ids(self._inventory, chunk)
        return pack_chunk(chunk, index, label_ids, watermark_frame)

    def _unpack_chunks(self) -> None:
        if not self._packed_bytes:
            return
        if self._count + self._packed_phone_count > len(self._records):
            self._ensure_capacity()
        packed = np.frombuffer(self._packed, count=self._packed_bytes // _DOUBLE_BYTES)
        self._count = unpack_phones(
            packed, self._watermarks, self.origin_frame, self._records, self._count
        )
        self._packed_bytes = self._packed_phone_count = 0
        if len(self._packed) > _PACKED_BUFFER_BYTES:
            self._packed = bytearray(_PACKED_BUFFER_BYTES)

    def _ensure_capacity(self) -> None:
        """Compact in place, and reallocate only if necessary, to limit heap fragmentation."""
        records, recent_count = self._records, _RECENT_PHONES_PER_STREAM * len(self._cursors)
        self._count = count = _compact_records(
            records[: self._count],
            self._cursors,
            self._retain_after_frame - self.origin_frame,
            len(self._inventory.streams),
        )
        self._unread_index = _find_first_unread(records[:count], self._cursors)
        capacity, required = recent_count + _SPARE_CAPACITY, count + self._packed_phone_count
        if required > capacity:
            capacity = required + _SPARE_CAPACITY + self.unread_count // 2
        if capacity != len(records):
            self._records = np.empty(capacity, PHONE)
            self._records[:count] = records[:count]


@lru_cache(maxsize=1024)
def _get_double_writer(value_count: int) -> Callable[..., None]:
    return Struct(f"{value_count}d").pack_into


@njit(cache=True)
def _find_first_unread(records: PhoneArray, cursors: Int64Array) -> int:
    for index in range(len(records)):
        if records[index]["end"] > cursors[records[index]["stream"]]:
            return index
    return len(records)


@njit(cache=True)
def _mark_recent(records: PhoneArray, cursors: Int64Array, include_unread: bool) -> BoolArray:
    """Mark the last `_RECENT_PHONES_PER_STREAM` read records of each stream."""
    is_marked, counts = np.full(len(records), include_unread), np.zeros(len(cursors), np.int64)
    for index in range(len(records) - 1, -1, -1):
        stream = records[index]["stream"]
        if records[index]["end"] <= cursors[stream]:
            counts[stream] += 1
            is_marked[index] = counts[stream] <= _RECENT_PHONES_PER_STREAM
    return is_marked


@njit(cache=True)
def _compact_records(
    records: PhoneArray, cursors: Int64Array, retain_after_frame: int, model_stream_count: int
) -> int:
    """Move the recent, unread and retained records to the front, and return their count."""
    is_recent, count = _mark_recent(records, cursors, True), 0
    for index in range(len(records)):
        phone = records[index]
        is_retained = phone["end"] > retain_after_frame and phone["stream"] < model_stream_count
        if is_recent[index] or is_retained:
            records[count] = phone
            count += 1
    return count

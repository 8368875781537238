"""The packed form from which one kernel builds the phone records of live chunks and whole calls.

A packed chunk is a sequence of doubles: a header, then the label ids, start times, end times,
log-likelihoods, and speech segments as (start, end) pairs.
"""

from collections.abc import Mapping

import numpy as np
from numba import njit

from phonoprint.arrays import Float64Array, Int64Array
from phonoprint.data.call import Phones
from phonoprint.data.phone_array import PhoneArray, ceil_to_frame
from phonoprint.schemas.messages import PhoneChunk

_STREAM, _PHONE_COUNT, _LIKELIHOOD_COUNT, _SEGMENT_COUNT, _WATERMARK, _HEADER_SIZE = range(6)
_ALL_SPEECH = -1  # the segment count of input that has no speech segmentation
_MAX_FRAMES_BEFORE_ORIGIN = 10**8  # longer than any call, and within 32 bits


def pack_chunk(
    chunk: PhoneChunk, stream_index: int, label_ids: Mapping[str, int], watermark_frame: int
) -> list[float]:
    """Pack a live chunk, after which its stream is complete up to `watermark_frame`."""
    labels, likelihoods, speech = chunk.labels, chunk.log_likelihoods or (), chunk.speech
    segment_count = _ALL_SPEECH if speech is None else len(speech)
    values: list[float]
    values = [stream_index, len(labels), len(likelihoods), segment_count, watermark_frame]
    values += map(label_ids.__getitem__, labels)
    values += chunk.starts
    values += chunk.ends
    values += likelihoods
    for segment in speech or ():
        values += segment
    return values


def pack_stream(
    phones: Phones, stream_index: int, label_ids: Mapping[str, int], speech: Float64Array | None
) -> Float64Array:
    """Pack one stream of a whole call as a single chunk."""
    ids = np.array([label_ids[label] for label in phones.alphabet], float)[phones.ids]
    likelihoods = np.empty(0) if phones.log_likelihoods is None else phones.log_likelihoods
    segment_count = _ALL_SPEECH if speech is None else len(speech)
    segments = np.empty(0) if speech is None else speech.ravel()
    header = np.array([stream_index, len(phones), len(likelihoods), segment_count, 0], float)
    return np.concatenate([header, ids, phones.starts, phones.ends, likelihoods, segments])


@njit(cache=True, nogil=True)
def unpack_phones(
    packed: Float64Array, watermarks: Int64Array, origin_frame: int, output: PhoneArray, count: int
) -> int:
    """Append the phones of packed chunks to `output[:count]`, and return the new count.

    `watermarks[stream]` is the frame up to which a stream is complete, and is updated in place.
    A phone that does not end after it is a duplicate or has no length, and is dropped, so end
    frames strictly increase within a stream. `output` must have capacity for every phone.
    """
    offset = 0
    while offset < len(packed):
        stream, size = int(packed[offset + _STREAM]), int(packed[offset + _PHONE_COUNT])
        likelihood_count = int(packed[offset + _LIKELIHOOD_COUNT])
        segment_count = int(packed[offset + _SEGMENT_COUNT])
        labels_offset = offset + _HEADER_SIZE
        starts_offset, ends_offset = labels_offset + size, labels_offset + 2 * size
        likelihoods_offset = ends_offset + size
        segments_offset = likelihoods_offset + likelihood_count
        watermark = max(watermarks[stream], origin_frame - _MAX_FRAMES_BEFORE_ORIGIN)
        for i in range(size):
            start, end = packed[starts_offset + i], packed[ends_offset + i]
            if ceil_to_frame(end) <= watermark:
                continue
            watermark = ceil_to_frame(end)
            low, high = 0, segment_count
            while low < high:  # binary search for the first segment that ends after `start`
                middle = (low + high) // 2
                if packed[segments_offset + 2 * middle + 1] > start:
                    high = middle
                else:
                    low = middle + 1
            phone = output[count]
            phone["start"] = max(ceil_to_frame(start) - origin_frame, -_MAX_FRAMES_BEFORE_ORIGIN)
            phone["end"] = watermark - origin_frame
            phone["log_likelihood"] = packed[likelihoods_offset + i] if likelihood_count else np.nan
            phone["label"], phone["stream"] = int(packed[labels_offset + i]), stream
            phone["speech"] = segment_count == _ALL_SPEECH or (
                low < segment_count and packed[segments_offset + 2 * low] < end
            )
            count += 1
        watermarks[stream] = max(watermark, int(packed[offset + _WATERMARK]))
        offset = segments_offset + 2 * max(segment_count, 0)
    return count

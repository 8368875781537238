"""Session-local ids for the streams and labels that a model lacks, which enrollment still needs."""

import msgspec
import numpy as np

from phonoprint.data.call import Call
from phonoprint.data.inventory import UNKNOWN_LABEL_ID, Inventory
from phonoprint.data.phone_array import PhoneArray
from phonoprint.schemas import limits
from phonoprint.schemas.messages import PhoneChunk

# A local id is this, plus twice the label's index, plus the id that the model gives the label.
_FIRST_LOCAL_ID = limits.MAX_LABELS_PER_STREAM
_RESERVED_LABELS = ("<unknown>", "<sil>")  # indexed by the model's ids of unknown labels


class UnknownLabels(msgspec.Struct, array_like=True, gc=False):
    """Extends an inventory for one session. It is stored by field position.

    Labels beyond `MAX_LABELS_PER_STREAM` in a stream keep the model's id for an unknown label.
    """

    streams: list[str] = []  # their indices follow those of the inventory
    local_ids: dict[str, dict[str, int]] = {}  # by stream, then label

    def assign_stream_index(self, inventory: Inventory, stream: str) -> int:
        """Return the index of `stream`, adding it if it is new."""
        if stream not in inventory.stream_indices and stream not in self.streams:
            self.streams.append(stream)
        return (*inventory.streams, *self.streams).index(stream)

    def assign_label_ids(self, inventory: Inventory, chunk: PhoneChunk) -> dict[str, int]:
        """Return the id of each label of `chunk`, adding the new ones."""
        index = inventory.stream_indices.get(chunk.stream)
        model_ids = {} if index is None else inventory.label_ids[index]
        capacity = limits.MAX_LABELS_PER_STREAM - (len(model_ids) or len(_RESERVED_LABELS))
        local_ids, label_ids = self.local_ids.setdefault(chunk.stream, {}), {}
        for label in dict.fromkeys(chunk.labels):
            model_id = UNKNOWN_LABEL_ID if index is None else model_ids[label]
            if label not in model_ids and label not in local_ids and len(local_ids) < capacity:
                local_ids[label] = _FIRST_LOCAL_ID + 2 * len(local_ids) + model_id
            label_ids[label] = local_ids.get(label, model_id)
        return label_ids

    def decode_phones(self, inventory: Inventory, phones: PhoneArray) -> Call:
        """Convert records that may have local ids to the recognizer's labels."""
        streams, labels_by_stream = (*inventory.streams, *self.streams), {}
        for index in np.unique(phones["stream"]).tolist():
            labels = inventory.labels[index] if index < len(inventory.labels) else _RESERVED_LABELS
            local_ids = self.local_ids.get(streams[index], {})
            labels_by_stream[index] = dict(enumerate(labels)) | {
                local_id: label for label, local_id in local_ids.items()
            }
        extended = Inventory({streams[i]: each.values() for i, each in labels_by_stream.items()})
        records = phones.copy()
        for index, labels_by_id in labels_by_stream.items():
            mask, new_index = phones["stream"] == index, extended.stream_indices[streams[index]]
            new_ids = extended.label_ids[new_index]
            old_ids = phones["label"][mask].tolist()
            records["stream"][mask] = new_index
            records["label"][mask] = [new_ids[labels_by_id[old_id]] for old_id in old_ids]
        return extended.decode_phones(records)


def convert_to_model_ids(inventory: Inventory, phones: PhoneArray) -> PhoneArray:
    """Return `phones` as the model encodes them: without local streams or local label ids."""
    phones = phones[phones["stream"] < len(inventory.streams)]
    phones["label"][phones["label"] >= _FIRST_LOCAL_ID] %= 2
    return phones

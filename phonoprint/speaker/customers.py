"""A deployment's enrolled customers, as calibration and adaptation read them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from phonoprint.data.call import Call
from phonoprint.speaker.voiceprint import Voiceprint


class Customer(NamedTuple):
    """One account. `person` is the customer's name across accounts, if known, or else `name`."""

    name: str
    person: str
    calls: Mapping[str, Call]  # the enrollment speech, by call id
    voiceprint: Voiceprint | None = None  # None if the model cannot use the speech
    live_calls: Sequence[Call] = ()  # recent calls that claimed this account


def group_accounts(customers: Sequence[Customer]) -> list[list[Customer]]:
    """Group the accounts that share a call. The result does not depend on the input's order.

    Names are not compared, so that a store and a data directory with the same speech agree.
    """
    customers = sorted(customers, key=lambda customer: customer.name)
    groups, first_indices = DisjointSet(range(len(customers))), dict[bytes, int]()
    for index, customer in enumerate(customers):
        for call in customer.calls.values():
            groups.merge(index, first_indices.setdefault(compute_call_digest(call), index))
    subsets = sorted(map(sorted, groups.subsets()))
    return [[customers[index] for index in subset] for subset in subsets]


def list_distinct_calls(accounts: Sequence[Customer]) -> list[Call]:
    """Return the enrollment calls of `accounts`, each once, in order."""
    calls = (call for account in accounts for call in account.calls.values())
    return list({compute_call_digest(call): call for call in calls}.values())


def compute_call_digest(call: Call) -> bytes:
    """Return a digest that identifies a call by its phones' times, or else by its vectors."""
    digest = hashlib.sha256()
    for stream in sorted(call.streams):
        digest.update(np.ascontiguousarray(call.streams[stream].ends))
    if not any(call.streams.values()):
        for stream in sorted(call.embeddings):
            digest.update(np.ascontiguousarray(call.embeddings[stream].vectors))
    return digest.digest()

"""Sends the command line's control requests, to the store directly or through the broker."""

import json
import logging
import os
import pwd
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from phonoprint.daemon.settings import load_settings
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.schemas import control
from phonoprint.schemas.codec import Codec
from phonoprint.schemas.control import Reply, Request, SpeakerInfo
lazy from phonoprint.daemon.control.operations import RequestExecutor
lazy from phonoprint.daemon.control_client import ControlClient
lazy from phonoprint.daemon.store import Store
lazy from phonoprint.model import Model

log = logging.getLogger(__name__)
# No size limit, so that the executor refuses oversized speech and the command continues.
_REQUESTS: Codec[Request] = Codec(Request, max_bytes=sys.maxsize)


class ControlRequester:
    """Builds requests, passes them to `execute_request`, and counts refused changes."""

    def __init__(self, execute_request: Callable[[Request], Reply]) -> None:
        self._execute_request = execute_request
        self.refusal_count = 0

    def send_request(self, request_type: type[Request], **fields: object) -> Reply:
        """Send a request with a new id. Raises `BadInput` if `fields` are invalid."""
        message = {"type": request_type.__struct_config__.tag, "id": os.urandom(16).hex(), **fields}
        return self._execute_request(_REQUESTS.validate_message(message).message)

    def send_change(self, name: str, request_type: type[Request], **fields: object) -> None:
        """Send a change and print `name` and its outcome. A refusal is logged, and not raised."""
        reply = self.send_request(request_type, **fields)
        print(quote_name(name), reply.outcome, flush=True)
        if not reply.ok:
            self.refusal_count += 1
            log.warning("%s: %s", quote_name(name), reply.message)

    def send_changes(
        self, names: Iterable[str], request_type: type[Request], **fields: object
    ) -> None:
        """Send the same change for each speaker in `names`."""
        for name in names:
            self.send_change(name, request_type, speaker=name, **fields)

    def query_speaker(self, name: str, request_type: type[Request], *, watchlist: bool) -> Reply:
        """Send an `Inspect` or `Export` request. Raises `EnrolmentRefused` if it is refused."""
        reply = self.send_request(request_type, speaker=name, watchlist=watchlist)
        if not reply.ok:
            raise EnrolmentRefused(reply.outcome, f"{quote_name(name)}: {reply.message}")
        return reply

    def iter_speakers(self, *, watchlist: bool) -> Iterator[SpeakerInfo]:
        """Yield every speaker or watchlist entry, in order of name."""
        last_name = ""
        while True:
            reply = self.send_request(control.List, watchlist=watchlist, after=last_name)
            if not reply.ok:
                raise EnrolmentRefused(reply.outcome, reply.message)
            if not reply.speakers:
                return
            yield from reply.speakers
            last_name = reply.speakers[-1].speaker


@contextmanager
def open_requester(
    config: Path | None,
    store_url: str | None,
    broker_url: str | None,
    model_path: Path | None = None,
    *,
    requires_broker: bool = False,
    creates_store: bool = False,
) -> Iterator[ControlRequester]:
    """Connect to the broker if `broker_url` or `requires_broker` is set, otherwise to the store.

    With `creates_store`, a missing store is created. Raises `EnrolmentRefused` on exit if any
    change was refused.
    """
    if broker_url and (store_url or model_path):
        raise BadInput("--broker uses the running service, so it takes no --store or --model")
    if broker_url or requires_broker:
        with ControlClient(load_settings(config, broker=broker_url)) as client:
            yield (requester := ControlRequester(client.run))
    else:
        model = Model.load(model_path) if model_path else None
        with open_store(config, store_url, create=creates_store) as store:
            execute = partial(RequestExecutor(store, model).execute_request, actor=get_actor())
            yield (requester := ControlRequester(execute))
    if requester.refusal_count:
        raise EnrolmentRefused("refused", f"{requester.refusal_count} refused")


def open_store(config: Path | None, store_url: str | None, *, create: bool = False) -> Store:
    """Open the configured store. Without `create`, a mistyped path raises `BadInput`."""
    return Store(load_settings(config, store=store_url).store, create=create)


def select_mode(*, add: bool, replace: bool) -> control.Mode:
    """Return the enrollment mode for the flags `--add` and `--replace`."""
    if add and replace:
        raise BadInput("give --add or --replace, not both")
    return "add" if add else "replace" if replace else "new"


def select_override(override: bool) -> dict[str, bool]:
    """Return the request's field for `--override`. Earlier releases refuse it, even if false."""
    return {"override": True} if override else {}


def compute_expiry(days: float | None) -> float | None:
    """Return the Unix time `days` from now, or None for None."""
    return None if days is None else time.time() + days * 86_400


def quote_name(name: str) -> str:
    """Return `name` as one output field: in JSON if it has spaces, quotes or control characters."""
    return name if name.isprintable() and not {" ", '"'} & set(name) else json.dumps(name)


def format_time(unix_time: float | None) -> str | None:
    """Return `unix_time` in ISO 8601 and UTC, or None for None."""
    if unix_time is None:
        return None
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def get_actor() -> str:
    """Return the audit log's name for the user who runs this command."""
    try:
        return f"local:{pwd.getpwuid(os.getuid()).pw_name}"
    except KeyError:  # a container's uid often has no user name
        return f"local:{os.getuid()}"

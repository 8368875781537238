"""Loads the accounts and watchlists that a phone worker's sessions need, off the I/O loop."""

from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import islice
from weakref import WeakSet

from phonoprint.daemon.control.voiceprints import load_watchlist
from phonoprint.daemon.roles.account_lookup import load_accounts
from phonoprint.daemon.runtime.store_errors import STORE_RETRY_SECONDS
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.model import Model
from phonoprint.workers.accounts import AccountLookup
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.phone.state_machine import PhoneStateMachine

type Accounts = Mapping[str, AccountLookup]  # by claimed speaker
_JOB_NAME = "voiceprints"
_MAX_CLAIMS_PER_QUERY = 200
_QUERY_INTERVAL_SECONDS = 1.0


class VoiceprintLoader:
    """Queries the store for the claims of `list_state_machines()`, one query at a time.

    `on_loaded` receives each model's accounts on the I/O loop. The constructor blocks while it
    loads the active model's watchlist.
    """

    def __init__(
        self,
        context: WorkerContext,
        registry: ModelRegistry,
        list_state_machines: Callable[[], list[PhoneStateMachine]],
        on_loaded: Callable[[Model, Accounts], None],
    ) -> None:
        self._context, self._registry = context, registry
        self._list_state_machines, self._on_loaded = list_state_machines, on_loaded
        self._models_with_watchlist: WeakSet[Model] = WeakSet()
        self._is_loading = False
        self._next_query_at = 0.0
        self._changed_during_query: list[Container[str]] = []
        self.refresh_watchlist(registry.active_model, has_changed=True)

    def refresh_watchlist(self, model: Model, *, has_changed: bool) -> None:
        """Load the watchlist of `model` if it is missing or has changed. Runs off the I/O loop."""
        if model.speaker and (has_changed or model not in self._models_with_watchlist):
            self._registry.set_watchlist(model, load_watchlist(self._context.store, model))
            self._models_with_watchlist.add(model)

    def invalidate_voiceprints(self, speakers: Container[str]) -> None:
        """Discard the accounts of `speakers`, including those in the running query."""
        if self._is_loading:
            self._changed_during_query.append(speakers)
        for state_machine in self._list_state_machines():
            state_machine.invalidate_voiceprints(speakers)

    def load_pending_claims(self) -> None:
        """Start a query for the pending claims: once a second, or at once if a session is blocked.

        Claims can share a query, because a call needs no voiceprint before its first scoring point.
        """
        now = self._context.clock()
        state_machines = self._list_state_machines()
        is_due = now >= self._next_query_at or any(
            state_machine.is_blocked_on_voiceprint for state_machine in state_machines
        )
        if self._is_loading or not is_due:
            return
        claims_by_model: dict[Model, set[str]] = {}
        for state_machine in state_machines:
            for model, claims in state_machine.get_pending_claims().items():
                claims_by_model.setdefault(model, set()).update(claims)
        if claims_by_model:
            self._is_loading, self._next_query_at = True, now + _QUERY_INTERVAL_SECONDS
            query = partial(self._query_store, claims_by_model)
            self._context.run_in_background(query, self._on_query_done, _JOB_NAME)
        else:
            self._context.store_errors.clear_error(_JOB_NAME)

    def _query_store(self, claims_by_model: dict[Model, set[str]]) -> dict[Model, Accounts]:
        store, rate = self._context.store, self._context.settings.false_accept_rate
        return {
            model: load_accounts(store, model, list(islice(claims, _MAX_CLAIMS_PER_QUERY)), rate)
            for model, claims in claims_by_model.items()
        }

    def _on_query_done(self, future: Future[dict[Model, Accounts]]) -> None:
        if not self._context.store_errors.record_result(_JOB_NAME, future.exception()):
            self._context.connection.call_later(STORE_RETRY_SECONDS, self._finish_query)
            return
        for model, accounts in future.result().items():
            current_accounts = {
                speaker: account
                for speaker, account in accounts.items()
                if not any(speaker in changed for changed in self._changed_during_query)
            }
            self._on_loaded(model, current_accounts)
        self._finish_query()

    def _finish_query(self) -> None:
        self._is_loading, self._changed_during_query = False, []

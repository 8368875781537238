"""Models and voiceprints are read from the store only in background jobs."""

import math
import time
from unittest.mock import Mock

import pytest
from support.deliveries import create_delivery
from support.messages import build_messages, create_playback, find_trial

from phonoprint.daemon.roles.fusion import FusionWorker
from phonoprint.daemon.roles.phone import PhoneWorker
from phonoprint.daemon.roles.voiceprint_loader import VoiceprintLoader
from phonoprint.daemon.runtime.partition_handler import InputNotReadyError
from phonoprint.errors import StoreError
from phonoprint.model import Model
from phonoprint.schemas.codec import encode_message
from phonoprint.schemas.evidence import EvidenceBatch, SessionContext, SessionReuse
from phonoprint.schemas.routing import compute_partition_index
from phonoprint.workers.model_registry import ModelRegistry


@pytest.fixture
def inactive_model_delivery(context, model):
    """Evidence from a model that is in the store but is not the active one."""
    context.store.models.configure_model(Model.from_components(model.inventory))
    context.store.models.register_model(model)
    evidence = SessionReuse(SessionContext("call", 1, model.version, None, 0.5))
    return create_delivery(encode_message(EvidenceBatch(1, time.time() - 3, [evidence])))


def test_fusion_input_waits_while_its_model_loads(context, inactive_model_delivery):
    handler = FusionWorker(context).create_handler(0, None, {})
    for _ in range(2):
        with pytest.raises(InputNotReadyError):
            handler.handle_delivery(inactive_model_delivery)
    assert (len(context.jobs), handler.flush()) == (1, [])
    context.run_jobs()
    handler.handle_delivery(inactive_model_delivery)
    assert [output.routing_key for output in handler.flush()] == ["alert.session_reused.default"]
    (latency_seconds,) = dict(context.metrics.pop_report("").observations)["latency_seconds",]
    assert latency_seconds >= 3


def test_the_error_of_a_failed_model_load_reaches_the_consumer(context, inactive_model_delivery):
    handler = FusionWorker(context).create_handler(0, None, {})
    for expected_error in (InputNotReadyError, StoreError, InputNotReadyError):
        with pytest.raises(expected_error):
            handler.handle_delivery(inactive_model_delivery)
        context.run_jobs(StoreError("unreachable"))


def test_the_phone_handler_records_when_input_blocked_on_a_voiceprint(context, model, dev):
    context.store.models.configure_model(model)
    partition_index = compute_partition_index("call", context.settings.partitions)
    handler = PhoneWorker(context).create_handler(partition_index, None, {})
    trial = find_trial(dev, target=True)
    messages = build_messages(create_playback(dev, trial.call), "call", trial.model)
    for received_at, part in ((5.0, messages[:100]), (6.0, messages[100:])):
        for message in part:
            handler.handle_delivery(
                create_delivery(encode_message(message), received_at=received_at)
            )
        handler.flush()
    assert (handler.pop_blocked_since(), handler.pop_blocked_since()) == (5.0, math.inf)


def test_a_speaker_who_changes_during_a_query_is_omitted_from_its_result(context, model):
    state_machine, on_loaded = Mock(), Mock()
    state_machine.get_pending_claims.return_value = {model: {"changed", "unchanged"}}
    loader = VoiceprintLoader(context, ModelRegistry(model), lambda: [state_machine], on_loaded)
    for _ in range(2):
        loader.load_pending_claims()
    loader.invalidate_voiceprints({"changed"})
    context.run_jobs()
    on_loaded.assert_called_once_with(model, {"unchanged": "not_enrolled"})
    state_machine.invalidate_voiceprints.assert_called_once_with({"changed"})

"""A new container has no kernel cache, and compiling during a call causes a heartbeat timeout."""

import shutil
import sys
from pathlib import Path

# Runs in a new process, because the test process may have loaded every kernel already.
LIVE_CALL_SCRIPT = """
import gc, sys
from numba.core.dispatcher import Dispatcher
from phonoprint.daemon.control.voiceprints import load_voiceprints
from phonoprint.daemon.store import Store
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.schemas.writer import SessionWriter
from phonoprint.workers.accounts import ClaimedAccount
from phonoprint.workers.fusion.state_machine import FusionStateMachine
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy
from phonoprint.workers.warm_up import warm_up_model

def list_loaded_kernels():
    kernels = [item for item in gc.get_objects() if issubclass(type(item), Dispatcher)]
    return {(kernel.__name__, signature) for kernel in kernels for signature in kernel.signatures}

def forward_evidence():
    for output in phones.flush():
        fusion.receive_evidence(output.payload)

model_path, data_path, store_path = sys.argv[1:]
model, dev = Model.load(model_path), DataFolder(data_path)
speaker, (call_id, utterance) = dev.trials[0].model, dev.utterances[0]
playback = CallPlayback(dev.calls[call_id], [utterance])
with Store(f"sqlite:///{store_path}") as store:
    voiceprint = load_voiceprints(store, model, [speaker])[speaker]
warm_up_model(model)
preloaded_kernels = list_loaded_kernels()

account = ClaimedAccount([voiceprint], 0.0, recent_fingerprints=[voiceprint.fingerprint])
registry = ModelRegistry(model)
registry.set_watchlist(model, {"first": voiceprint, "second": voiceprint})
phones, fusion = PhoneStateMachine(registry, Policy()), FusionStateMachine(registry, Policy())
open_message = playback.create_open_message("call", speaker)
writer = SessionWriter(open_message, lambda message: phones.receive_message(message))
for step, _ in enumerate(playback.play(writer)):
    phones.set_accounts(model, {speaker: account})
    forward_evidence()
    if step == 20:  # failover to another worker
        rows = phones.take_snapshot()
        phones = PhoneStateMachine(registry, Policy(), header=phones.header, rows=rows)
forward_evidence()
print(*sorted({type(output.payload.result).__name__ for output in fusion.flush()}))
print("late:", *sorted(name for name, _ in list_loaded_kernels() - preloaded_kernels))
"""


def test_warm_up_loads_every_kernel_that_a_call_needs(
    run_program, model_file, dev, enrolled_store, tmp_path
):
    arguments = model_file, dev.path, shutil.copy(enrolled_store, tmp_path)
    process = run_program(Path(sys.executable), "-Pc", LIVE_CALL_SCRIPT, *arguments)
    result_types, late_kernels = process.stdout.splitlines()
    assert {"Confidences", "Decision", "Summary"} <= set(result_types.split())
    assert late_kernels == "late:"

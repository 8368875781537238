"""When the monitor replaces the model, and when it does not."""

import subprocess
import sys

import pytest
from msgspec.structs import replace

from phonoprint.daemon.calibration.adapter import ROLLBACK_HOLD_SECONDS, has_grown
from phonoprint.daemon.calibration.status import CalibrationStatus
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store.calibrations import StoredCheck
from phonoprint.daemon.tools.doctor.model_checks import check_store_and_model
from phonoprint.daemon.tools.doctor.report import Report
from phonoprint.model import Model
from phonoprint.schemas.control import Import, Portable

IDLE_MONITOR_SCRIPT = """
import sys, time
from phonoprint.daemon.roles.monitor import CalibrationMonitor
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import Store
clock = iter(range(int(time.time()), 2**40, 10)).__next__
monitor = CalibrationMonitor(Store(sys.argv[1]), Settings(), clock, bool)
print([monitor.run_pass().status.cause for _ in range(2)], "numba" in sys.modules)
"""


def run_doctor(deployment, **settings):
    lines = []
    settings = Settings(store=f"sqlite:///{deployment.path}", **settings)
    check_store_and_model(settings, Report(lines.append))
    return "\n".join(lines)


def test_nobody_is_accepted_until_there_are_enough_customers_to_adapt(deployment):
    deployment.enroll_customers(deployment.names[:4])
    status = deployment.run_monitor().status
    assert (status.cause, status.missing_customer_count) == ("too_few_customers", 11)
    assert deployment.get_offset() is None
    assert "FAIL calibration: not calibrated" in (text := run_doctor(deployment))
    assert "enroll at least 11 more customers" in text

    deployment.enroll_customers(deployment.names[4:18])
    result = deployment.run_monitor()
    assert (result.adaptation, result.status.cause) == ("activated", "none")
    assert deployment.get_offset() == result.status.threshold_offset >= 0
    assert deployment.list_model_events() == [("activated", "not_calibrated")]
    assert deployment.store.models.list_models()[-1].voiceprint_count == 18
    assert "ok   calibration: calibrated on 18 customers" in run_doctor(deployment)


def test_the_model_is_adapted_again_when_the_population_has_grown_by_half(adapted):
    adapted.enroll_customers(adapted.names[18:26])
    assert adapted.run_monitor().adaptation is None
    adapted.enroll_customers(adapted.names[26:27])
    assert adapted.run_monitor().adaptation == "activated"
    assert adapted.active_model.speaker.adapted_customer_count == 27
    assert adapted.list_model_events()[-1] == ("activated", "growth")


def test_further_accounts_of_the_same_voices_are_not_growth(adapted):
    version = adapted.active_model.version
    model = adapted.store.models.get_adapted_models()[version]
    check = StoredCheck(threshold_offset=0.0, reason="", customer_count=30, revisions=(*range(30),))
    for fraction, expected in ((0.4, False), (0.1, True)):
        enrollment = replace(check, repeated_voice_fraction=fraction)
        status = CalibrationStatus(version, 30, enrollment, check, None)
        assert has_grown(model, status) == expected


def test_a_rollback_lasts_for_a_day_and_through_a_restart(adapted, run_cli):
    run_cli("model", "rollback", "--store", f"sqlite:///{adapted.path}")
    *_, record = adapted.store.audit.iter_records(kind="model")
    assert (record.outcome, record.detail["actor"][:6]) == ("rolled_back", "local:")
    adapted.clock_offset = 0.0
    adapted.restart_monitor()
    assert adapted.run_monitor(after_seconds=ROLLBACK_HOLD_SECONDS - 600).adaptation is None
    assert adapted.get_offset() is None
    assert adapted.run_monitor(after_seconds=600).adaptation == "activated"


def test_a_restart_of_serve_keeps_the_adapted_model(adapted):
    version = adapted.active_model.version
    assert adapted.store.models.configure_model(Model.default()) == version


def test_with_auto_adapt_off_nobody_is_accepted(deployment):
    deployment.restart_monitor(auto_adapt=False)
    deployment.enroll_customers(deployment.names[:18])
    result = deployment.run_monitor()
    assert (result.adaptation, result.status.cause) == (None, "enrollment_check")
    assert deployment.get_offset() is None
    assert "auto_adapt is off" in run_doctor(deployment, auto_adapt=False)


def test_a_failed_adaptation_is_retried_only_on_new_input_and_after_a_delay(deployment):
    def enroll_copies(indices):
        calls = {str(i): deployment.get_call(deployment.names[0], i).to_bytes() for i in range(3)}
        for index in indices:
            record = Portable(speaker=f"copy-{index}", person=f"copy-{index}", calls=calls)
            deployment.execute_request(Import, record=record)

    enroll_copies(range(20))
    assert deployment.run_monitor().adaptation == "failed"
    assert "the last adaptation failed" in run_doctor(deployment)
    assert deployment.run_monitor(after_seconds=3600).adaptation is None
    enroll_copies([20])
    assert deployment.run_monitor().adaptation == "failed"
    enroll_copies([21])
    assert deployment.run_monitor(after_seconds=30).adaptation is None
    assert deployment.run_monitor(after_seconds=30).adaptation == "failed"
    assert len(deployment.store.models.list_models()) == 1


def test_a_monitor_with_no_work_does_not_load_numba(adapted):
    command = [sys.executable, "-Pc", IDLE_MONITOR_SCRIPT, f"sqlite:///{adapted.path}"]
    assert subprocess.check_output(command, text=True) == "['none', 'none'] False\n"


@pytest.mark.slow
def test_the_adapt_command_reads_a_store_or_directories(deployment, run_cli, tmp_path):
    deployment.enroll_customers(deployment.names[:16])
    store_option, output = ("--store", f"sqlite:///{deployment.path}"), tmp_path / "adapted.npz"
    for source, expected_count in ((store_option, 16), ((deployment.dataset.path,), 30)):
        run_cli("adapt", *source, "--output", output)
        assert Model.load(output).speaker.adapted_customer_count == expected_count
    assert "give either" in run_cli("adapt", "--output", output, status=2).stderr

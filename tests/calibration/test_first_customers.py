"""A new deployment on real bank calls, with no model and no command but enrollment."""

import random

from support.cold_start import (
    create_empty_service,
    enroll_over_bus,
    group_calls_by_speaker,
    measure_accept_rate,
    wait_until_adapted,
)
from support.service import wait_until

from phonoprint.folder import DataFolder


def test_an_empty_service_adapts_to_its_customers_and_holds_the_rate(
    broker, shared_directory, tmp_path
):
    train, dev = (DataFolder(shared_directory / "corpus/bank" / name) for name in ("train", "dev"))
    with create_empty_service(broker.url, tmp_path) as service:
        wait_until(lambda: service.get_metric("customers", state="needed") == 15)
        assert all(
            reply.ok for reply in enroll_over_bus(service, train, group_calls_by_speaker(train))
        )
        wait_until_adapted(service)
        enroll_over_bus(service, dev, dev.enroll)
        wait_until_adapted(service)
        rng = random.Random(0)
        impostors = rng.sample([trial for trial in dev.trials if not trial.target], 600)
        genuine = [trial for trial in dev.trials if trial.target and trial.model.endswith("-e4")]
        assert measure_accept_rate(service, dev, impostors) <= 0.01
        assert measure_accept_rate(service, dev, rng.sample(genuine, 150)) > 0.5
        assert service.get_metric("false_accept_rate", source="promised") == 0.01
        assert service.get_metric("restarts_total") == 0

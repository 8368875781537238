"""Model rollout and rollback under a running daemon."""

import shutil
from itertools import islice

from support.service import wait_until

from phonoprint.daemon.store import Store
from phonoprint.model import Model
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.offline.scoring import score_trials


def test_a_call_finishes_on_the_model_that_it_started_with(
    create_service, postgres, run_cli, dev, model, model_file, other_model, other_model_file
):
    url = postgres.create_database()
    run_cli("enroll", dev.path, "--model", model_file, "--store", url)
    trial = next(trial for trial in dev.trials if trial.target)
    playback, calls = CallPlayback(dev.calls[trial.call]), []
    with (
        create_service(store=url, checkpoint_seconds=0.5) as service,
        service.create_client() as client,
    ):

        def is_active_on_all_workers(version):
            return 0 < service.get_metric("model") == service.get_metric("model", version=version)

        def start_call(expected_model):
            wait_until(lambda: is_active_on_all_workers(expected_model.version))
            session = client.follow(playback.create_open_message(f"call-{len(calls)}", trial.model))
            steps = playback.play(session)
            list(islice(steps, 20))
            next(session.results(60))
            calls.append((expected_model, session, steps))

        start_call(model)
        output = service.run_cli("model", "activate", other_model_file).stdout
        assert output.split() == [other_model.version, "active"]
        rows = [line.split() for line in service.run_cli("model", "list").stdout.splitlines()]
        assert [(version, status, int(count)) for version, status, _, _, count in rows] == [
            (model.version, "previous", len(dev.enroll)),
            (other_model.version, "active", len(dev.enroll)),
        ]
        start_call(other_model)
        service.run_cli("model", "rollback")
        start_call(model)
        service.get_worker_processes("phones")[0].kill()  # its successor must load both models
        for expected_model, session, steps in calls:
            list(steps)
            results = list(session.results(60))
            expected = score_trials(expected_model, dev)[dev.trials.index(trial)]
            assert {result.model for result in results} == {expected_model.version}
            assert session.decision.outcome == expected.decision
            assert f"{session.summary.score:.5f}" == f"{expected.score:.5f}"
        assert "no earlier model" in service.run_cli("model", "rollback", status=2).stderr


def test_a_model_that_cannot_use_the_enrollments_requires_force(
    run_cli, enrolled_store, model, tmp_path
):
    url = f"sqlite:///{shutil.copy(enrolled_store, tmp_path)}"
    model_without_speakers = Model.from_components(model.inventory)
    model_without_speakers.save(tmp_path / "words.npz")
    command = "model", "activate", tmp_path / "words.npz", "--store", url
    assert "cannot use the speech of 6 enrolled" in run_cli(*command, status=2).stderr
    with Store(url) as store:
        assert store.models.get_active_version() is None
        run_cli(*command, "--force")
        assert store.models.get_active_version() == model_without_speakers.version

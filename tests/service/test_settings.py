"""The sources of settings, TLS, and that no output contains a password."""

import shutil
import subprocess

import pytest

from phonoprint.daemon.local.broker import PrivateBroker
from phonoprint.daemon.local.child_process import allocate_port
from phonoprint.daemon.settings import load_settings
from phonoprint.errors import BadFile, BadInput


def test_flags_override_the_environment_which_overrides_the_file(tmp_path, monkeypatch):
    config = tmp_path / "phonoprint.toml"
    lines = ["partitions = 3", "", "phone_workers\t= 3", "fusion_workers = 3", "store = 'file'"]
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "secret").write_text("amqp://a, amqp://b\n")
    monkeypatch.setenv("PHONOPRINT_PHONE_WORKERS", "4")
    monkeypatch.setenv("PHONOPRINT_FUSION_WORKERS", "4")
    monkeypatch.setenv("PHONOPRINT_BROKER_FILE", str(tmp_path / "secret"))
    settings = load_settings(config, fusion_workers=5, store=None)
    assert (settings.partitions, settings.phone_workers, settings.fusion_workers) == (3, 4, 5)
    assert (settings.broker, settings.store) == (("amqp://a", "amqp://b"), "file")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("partitons = 3", "partitons"), ("a = \n", "line 1"), ("partitions = 0", ">= 1")],
)
def test_the_error_for_an_invalid_file_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(BadFile, match=f"bad.toml.*{cause}"):
        load_settings(tmp_path / "bad.toml")


@pytest.mark.parametrize("rate", [0, 1e-10, 1, 5, float("nan")])
def test_a_false_accept_rate_out_of_range_is_rejected(rate):
    with pytest.raises(BadInput, match="false_accept_rate"):
        load_settings(false_accept_rate=rate)


def test_no_error_shows_a_password(run_cli, broker, tmp_path):
    closed_port, store = allocate_port(), f"sqlite:///{tmp_path / 'store.db'}"
    for status, broker_url, store_url, cause in [
        (4, f"amqp://user:hunter2@127.0.0.1:{broker.port}", store, "ACCESS_REFUSED"),
        (4, f"amqp://user:hunter2@127.0.0.1:{closed_port}", store, "refused"),
        (2, "amqp://user:hunter2/x@127.0.0.1", store, "percent-encoded"),
        (2, "user:hunter2@127.0.0.1", store, "must have the form"),
        (5, broker.url, f"postgresql://user:hunter2@127.0.0.1:{closed_port}/x", "refused"),
    ]:
        stderr = run_cli(
            "serve", "--broker", broker_url, "--store", store_url, status=status
        ).stderr
        assert cause in stderr
        assert "hunter2" not in stderr


def test_workers_show_no_password_in_their_command_lines(service, broker):
    password = broker.url.split(":")[2].split("@")[0]
    arguments = [
        argument for worker in service.get_worker_processes() for argument in worker.cmdline()
    ]
    assert password not in " ".join([*arguments, service.log_path.read_text()])


def test_amqps_works_and_checks_the_certificate(
    require_dependency, rabbitmq_server, create_service, tmp_path
):
    require_dependency(shutil.which("openssl"), "openssl")
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", allocate_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *arguments], check=True, capture_output=True)
    config = (
        f"listeners.ssl.default = 127.0.0.1:{port}\n"
        f"ssl_options.certfile = {certificate}\nssl_options.keyfile = {key}\n"
    )
    with PrivateBroker(tmp_path / "broker", server_path=rabbitmq_server, config=config) as broker:
        url = broker.url.replace("amqp:", "amqps:").replace(f":{broker.port}/", f":{port}/")
        assert "certificate" in create_service(broker=url).run_cli("serve", status=4).stderr
        with (
            create_service(broker=url, tls_ca_file=certificate) as service,
            service.create_client() as client,
        ):
            session = client.open(streams=["en"])
            session.end()
            list(session.results(30))
    assert session.decision.outcome == "no_identity_claimed"

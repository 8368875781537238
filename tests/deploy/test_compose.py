"""The Compose stack without a Docker engine: Compose parses the file, and commands run natively."""

import json
import re
import stat
from types import SimpleNamespace

import psycopg
import pytest
import yaml
from support.broker import run_rabbitmqctl
from support.postgres import PrivatePostgres, find_postgres
from support.service import Service, wait_until

from phonoprint.daemon.local.broker import PrivateBroker
from phonoprint.daemon.local.child_process import allocate_port


@pytest.fixture(scope="module")
def compose_config(run_program, deploy_directory):
    options = ["--file", deploy_directory / "compose.yaml", "--profile", "demo"]
    return json.loads(run_program("docker-compose", *options, "config", "--format", "json").stdout)


@pytest.fixture(scope="module")
def stack(
    compose_config,
    run_program,
    deploy_directory,
    rabbitmq_server,
    require_dependency,
    tmp_path_factory,
):
    """RabbitMQ, PostgreSQL and the daemon on loopback, with Compose's settings and secrets."""
    require_dependency(find_postgres(), "PostgreSQL")
    directory, services = tmp_path_factory.mktemp("stack"), compose_config["services"]
    (secrets_directory := directory / "secrets").mkdir()

    def resolve_secret_paths(service_name, text):
        """Replace the paths of the secrets that Compose mounts in the service with local paths."""
        for secret in services[service_name]["secrets"]:
            *_, file_name = compose_config["secrets"][secret["source"]]["file"].split("/")
            mount_path = f"/run/secrets/{secret['source']}"
            text = text.replace(mount_path, str(secrets_directory / file_name))
        return text

    def get_environment(service_name):
        return {
            name: resolve_secret_paths(service_name, value)
            for name, value in services[service_name]["environment"].items()
        }

    config_text = (deploy_directory / "compose-rabbitmq.conf").read_text()
    config = resolve_secret_paths("rabbitmq", config_text)
    broker = PrivateBroker(directory / "broker", server_path=rabbitmq_server, config=config)
    with PrivatePostgres(directory / "postgres") as postgres:
        with psycopg.connect(postgres.url, autocommit=True) as connection:
            connection.execute("CREATE DATABASE phonoprint")
            (secrets_directory / "postgres.password").write_text(connection.info.password)
        addresses = {
            "BROKER_ADDRESS": f"127.0.0.1:{broker.port}",
            "STORE_ADDRESS": f"127.0.0.1:{postgres.port}",
        }
        run_program(deploy_directory / "make-secrets", secrets_directory, env=addresses)
        assert services["phonoprint"]["command"] == ["serve"]
        settings = {
            name.removeprefix("PHONOPRINT_"): value
            for name, value in get_environment("phonoprint").items()
        }
        with broker, Service(directory / "serve.log", **settings) as service:
            yield SimpleNamespace(broker=broker, service=service, get_environment=get_environment)


def test_every_published_port_is_on_loopback_and_no_password_is_in_the_file(compose_config):
    services = compose_config["services"].values()
    host_addresses = {port["host_ip"] for service in services for port in service.get("ports", ())}
    assert host_addresses == {"127.0.0.1"}
    password_variables = [
        name for service in services for name in service.get("environment", ()) if "PASS" in name
    ]
    assert password_variables and all(name.endswith("_FILE") for name in password_variables)


def test_only_the_demo_profile_generates_traffic(run_program, deploy_directory):
    compose_path = deploy_directory / "compose.yaml"
    output = run_program("docker-compose", "--file", compose_path, "config", "--services").stdout
    assert set(output.split()) == {"rabbitmq", "postgres", "phonoprint", "prometheus", "grafana"}


def test_every_mount_and_secret_exists(compose_config, run_program, deploy_directory, tmp_path):
    run_program(deploy_directory / "make-secrets", tmp_path)
    for secret in compose_config["secrets"].values():
        assert (tmp_path / secret["file"].removeprefix(f"{deploy_directory}/secrets/")).read_text()
    for service in compose_config["services"].values():
        mounted = {f"/run/secrets/{secret['source']}" for secret in service.get("secrets", ())}
        environment = service.get("environment", {})
        assert {path for name, path in environment.items() if "_FILE" in name} <= mounted
        for mount in service["volumes"]:
            assert mount["type"] == "volume" or (deploy_directory / mount["source"]).exists()


def test_grafana_loads_dashboards_from_the_mounted_directory(compose_config, deploy_directory):
    provisioning_path = deploy_directory / "grafana/provisioning/dashboards/phonoprint.yml"
    (provider,) = yaml.safe_load(provisioning_path.read_text())["providers"]
    volumes = compose_config["services"]["grafana"]["volumes"]
    mount_sources = {mount["target"]: mount["source"] for mount in volumes}
    dashboard_directory = deploy_directory / "grafana/dashboards"
    assert mount_sources[provider["options"]["path"]] == str(dashboard_directory)


def test_passwords_are_random_private_and_preserved(run_program, deploy_directory, tmp_path):
    def create_passwords(directory_name):
        run_program(deploy_directory / "make-secrets", tmp_path / directory_name)
        return {path.read_text() for path in (tmp_path / directory_name).glob("*.password")}

    passwords = create_passwords("first")
    assert len(passwords) == 6 and min(map(len, passwords)) >= 32
    assert create_passwords("first") == passwords
    assert not create_passwords("second") & passwords
    assert stat.S_IMODE((tmp_path / "first").stat().st_mode) == 0o700


def test_a_password_that_is_invalid_in_a_url_is_rejected(run_program, deploy_directory, tmp_path):
    (tmp_path / "postgres.password").write_text("long enough, but with @ and /")
    process = run_program(deploy_directory / "make-secrets", tmp_path, status=2)
    assert "postgres.password" in process.stderr


def test_the_broker_has_no_guest_account(stack):
    users = json.loads(run_rabbitmqctl(stack.broker, "list_users", "--formatter", "json"))
    accounts = ("service", "recognizer", "application", "control")
    assert {user["user"] for user in users} == {f"phonoprint-{name}" for name in accounts}


def test_the_image_health_check_passes_only_with_a_ready_service(
    stack, run_program, deploy_directory
):
    dockerfile = (deploy_directory / "Dockerfile").read_text().replace("\\\n", "")
    command = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)$", dockerfile, re.M)[1])
    metrics_port = stack.service.settings["metrics_port"]
    run_program(*command, env={"PHONOPRINT_METRICS_PORT": str(metrics_port)})
    run_program(*command, env={"PHONOPRINT_METRICS_PORT": str(allocate_port())}, status=1)


def test_demo_traffic_replays_calls_only_on_a_dedicated_store(
    stack, run_program, deploy_directory, tmp_path, tmp_path_factory
):
    def run_demo_traffic(working_directory, status=0):
        script, env = deploy_directory / "demo-traffic", stack.get_environment("demo-traffic")
        return run_program(script, 1, 0, env=env, cwd=working_directory, status=status)

    accept_count = int(re.search(r"(\d+) accept\n", run_demo_traffic(tmp_path).stdout)[1])
    get_metric = stack.service.get_metric
    wait_until(lambda: get_metric("decisions_total", outcome="accept") == accept_count)
    wait_until(lambda: get_metric("words_total") and get_metric("alerts_total", kind="watchlist"))

    assert "has voiceprints" in run_demo_traffic(tmp_path_factory.mktemp("second"), status=2).stderr
    (tmp_path / "demo.version").write_text("0123456789ab active\n")
    assert "another active model" in run_demo_traffic(tmp_path, status=2).stderr

"""A real Prometheus scrapes the real daemon."""

import json
import math
import re
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml
from support.service import wait_until

from phonoprint.daemon.amqp.topology import build_worker_queue
from phonoprint.daemon.local.child_process import ChildProcessGroup, allocate_port
from phonoprint.daemon.tools.replay import ReplayCall, replay_calls
from phonoprint.schemas.results import Alert, Confidences, Decision, Summary
from phonoprint.workers.offline.playback import CHUNK_SECONDS, CallPlayback, create_word_playbacks

GRAFANA_VARIABLES = {"$job": "phonoprint", "$__rate_interval": "10m", "$__range": "10m"}
PANELS_THAT_MAY_BE_ZERO = {"Backlog", "Adaptations", "Threshold offset"}  # tested separately
# Needs more customers than the simulated data has; tests/calibration covers it.
LIVE_RATE_SELECTOR = 'phonoprint_false_accept_rate{source="live"}'


class PrometheusClient:
    """Queries the HTTP API of a Prometheus server on loopback."""

    def __init__(self, port):
        self._port = port

    def get_data(self, path, **query):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=30)) as connection:
            connection.request("GET", f"/api/v1/{path}?{urlencode(query)}")
            response = json.load(connection.getresponse())
        assert response["status"] == "success", response
        return response["data"]

    def run_query(self, expression):
        """Return a (labels, value) pair for each series of the PromQL `expression`."""
        for name, value in GRAFANA_VARIABLES.items():
            expression = expression.replace(name, value)
        series = self.get_data("query", query=expression)["result"]
        return [(row["metric"], float(value)) for row in series for _, value in [row["value"]]]

    def query_by_label(self, label, expression):
        return Counter({labels[label]: value for labels, value in self.run_query(expression)})

    def is_scraping(self):
        with suppress(OSError, ValueError):  # it is still starting
            return self.run_query("phonoprint_queue_messages")


def get_first_query(panels, title):
    (panel,) = (panel for panel in panels if panel["title"] == title)
    return panel["targets"][0]["expr"]


@pytest.fixture(scope="module")
def start_prometheus(requires_server, find_program, deploy_directory, tmp_path_factory):
    """`with start_prometheus(service) as prometheus:` scrapes `service` every second."""

    @contextmanager
    def scrape_service(service):
        directory, port = tmp_path_factory.mktemp("prometheus"), allocate_port()
        target = {"targets": [f"127.0.0.1:{service.settings['metrics_port']}"]}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(deploy_directory / "prometheus/alerts.yml")],
            "scrape_configs": [{"job_name": "phonoprint", "static_configs": [target]}],
        }
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = [find_program("prometheus"), *options, f"--web.listen-address=127.0.0.1:{port}"]
        server = ChildProcessGroup(command, directory / "log")
        try:
            prometheus = PrometheusClient(port)
            wait_until(prometheus.is_scraping, 60)
            yield prometheus
        finally:
            server.kill()

    return scrape_service


@pytest.fixture(scope="module")
def scenario(create_service, start_prometheus, dev):
    """A service after trials, words, an alert, a reject and a worker crash, with two open calls."""
    calls = [
        ReplayCall(CallPlayback(dev.calls[trial.call]), trial.model) for trial in dev.trials[::3]
    ]
    calls += map(
        ReplayCall, create_word_playbacks(dev.calls, dev.utterances[:20], CHUNK_SECONDS).values()
    )
    results = []
    with (
        create_service() as service,
        start_prometheus(service) as prometheus,
        service.create_client() as client,
    ):
        wait_until(lambda: prometheus.run_query('phonoprint_stream_drift_count{stream="en"}'))
        service.get_worker_processes("router")[0].kill()
        service.publish_message(b"not a message", service.names.partitions_exchange, "0")
        replay_calls(
            client, calls, 0, lambda _, result: results.append(result), show_progress=False
        )
        session = client.open(streams=["en"], claim=dev.trials[0].model)
        session.claim("someone else")
        session.end()
        results += session.results()
        for _ in range(2):
            client.open(streams=["en"])
        closed_count = sum(isinstance(result, Summary) for result in results)
        for expression in (
            f"sum(phonoprint_sessions_closed_total) >= {closed_count}",
            'sum(phonoprint_open_sessions{queue=~".*phones.*"}) == 2',
            'phonoprint_queue_messages{role="rejects"} == 1',
            "phonoprint_calibrated == 1",
            "phonoprint_restarts_total == 1 and on () phonoprint_ready == 1",
        ):
            wait_until(lambda expression=expression: prometheus.run_query(expression))
        yield SimpleNamespace(service=service, prometheus=prometheus, results=results)


def test_every_panels_query_returns_data(scenario, panels):
    for panel in panels:
        for target in panel["targets"]:
            rows = scenario.prometheus.run_query(target["expr"])
            values = [value for _, value in rows if math.isfinite(value)]
            assert values, panel["title"]
            assert max(values) > 0 or panel["title"] in PANELS_THAT_MAY_BE_ZERO, panel["title"]
            for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
                assert all(label in labels for labels, _ in rows), panel["title"]


def test_the_deployment_variable_finds_the_job(scenario, dashboard):
    variables = dashboard["templating"]["list"]
    (query,) = (variable["query"] for variable in variables if variable["name"] == "job")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    assert list(scenario.prometheus.query_by_label(label, metric)) == ["phonoprint"]


def test_the_counters_equal_the_results_received(scenario):
    def filter_results(result_type):
        return [result for result in scenario.results if isinstance(result, result_type)]

    query_by_label = scenario.prometheus.query_by_label
    outcomes = Counter(decision.outcome for decision in filter_results(Decision))
    assert outcomes["accept"] and outcomes["reject"]
    assert query_by_label("outcome", "phonoprint_decisions_total") == outcomes
    assert query_by_label("kind", "phonoprint_alerts_total") == Counter(
        alert.kind for alert in filter_results(Alert)
    )
    close_reasons = Counter(summary.ending for summary in filter_results(Summary))
    assert query_by_label("ending", "phonoprint_sessions_closed_total") == close_reasons
    words = [word for result in filter_results(Confidences) for word in result.words]
    word_counts = Counter("accepted" if word.accepted else "doubted" for word in words)
    assert query_by_label("verdict", "phonoprint_words_total") == word_counts


def test_an_open_call_counts_once(scenario, panels):
    assert scenario.prometheus.run_query(get_first_query(panels, "Open calls")) == [({}, 2)]


def test_the_rules_read_only_series_that_exist_and_none_fires(scenario):
    groups = scenario.prometheus.get_data("rules")["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        assert (rule["health"], rule.get("state") == "firing") == ("ok", False), rule
        for selector in re.findall(r"(?<!:)\bphonoprint_\w+(?:{.*?})?", rule["query"]):
            assert scenario.prometheus.run_query(selector) or selector == LIVE_RATE_SELECTOR, (
                selector
            )


def test_the_metrics_pass_promtools_lint_and_name_no_caller(scenario, run_program, dev):
    text = scenario.service.get_endpoint("/metrics").text
    run_program("promtool", "check", "metrics", input=text)
    for identifier in (*dev.enroll, *(result.session for result in scenario.results)):
        assert f'"{identifier}"' not in text


def test_a_partition_without_a_worker_shows_its_backlog_and_raises_the_alert(
    create_service, start_prometheus, panels, tmp_path
):
    backlog_query = get_first_query(panels, "Backlog")
    unowned_alert = 'ALERTS{alertname="PhonoprintPartitionUnowned"}'
    config = tmp_path / "bridge.toml"
    config.write_text(
        '[[bridge]]\nexchange = "asr"\nformat = "vosk"\nsession = "key"\ncaller = "*"'
    )
    no_workers = dict.fromkeys(("phone_workers", "routers", "control_workers", "bridge_workers"), 0)
    with create_service(config=config, **no_workers) as service:
        names = service.names
        bridge_queue = names.get_partition_queue("bridge.asr", 0)
        queues = {bridge_queue, *(names.get_partition_queue("phones", index) for index in (0, 1))}
        with service.create_connection() as connection:  # as left by a stopped bridge worker
            connection.declare(*build_worker_queue(names, bridge_queue))
        with service.create_client() as client:
            for _ in range(7):
                client.open(streams=["en"])
        with start_prometheus(service) as prometheus:
            wait_until(lambda: prometheus.query_by_label("role", backlog_query)["phones"] == 7)
            wait_until(lambda: prometheus.query_by_label("queue", unowned_alert).keys() == queues)

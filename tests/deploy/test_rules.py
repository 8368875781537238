"""The Prometheus alert rules, and their agreement with docs/monitoring.md."""

import re

import pytest
import yaml

from phonoprint.daemon.monitoring.metrics import Metrics


@pytest.fixture(scope="module")
def alerts(deploy_directory):
    groups = yaml.safe_load((deploy_directory / "prometheus/alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"] if "alert" in rule}


@pytest.fixture(scope="module")
def monitoring_page(deploy_directory):
    return (deploy_directory.parent / "docs/monitoring.md").read_text()


def test_promtool_accepts_the_configuration_and_the_rules(run_program, deploy_directory):
    process = run_program(
        "promtool",
        "check",
        "config",
        "--lint-fatal",
        deploy_directory / "prometheus/prometheus.yml",
    )
    assert "alerts.yml" in process.stdout


def test_every_alert_fires_in_a_unit_test_and_the_tests_pass(run_program, deploy_directory, alerts):
    test_paths = list((deploy_directory / "prometheus").glob("*.test.yml"))
    run_program("promtool", "test", "rules", *test_paths)
    cases = [case for path in test_paths for case in yaml.safe_load(path.read_text())["tests"]]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == alerts.keys()


def test_every_alert_points_to_its_section_of_the_runbook(alerts, monitoring_page):
    assert set(re.findall(r"^### (Phonoprint\w+)$", monitoring_page, re.M)) == alerts.keys()
    for name, alert in alerts.items():
        assert alert["annotations"]["runbook"] == f"docs/monitoring.md#{name.lower()}"


def test_the_documentation_lists_exactly_the_metrics_that_exist(monitoring_page):
    documented_metrics = re.findall(
        r"^\| `(\w+)` \| (counter|gauge|histogram) \|", monitoring_page, re.M
    )
    assert {
        (f"phonoprint_{name.removesuffix('_total')}", kind) for name, kind in documented_metrics
    } == {(family.name, family.type) for family in Metrics(set()).registry.collect()}

"""The Grafana dashboard: its generator, schema, queries and layout."""

import json
import re
import sys
from itertools import combinations
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard


def test_the_dashboard_equals_the_output_of_its_generator(run_program, deploy_directory, dashboard):
    output = run_program(
        Path(sys.executable), deploy_directory / "grafana/build_dashboard.py"
    ).stdout
    assert json.loads(output) == dashboard, "run deploy/grafana/build_dashboard.py again"


def test_every_field_is_in_grafanas_schema(dashboard):
    register_default_plugins()
    # Reading drops any field that the schema, or the panel's own schema, lacks.
    assert json.loads(JSONEncoder().encode(Dashboard.from_json(dashboard))) == dashboard


def test_every_panel_has_a_description_a_known_unit_and_the_selected_data_source(dashboard, panels):
    assert [variable["name"] for variable in dashboard["templating"]["list"]] == [
        "datasource",
        "job",
    ]
    for panel in panels:
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"] in vars(units).values()
        for element in (panel, *panel["targets"]):
            assert element["datasource"] == {"type": "prometheus", "uid": "${datasource}"}


def test_every_query_selects_one_job_and_uses_grafanas_intervals(panels):
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        assert query.count("{") == query.count('{job="$job"') > 0
        assert query.count("rate(") == query.count("[$__rate_interval]")
        assert not re.search(r"\[\d+[smhd]\]", query)


def test_no_two_panels_share_an_id_or_overlap(dashboard):
    def get_grid_cells(x, y, w, h):
        assert x + w <= 24
        return {(column, row) for column in range(x, x + w) for row in range(y, y + h)}

    for first, second in combinations(dashboard["panels"], 2):
        assert first["id"] != second["id"]
        assert not get_grid_cells(**first["gridPos"]) & get_grid_cells(**second["gridPos"])


def test_grafana_is_configured_with_the_scrape_interval(deploy_directory):
    provisioning = yaml.safe_load(
        (deploy_directory / "grafana/provisioning/datasources/prometheus.yml").read_text()
    )
    prometheus_config = yaml.safe_load(
        (deploy_directory / "prometheus/prometheus.yml").read_text()
    )["global"]
    assert (
        provisioning["datasources"][0]["jsonData"]["timeInterval"]
        == prometheus_config["scrape_interval"]
    )

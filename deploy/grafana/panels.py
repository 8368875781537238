"""Builds PromQL queries and panels with Grafana's Foundation SDK."""

from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as dashboard_models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATA_SOURCE = common_models.DataSourceRef(type_val="prometheus", uid="${datasource}")
SERIES_COLORS = {
    "accept": "green",
    "reject": "red",
    "watchlist": "red",
    "speaker_changed": "orange",
}


def format_selector(metric: str, matchers: str = "") -> str:
    """Return the PromQL selector of `metric` in the selected job, with further label `matchers`."""
    return f'phonoprint_{metric}{{job="$job"{matchers and ", " + matchers}}}'


def format_rate(metric: str, labels: str = "", matchers: str = "") -> str:
    """Return the PromQL for a counter's rate per second, summed by `labels`."""
    grouping = labels and f" by ({labels}) "
    return f"sum{grouping}(rate({format_selector(metric, matchers)}[$__rate_interval]))"


def format_increase(metric: str, matchers: str = "") -> str:
    """Return the PromQL for a counter's increase over the dashboard's time range."""
    return f"sum(increase({format_selector(metric, matchers)}[$__range]))"


def format_quantile(quantile: float, metric: str, labels: str = "") -> str:
    """Return the PromQL for a quantile of the histogram `metric`, grouped by `labels`."""
    bucket_rates = format_rate(f"{metric}_bucket", "le" + (labels and ", " + labels))
    return f"histogram_quantile({quantile}, {bucket_rates})"


def build_query(expression: str) -> prometheus.Dataquery:
    """Return a query of the selected data source."""
    return prometheus.Dataquery().datasource(DATA_SOURCE).expr(expression)


def configure_panel(
    panel: Any, title: str, description: str, unit: str, width: int, height: int
) -> Any:
    """Set the properties that all panels have. `width` and `height` are in grid units."""
    panel.title(title).description(description).unit(unit)
    return panel.datasource(DATA_SOURCE).span(width).height(height)


def build_stat_panel(
    title: str, description: str, unit: str, expression: str, *steps: tuple[float, str]
) -> Any:
    """Return a single-value panel. `steps` are (lower bound, color); the first bound is ignored."""
    thresholds = [
        dashboard_models.Threshold(bound if index else None, color)
        for index, (bound, color) in enumerate(steps)
    ]
    return (
        configure_panel(stat.Panel(), title, description, unit, 4, 4)
        .with_target(build_query(expression).instant().ref_id("A"))
        .decimals(0)
        .graph_mode(common_models.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .thresholds(
            dashboard.ThresholdsConfig()
            .mode(dashboard_models.ThresholdsMode.ABSOLUTE)
            .steps(thresholds or [dashboard_models.Threshold(None, "text")])
        )
    )


def build_time_series_panel(
    title: str, description: str, unit: str, queries: dict[str, str], width: int = 8
) -> Any:
    """Return a time series panel. `queries` maps each legend to its PromQL expression."""
    panel = (
        configure_panel(timeseries.Panel(), title, description, unit, width, 8)
        .min(0)
        .fill_opacity(10)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(common_models.LegendDisplayMode.LIST)
            .placement(common_models.LegendPlacement.BOTTOM)
        )
        .tooltip(
            common.VizTooltipOptions()
            .mode(common_models.TooltipDisplayMode.MULTI)
            .sort(common_models.SortOrder.DESCENDING)
        )
    )
    for reference_id, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(
            build_query(expression).range().legend_format(legend).ref_id(reference_id)
        )
    return panel


def set_series_colors(panel: Any, *names: str) -> Any:
    """Give the series `names` their fixed colors."""
    for name in names:
        color = {"mode": "fixed", "fixedColor": SERIES_COLORS[name]}
        panel.override_by_name(name, [dashboard_models.DynamicConfigValue("color", color)])
    return panel


def build_heatmap_panel(title: str, description: str, unit: str, metric: str) -> Any:
    """Return a heatmap of the histogram `metric` over time."""
    buckets = (
        build_query(format_rate(f"{metric}_bucket", "le")).range().format(PromQueryFormat.HEATMAP)
    )
    return (
        configure_panel(heatmap.Panel(), title, description, unit, 12, 8)
        .with_target(buckets.legend_format("{{le}}").ref_id("A"))
        .calculate(False)
        .max_data_points(120)
        .color(
            heatmap.HeatmapColorOptions()
            .mode(HeatmapColorMode.SCHEME)
            .scheme("Blues")
            .steps(64)
            .fill("blue")
            .exponent(0.5)
        )
        .cell_values(heatmap.CellValues().unit(unit))
        .y_axis(heatmap.YAxisConfig().unit("none").axis_placement(common_models.AxisPlacement.LEFT))
        .tooltip(
            heatmap.HeatmapTooltip().mode(common_models.TooltipDisplayMode.SINGLE).y_histogram(True)
        )
    )

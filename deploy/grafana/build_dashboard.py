"""Prints dashboards/phonoprint.json, built with Grafana's Foundation SDK."""

from itertools import count

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as dashboard_models
from panels import (
    DATA_SOURCE,
    build_heatmap_panel,
    build_stat_panel,
    build_time_series_panel,
    format_increase,
    format_quantile,
    format_rate,
    format_selector,
    set_series_colors,
)

ACCEPTED = 'outcome="accept"'
DECIDED = 'outcome=~"accept|reject"'
LOW_CONFIDENCE = 'verdict="doubted"'
INPUT_QUEUES = 'role=~"phones|fusion|router|bridge"'
OUTPUT_QUEUES = 'role=~"results|rejects"'
PHONE_QUEUES = 'queue=~".+[.]phones[.].+"'  # a call is open in a fusion partition as well
OPEN_CALLS = f"sum({format_selector('open_sessions', PHONE_QUEUES)})"

ROWS = {
    "Now": [
        build_stat_panel(
            "Hosts ready",
            "Share of hosts whose workers are all ready. A host's /readyz gives the cause.",
            "percentunit",
            f'avg({format_selector("ready")} or up{{job="$job"}} * 0)',
            (0, "red"),
            (1, "green"),
        ),
        build_stat_panel(
            "Open calls", "Calls that have started and not ended.", "short", OPEN_CALLS
        ),
        build_stat_panel(
            "Decisions",
            "Decisions of any outcome in the selected time range.",
            "short",
            format_increase("decisions_total"),
        ),
        build_stat_panel(
            "Accepted",
            "Accepts as a share of accepts and rejects, in the selected time range.",
            "percentunit",
            f"{format_increase('decisions_total', ACCEPTED)} / "
            f"{format_increase('decisions_total', DECIDED)}",
        ),
        build_stat_panel(
            "Fraud alerts",
            "Fraud alerts of any kind in the selected time range.",
            "short",
            format_increase("alerts_total"),
            (0, "green"),
            (0.5, "orange"),
        ),
        build_stat_panel(
            "Slowest partition",
            "How long a message now waits in the partition that is furthest behind.",
            "s",
            f"max({format_selector('partition_lag_seconds')})",
            (0, "green"),
            (2, "orange"),
            (10, "red"),
        ),
    ],
    "Calibration": [
        build_stat_panel(
            "Calibrated",
            "1 while callers can be accepted. At 0, phonoprint doctor says what is still needed.",
            "short",
            f"min({format_selector('calibrated')})",
            (0, "red"),
            (1, "green"),
        ).height(8),
        build_time_series_panel(
            "False-accept rate, measured and promised",
            "Share of impostor trials accepted: enrollment calls, and sampled live calls, against "
            "other customers' voiceprints.",
            "percentunit",
            {"{{source}}": f"max by (source) ({format_selector('false_accept_rate')})"},
        ),
        build_time_series_panel(
            "Threshold offset",
            "Standard deviations that each check adds to the threshold. The larger one applies; a "
            "gap means that the check fails.",
            "short",
            {"{{check}}": f"max by (check) ({format_selector('threshold_offset')})"},
            width=4,
        ),
        build_time_series_panel(
            "Customers",
            "Accounts enrolled, and enrollments still needed before the service can adapt.",
            "short",
            {"{{state}}": f"max by (state) ({format_selector('customers')})"},
            width=4,
        ),
        build_time_series_panel(
            "Adaptations",
            "Automatic attempts to replace the model. The audit log gives each reason.",
            "cpm",
            {"{{outcome}}": f"60 * {format_rate('adaptations_total', 'outcome')}"},
            width=4,
        ),
    ],
    "Speakers": [
        set_series_colors(
            build_time_series_panel(
                "Decisions by outcome",
                "Each call gets one decision: accept, reject, or the reason for neither.",
                "cps",
                {"{{outcome}}": format_rate("decisions_total", "outcome")},
            ),
            "accept",
            "reject",
        ),
        build_time_series_panel(
            "Accept ratio",
            "Accepts as a share of accepts and rejects. A fall suggests a changed line or "
            "recognizer, or an attack; a rise suggests a changed threshold or model.",
            "percentunit",
            {
                "accepted": f"{format_rate('decisions_total', matchers=ACCEPTED)} / "
                f"{format_rate('decisions_total', matchers=DECIDED)}"
            },
        ).max(1),
        build_time_series_panel(
            "Time to decision",
            "Seconds of the caller's speech scored before an accept or a reject.",
            "s",
            {
                "{{outcome}}, median": format_quantile(0.5, "decision_speech_seconds", "outcome"),
                "{{outcome}}, 90%": format_quantile(0.9, "decision_speech_seconds", "outcome"),
            },
        ),
        build_heatmap_panel(
            "Speaker scores",
            "Final scores. Genuine callers form the upper band and impostors the lower.",
            "cps",
            "score",
        ),
        set_series_colors(
            build_time_series_panel(
                "Fraud alerts by kind",
                "Watchlist matches, replays, lockouts, changes of speaker and other indicators.",
                "cpm",
                {"{{kind}}": f"60 * {format_rate('alerts_total', 'kind')}"},
                width=12,
            ),
            "watchlist",
            "speaker_changed",
        ),
    ],
    "Words": [
        build_heatmap_panel(
            "Word confidences",
            "The estimated probability that each recognized word is correct.",
            "cps",
            "word_confidence",
        ),
        build_time_series_panel(
            "Low-confidence share",
            "Share of words whose confidence is under word_threshold.",
            "percentunit",
            {
                "low confidence": f"{format_rate('words_total', matchers=LOW_CONFIDENCE)} / "
                f"{format_rate('words_total')}"
            },
            width=12,
        ).max(1),
    ],
    "Language streams": [
        build_time_series_panel(
            "Chunks by stream",
            "Phone chunks from each recognizer. Streams that the model lacks count as other.",
            "cps",
            {"{{stream}}": format_rate("stream_chunks_total", "stream")},
        ),
        build_time_series_panel(
            "Calls with a faulty stream",
            "Share of closed calls in which a stream was incomplete, or had another phone set "
            "than the model's.",
            "percentunit",
            {
                "{{stream}} {{fault}}": f"{format_rate('stream_faults_total', 'stream, fault')} / "
                f"scalar({format_rate('sessions_closed_total')})"
            },
        ),
        build_time_series_panel(
            "Drift from the background",
            "Median loss of similarity between a call's phone bigrams and the model's "
            "background, relative to the training calls.",
            "percentunit",
            {"{{stream}}": format_quantile(0.5, "stream_drift", "stream")},
        ),
    ],
    "Service": [
        build_time_series_panel(
            "Calls in progress", "Calls open at each moment.", "short", {"open": OPEN_CALLS}
        ),
        build_time_series_panel(
            "Calls closed",
            "How calls ended. Anything but hang_up means that the service closed the call.",
            "cps",
            {"{{ending}}": format_rate("sessions_closed_total", "ending")},
        ),
        build_time_series_panel(
            "Messages",
            "Messages consumed by each kind of worker.",
            "mps",
            {"{{role}}": format_rate("messages_total", "role")},
        ),
        build_time_series_panel(
            "Backlog",
            "Messages not yet processed, in the broker or already fetched by a worker.",
            "short",
            {
                "broker, {{role}}": f"sum by (role) (max by (role, queue) "
                f"({format_selector('queue_messages', INPUT_QUEUES)}))",
                "workers": f"sum({format_selector('held_messages')})",
            },
        ),
        build_time_series_panel(
            "Lag by partition",
            "How long a message takes to pass through each queue. A gap means no owner.",
            "s",
            {"{{queue}}": f"max by (queue) ({format_selector('partition_lag_seconds')})"},
        ),
        build_time_series_panel(
            "Latency",
            "From a phone worker reading input to the fusion worker publishing its results. "
            "The time that input waits in the broker is not included.",
            "s",
            {
                "median": format_quantile(0.5, "latency_seconds"),
                "99%": format_quantile(0.99, "latency_seconds"),
            },
        ),
        build_time_series_panel(
            "Rejected messages",
            "Messages sent to the rejects queue. phonoprint rejects list gives the reasons.",
            "mps",
            {"{{role}}": format_rate("rejects_total", "role")},
            width=6,
        ),
        build_time_series_panel(
            "Unread results and rejects",
            "Messages that wait for your consumers, and in the rejects queue.",
            "short",
            {"{{queue}}": f"max by (queue) ({format_selector('queue_messages', OUTPUT_QUEUES)})"},
            width=6,
        ),
        build_time_series_panel(
            "Worker restarts",
            "Worker processes that exited or stopped responding and were replaced.",
            "cpm",
            {"{{role}}": f"60 * {format_rate('restarts_total', 'role')}"},
            width=6,
        ),
        build_time_series_panel(
            "Workers by model",
            "Workers that start new calls on each model version.",
            "short",
            {"{{version}}": f"sum by (version) ({format_selector('model')})"},
            width=6,
        ),
    ],
}


def build_dashboard() -> dashboard_models.Dashboard:
    """Return the dashboard with the panels of ROWS."""
    builder = (
        dashboard.Dashboard("phonoprint")
        .uid("phonoprint")
        .description("Speaker decisions, word confidences, recognizer streams and the service.")
        .tags(["phonoprint"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(dashboard_models.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(
            dashboard.QueryVariable("job")
            .label("Deployment")
            .datasource(DATA_SOURCE)
            .query("label_values(phonoprint_partitions, job)")
            .refresh(dashboard_models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        )
    )
    panel_ids = count(1)
    for title, panels in ROWS.items():
        builder.with_row(dashboard.Row(title).id(next(panel_ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(panel_ids)))
    return builder.build()


if __name__ == "__main__":
    print(JSONEncoder(sort_keys=True, indent=2).encode(build_dashboard()))

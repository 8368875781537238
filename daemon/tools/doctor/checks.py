"""Runs all checks in dependency order. No check leaves a change in the deployment."""

from contextlib import ExitStack

from phonoprint.daemon.settings import Settings
from phonoprint.daemon.tools.doctor.bridge_checks import check_bridge
from phonoprint.daemon.tools.doctor.broker_checks import check_connections, check_permissions
from phonoprint.daemon.tools.doctor.exchange_probe import ExchangeProbe
from phonoprint.daemon.tools.doctor.message_summary import summarize_messages
from phonoprint.daemon.tools.doctor.model_checks import check_store_and_model
from phonoprint.daemon.tools.doctor.report import Report
from phonoprint.daemon.tools.doctor.topology_checks import check_topology

_SEE_BROKER_LOG = "see the broker's log"


def run_checks(
    settings: Settings, report: Report, sample_seconds: float, exchange: str | None
) -> None:
    """Check the deployment, and summarize the messages of `exchange` if it is given.

    That exchange and each bridge's exchange are sampled for at most `sample_seconds`.
    """
    model = check_store_and_model(settings, report)
    with ExitStack() as stack:
        if (connection := check_connections(settings, report, stack)) is None:
            return
        can_publish = False
        with report.catch_errors("broker", _SEE_BROKER_LOG):
            can_publish = check_permissions(connection, settings.names, report)
        if not can_publish:
            return
        with report.catch_errors("topology", _SEE_BROKER_LOG):
            check_topology(connection, settings, report)
        probe = ExchangeProbe(connection, settings.names, report, sample_seconds)
        if exchange:
            with report.catch_errors(exchange, _SEE_BROKER_LOG):
                if envelopes := probe.sample_messages(exchange, ["#", ""], topic=exchange):
                    summarize_messages(envelopes, report, topic=exchange)
        for bridge in settings.bridge:
            check_bridge(bridge, probe, settings, model, report)

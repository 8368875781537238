"""The control worker during a database outage."""

from support.service import wait_until

from phonoprint.daemon.control_client import ControlClient
from phonoprint.schemas.control import OptIn, OptOut


def test_control_requests_stay_in_order_during_a_database_outage(
    create_service, dedicated_postgres
):
    control_only = {"phone_workers": 0, "fusion_workers": 0, "routers": 0}
    with (
        create_service(store=dedicated_postgres.url, **control_only) as service,
        ControlClient(service.loaded_settings) as client,
    ):

        def is_store_error_reported():
            response = service.get_endpoint("/readyz")
            return response.status == 503 and "store" in response.text

        dedicated_postgres.kill()
        requests = OptOut(id="1", speaker="a"), OptIn(id="2", speaker="a")
        correlation_ids = [client.send(request) for request in requests]
        wait_until(is_store_error_reported)
        dedicated_postgres.start()
        outcomes = [client.reply(correlation_id, 60).outcome for correlation_id in correlation_ids]
        assert outcomes == ["opt_out_recorded", "opt_out_lifted"]
        service.wait_until_ready(30)

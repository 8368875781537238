"""rabbitmqctl and multi-node clusters for private brokers."""

import subprocess
from contextlib import ExitStack

from phonoprint.daemon.local.broker import ClusterEnvironment, PrivateBroker


def run_rabbitmqctl(broker, *arguments):
    """Run rabbitmqctl against the PrivateBroker `broker` and return its standard output."""
    process = subprocess.run(
        [broker.server_path.with_name("rabbitmqctl"), "--quiet", *arguments],
        env=broker.environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    output = process.stderr or process.stdout
    assert process.returncode == 0, f"rabbitmqctl {arguments[0]} failed: {output[:500]}"
    return process.stdout


class PrivateCluster:
    """Clustered RabbitMQ nodes. Each of `nodes` can be stopped, killed and started separately."""

    def __init__(self, directory, node_count=3, *, server_path=None):
        self._environment = ClusterEnvironment(directory, server_path)
        self.nodes = []
        for index in range(node_count):
            name = f"rabbit{index}"
            config = _format_peer_config(self.nodes, name)
            self.nodes.append(
                PrivateBroker(directory / name, config=config, name=name, cluster=self._environment)
            )

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.callback(self._environment.stop_port_mapper)
            for node in self.nodes:
                cleanup.callback(node.kill)
                node.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()


def _format_peer_config(peers, name):
    """Return the rabbitmq.conf lines with which the node `name` joins the nodes `peers`."""
    if not peers:
        return ""
    node_names = [*(peer.node_name for peer in peers), f"{name}@localhost"]
    return "cluster_formation.peer_discovery_backend = classic_config\n" + "\n".join(
        f"cluster_formation.classic_config.nodes.{number} = {node_name}"
        for number, node_name in enumerate(node_names, 1)
    )

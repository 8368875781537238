"""Exchange names, queue names, routing keys and the assignment of sessions to partitions."""

from dataclasses import dataclass
from zlib import crc32

from phonoprint.schemas.results import Alert, Decision, Result, Summary

DEFAULT_NAMESPACE = "phonoprint"
# Queue name, without the namespace: tag of the results that it receives.
RESULT_QUEUES = {"decisions": "decision", "confidences": "confidences", "alerts": "alert"}
_PHONE_PARTITIONS_PER_FUSION = 8  # fusion uses little CPU, and fewer queues give larger batches


def compute_partition_index(session_id: str, partition_count: int) -> int:
    """Return the CRC-32 of the UTF-8 bytes of `session_id`, modulo `partition_count`.

    >>> compute_partition_index("call-1", 8)
    0
    """
    return crc32(session_id.encode()) % partition_count


def compute_fusion_partition_count(partition_count: int) -> int:
    """Return the number of fusion partitions that serve `partition_count` phone partitions."""
    return compute_fusion_partition_index(partition_count - 1) + 1


def compute_fusion_partition_index(partition_index: int) -> int:
    """Return the fusion partition that receives the evidence of a phone partition."""
    return partition_index // _PHONE_PARTITIONS_PER_FUSION


def build_result_routing_key(result: Result, route: str) -> str:
    """Return `type.detail.route`, such as `decision.accept.default`."""
    detail = "none"
    if isinstance(result, Decision | Summary):
        detail = result.outcome
    elif isinstance(result, Alert):
        detail = result.kind
    return f"{result.__struct_config__.tag}.{detail}.{route}"


@dataclass(frozen=True)
class BrokerNames:
    """The exchange and queue names of one deployment. Each starts with `namespace`."""

    namespace: str = DEFAULT_NAMESPACE

    def qualify_name(self, name: str) -> str:
        """Return `name` prefixed with the namespace."""
        return f"{self.namespace}.{name}"

    def get_partition_queue(self, role: str, partition_index: int) -> str:
        """Return the name of the input queue of one partition of `role`."""
        return self.qualify_name(f"{role}.{partition_index}")

    @property
    def input_exchange(self) -> str:
        """Fanout exchange for producers that do not hash; the router forwards from it."""
        return self.qualify_name("input")

    @property
    def partitions_exchange(self) -> str:
        """Direct exchange; the routing key is the partition index."""
        return self.qualify_name("partitions")

    @property
    def internal_exchange(self) -> str:
        """Direct exchange between workers; the routing key is a queue name."""
        return self.qualify_name("internal")

    @property
    def presence_exchange(self) -> str:
        """Fanout exchange for the workers' heartbeats."""
        return self.qualify_name("presence")

    @property
    def results_exchange(self) -> str:
        """Topic exchange; see `build_result_routing_key`."""
        return self.qualify_name("results")

    @property
    def rejects(self) -> str:
        """Both the fanout exchange for rejected messages and the queue bound to it."""
        return self.qualify_name("rejects")

    @property
    def control_exchange(self) -> str:
        """Fanout exchange for enrollment and other requests about speakers."""
        return self.qualify_name("control")

    @property
    def replies_exchange(self) -> str:
        """Direct exchange for control replies; the routing key is the request's `reply_to`."""
        return self.qualify_name("replies")

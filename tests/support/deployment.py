"""Real daemons on real servers, and traffic whose results are compared with a fault-free run."""

import threading
from collections import Counter, defaultdict
from contextlib import ExitStack

from support.messages import build_messages, index_by_id
from support.proxy import TcpProxy
from support.service import Service

from phonoprint.daemon.amqp.declarations import QUORUM, QueueBinding, QueueDeclaration
from phonoprint.daemon.client import Client
from phonoprint.daemon.settings import load_settings
from phonoprint.daemon.tools.replay import replay_calls
from phonoprint.schemas.codec import RESULTS

DURABLE_RESULT_TYPES = ("decision", "confidences", "alert")


class Deployment:
    """Two daemons, `hosts`, that share the partitions of the broker `nodes`.

    `proxied_host` connects through `proxies`, and `direct_host` directly. Logs go to `directory`.
    """

    def __init__(self, directory, nodes, postgres=None, **settings):
        self.nodes, self.postgres = nodes, postgres
        self._directory = directory
        self._host_settings = {"partitions": 4, "checkpoint_seconds": 2, **settings}
        self.settings = load_settings(broker=[node.url for node in nodes], **self._host_settings)
        self._all_results_queue = self.settings.names.qualify_name("all-results")

    def __enter__(self):
        with ExitStack() as cleanup:
            self.proxies = [cleanup.enter_context(TcpProxy(node.port)) for node in self.nodes]
            proxy_urls = [
                node.url.replace(f":{node.port}/", f":{proxy.port}/")
                for node, proxy in zip(self.nodes, self.proxies, strict=True)
            ]
            direct_urls = reversed(self.settings.broker)
            self.proxied_host = cleanup.enter_context(self._create_host("proxied", proxy_urls))
            self.direct_host = cleanup.enter_context(self._create_host("direct", direct_urls))
            self.hosts = [self.proxied_host, self.direct_host]
            with self.direct_host.create_connection() as connection:
                connection.declare(
                    QueueDeclaration(self._all_results_queue, QUORUM),
                    QueueBinding(
                        self._all_results_queue, self.settings.names.results_exchange, "#"
                    ),
                )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def wait_until_ready(self):
        """Wait up to 120 s for each host to report readiness."""
        for host in self.hosts:
            host.wait_until_ready(120)

    def compare_results(self, traffic, engine):
        """Compare every published copy of the results of `traffic` with what `engine` computes.

        Returns counts of calls, results, duplicates, lost results (also from the durable result
        queues), mismatched results and rejected messages.
        """
        self.wait_until_ready()
        names, drain_queue = self.settings.names, self.direct_host.drain_queue
        results_by_session = defaultdict(list)
        for message in drain_queue(self._all_results_queue):
            result = RESULTS.decode(message.body, message.properties.content_type)
            results_by_session[result.session].append(result)
        durable_ids = {
            message.properties.message_id
            for queue in self.settings.result_queues
            for message in drain_queue(names.qualify_name(queue))
        }
        counts = Counter(lost=0, mismatched=0, rejected=len(drain_queue(names.rejects)))
        expected_by_call = {}
        for session_id, call in traffic.completed_calls:
            if call not in expected_by_call:
                for message in build_messages(call.playback, session_id, call.claim, dry_run=True):
                    engine.send(message)
                expected_by_call[call] = index_by_id(engine.results())
            expected = expected_by_call[call]
            copies = [
                item
                for result in results_by_session[session_id]
                for item in index_by_id([result]).items()
            ]
            counts["calls"] += 1
            counts["results"] += len(expected)
            counts["duplicates"] += len(copies) - len(dict(copies))
            counts["lost"] += len(expected.keys() - dict(copies).keys())
            counts["lost"] += sum(
                f"{session_id}/{result_id}" not in durable_ids
                for result_id in expected
                if result_id.startswith(DURABLE_RESULT_TYPES)
            )
            counts["mismatched"] += sum(
                expected.get(result_id) != result for result_id, result in copies
            )
        return counts

    def _create_host(self, name, broker_urls):
        log_path = self._directory / f"{name}-host.log"
        return Service(log_path, broker=",".join(broker_urls), **self._host_settings)


class TrafficGenerator(threading.Thread):
    """Replays `batches` of calls, one batch at a time, at `speed` times real time.

    The calls are dry runs, so repeated failures and replays do not change their results.
    It stops after a batch once the `with` block has ended and `min_call_count` calls are complete.
    `completed_calls` contains (session id, ReplayCall) pairs.
    """

    def __init__(self, deployment, batches, speed, min_call_count=1):
        super().__init__(daemon=True)
        self.completed_calls = []
        self._client = Client(deployment.settings)
        self._batches, self._speed, self._min_call_count = batches, speed, min_call_count
        self._is_stopping, self._error = False, None

    def __enter__(self):
        self._client.__enter__()
        self.start()
        return self

    def __exit__(self, error_type, *_):
        self._is_stopping = True
        if error_type is None:
            self.join()
        self._client.__exit__(error_type or self._error)
        if self._error:
            raise self._error

    def run(self):
        try:
            for calls in self._batches:
                sessions = replay_calls(self._client, calls, self._speed)
                self.completed_calls += [
                    (session.id, call) for session, call in zip(sessions, calls, strict=True)
                ]
                if self._is_stopping and len(self.completed_calls) >= self._min_call_count:
                    return
        except Exception as error:
            self._error = error

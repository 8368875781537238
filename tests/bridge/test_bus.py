import json
import random
import signal
from operator import attrgetter

import pytest
from bridge.bus import (
    BusMessage,
    ExternalExchange,
    TimedMessage,
    build_call_center_config,
    build_event_message,
    build_timed_messages,
    build_words_message,
)
from support.messages import (
    build_messages,
    create_engine,
    find_trial,
    get_decision,
    get_summary,
    index_by_id,
    send_messages,
)
from support.service import wait_until

from phonoprint.daemon.amqp.declarations import ExchangeDeclaration
from phonoprint.daemon.local.broker import PrivateBroker, find_server
from phonoprint.data.call import Call, Phones
from phonoprint.formats import FORMATS, Options
from phonoprint.schemas.codec import JSON, RESULTS
from phonoprint.schemas.messages import Utterance, Word
from phonoprint.schemas.results import Confidences
from phonoprint.workers.offline.playback import CallPlayback

WORD_ROWS = [
    [("yes", 4.0 * i + 1, 4.0 * i + 1.5), ("please", 4.0 * i + 1.5, 4.0 * i + 2)] for i in range(5)
]
UTTERANCES = [
    Utterance(
        4.0 * i + 1,
        4.0 * i + 2,
        tuple(Word(text, start, end, confidence=0.9) for text, start, end in rows),
    )
    for i, rows in enumerate(WORD_ROWS)
]


def build_call_traffic(name, dev, trial):
    """Return a call's messages in time order, with an agent who speaks throughout."""
    agent_call_id = next(call for call in dev.calls if call != trial.call)
    timed_messages = build_timed_messages(name, dev.calls[trial.call], customer=trial.model)
    timed_messages += build_timed_messages(name, dev.calls[agent_call_id], 5.0, leg="agent")
    timed_messages += [
        TimedMessage(utterance.end + 1, build_words_message(name, rows))
        for rows, utterance in zip(WORD_ROWS, UTTERANCES, strict=True)
    ]
    timed_messages += [
        TimedMessage(1.0, BusMessage(f"call.{name}.words", b'{"partial": "ye"}', {"leg": "caller"}))
    ]
    timed_messages.sort(key=attrgetter("time"))
    return [
        *timed_messages,
        TimedMessage(timed_messages[-1].time, build_event_message(name, event="hangup")),
    ]


def compute_expected_results(model, dev, trial):
    """Return the results for the same speech from a producer that uses the native protocol."""
    streams = dev.calls[trial.call].streams.items()
    call = Call(
        {
            name: Phones(phones.alphabet, phones.ids, phones.starts, phones.ends)
            for name, phones in streams
        }
    )
    messages = build_messages(CallPlayback(call, UTTERANCES), claim=trial.model, updates=False)
    return index_by_id(send_messages(create_engine(model, dev, dev.enroll), messages))


def test_calls_on_an_external_exchange_get_the_results_of_native_sessions(
    bus, bridge_deployment, model, dev
):
    service = bridge_deployment.service
    trials = {"genuine": find_trial(dev, True), "impostor": find_trial(dev, False)}
    deliveries, other_consumer_deliveries = bus.subscribe("*.*.asr"), bus.subscribe("call.#")
    messages = [
        message for name in trials for _, message in build_call_traffic(name, dev, trials[name])
    ]
    bus.publish_messages(*messages)
    results = bus.wait_for_results(deliveries, *trials)
    assert get_decision(results["genuine"]).outcome == "accept"
    for name, trial in trials.items():
        assert index_by_id(results[name]) == compute_expected_results(model, dev, trial)
    assert {delivery.content_type for delivery in deliveries} == {"application/json"}
    assert [delivery.body for delivery in other_consumer_deliveries] == [
        message.body for message in messages
    ]
    assert service.get_metric("rejects_total") == 0


def test_the_external_exchange_confirms_after_a_missing_queue_closes_its_channel(bus):
    exchange = ExternalExchange(bus.connection)
    exchange.publish_messages(BusMessage("early", b"unrouted"))
    assert exchange.connection.get_queue_status(f"{exchange.name}.missing") is None
    deliveries = exchange.subscribe("#")
    exchange.publish_messages(BusMessage("late", b"routed"))
    exchange.connection.wait_until(lambda: bool(deliveries))
    assert [delivery.body for delivery in deliveries] == [b"routed"]


def test_suspending_killing_and_terminating_the_bridge_changes_no_result(
    bus, bridge_deployment, model, dev
):
    service = bridge_deployment.service
    rng, deliveries = random.Random(1), bus.subscribe("*.*.asr")
    # One call for each of the last four accounts, since a repeated recording is a replay.
    genuine_trials = list({trial.model: trial for trial in dev.trials if trial.target}.values())
    trials = {f"fault-{index}": trial for index, trial in enumerate(genuine_trials[-4:])}
    timed_messages = sorted(
        (entry for name in trials for entry in build_call_traffic(name, dev, trials[name])),
        key=attrgetter("time"),
    )
    messages = [message for _, message in timed_messages for _ in range(1 + (rng.random() < 0.1))]
    # The first bridge process owns the queue, and its replacement reclaims it.
    owner, standby = sorted(service.get_worker_processes("bridge"), key=lambda worker: worker.pid)
    faults = [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]
    part_size = len(messages) // len(faults) + 1
    for index, fault in enumerate(faults):
        part = messages[index * part_size : (index + 1) * part_size]
        bus.publish_messages(*part[: part_size // 2])
        owner.send_signal(fault)
        if index == len(faults) - 1:
            standby.kill()
        try:
            for offset in range(part_size // 2, part_size, 20):
                bus.publish_messages(*part[offset : offset + 20])
            bus.connection.sleep(7 if fault == signal.SIGSTOP else 0.5)
        finally:
            if fault == signal.SIGSTOP:
                owner.resume()
        if fault != signal.SIGSTOP:
            wait_until(lambda process=owner: not process.is_running())
        wait_until(lambda: len(service.get_worker_processes("bridge")) == 2)
        service.wait_until_ready()
        owner = next(
            worker for worker in service.get_worker_processes("bridge") if worker != standby
        )
        bus.connection.sleep(2)
    for name, results in bus.wait_for_results(deliveries, *trials).items():
        assert index_by_id(results) == compute_expected_results(model, dev, trials[name])
    assert service.get_metric("rejects_total") == 0


def test_a_killed_broker_changes_no_result(create_service, rabbitmq_server, model, dev, tmp_path):
    """Uses the system's RabbitMQ if one is installed: Debian's is 3.10."""
    trial, config = find_trial(dev, True), tmp_path / "bus.toml"
    extra_settings = 'results_exchange = "asr"\nend_seconds = 0.1'
    config.write_text(build_call_center_config("asr", model.inventory.streams, extra_settings))
    messages = [message for _, message in build_call_traffic("c", dev, trial)]
    with PrivateBroker(tmp_path / "broker", server_path=find_server() or rabbitmq_server) as broker:
        service = create_service(config=config, broker=broker.url, routers=0, control_workers=0)
        with service.create_connection() as connection:
            ExternalExchange(connection, "asr")
        with service:
            with service.create_connection() as connection:
                ExternalExchange(connection, "asr").publish_messages(*messages[:40])
            broker.kill()
            broker.start()
            with service.create_connection() as connection:
                bus = ExternalExchange(connection, "asr")
                deliveries = bus.subscribe("#.asr")
                bus.publish_messages(*messages[30:])
                connection.wait_until(
                    lambda: any(b'"summary"' in delivery.body for delivery in deliveries), 90
                )
            bodies = [delivery.body for delivery in deliveries]
            for queue in map(service.names.qualify_name, ("decisions", "confidences")):
                bodies += [message.body for message in service.drain_queue(queue)]
            assert service.get_metric("rejects_total") == 0
    assert index_by_id(RESULTS.decode(body, JSON) for body in bodies) == compute_expected_results(
        model, dev, trial
    )


def test_a_redeclared_exchange_is_bound_again(bus, bridge_deployment):
    bridge_deployment.service.wait_until_ready()
    bus.connection.delete_exchange(bus.name)
    bus.connection.declare(ExchangeDeclaration(bus.name, "topic"))
    deliveries = bus.subscribe("*.*.asr")
    for _ in range(40):
        bus.publish_messages(
            build_words_message("again", WORD_ROWS[0]), build_event_message("again", event="hangup")
        )
        if bus.connection.poll_until(lambda: bool(deliveries), 0.5):
            break
    assert get_summary(bus.wait_for_results(deliveries, "again")["again"]).utterances == 1


def test_rejects_can_be_requeued_after_fixing_the_settings_and_results_never_loop(
    create_service, bus, tmp_path
):
    bus.connection.close_channel()
    fanout, config = ExternalExchange(bus.connection, exchange_type="fanout"), tmp_path / "bus.toml"
    table = f'[[bridge]]\nexchange = "{fanout.name}"\nresults_exchange = "{fanout.name}"\n'
    table += 'format = "vosk"\ncaller = "*"\nencoding = "msgpack"\nidle_seconds = 1\n'
    config.write_text(table + 'session = "header:call_id"')
    message = build_words_message("c", WORD_ROWS[0], id="c-1", reason="external")._replace(
        extra_properties={"correlation_id": "t"}
    )
    deliveries = fanout.subscribe("")
    with create_service(config=config) as service:
        fanout.publish_messages(message)
        rejection = json.loads(wait_until(lambda: service.run_cli("rejects", "list").stdout))
        assert rejection["reason"] == "the session is unknown: header:call_id has no value"
        config.write_text(table + 'session = "header:id"')
        service.stop()
        service.start()
        service.wait_until_ready()
        fanout.connection.wait_until(lambda: len(deliveries) == 1)
        deliveries.clear()
        service.run_cli("rejects", "requeue")
        assert get_summary(fanout.wait_for_results(deliveries, "c-1")["c-1"]).utterances == 1
        assert {delivery.content_type for delivery in deliveries} == {"application/msgpack"}
        assert {delivery.properties.correlation_id for delivery in deliveries} == {"t"}
        assert service.run_cli("rejects", "list").stdout == ""


def test_a_missing_exchange_is_never_declared_and_is_reported_by_readiness(
    create_service, bus, tmp_path
):
    config, name = tmp_path / "bus.toml", f"{bus.name}-later"
    config.write_text(f'[[bridge]]\nexchange = "{name}"\nformat = "ctm"\ncaller = "A"')
    service = create_service(
        config=config, phone_workers=0, fusion_workers=0, control_workers=0, routers=0
    )
    service.start()
    try:
        wait_until(lambda: f"no exchange '{name}'" in service.get_endpoint("/readyz").text)
        bus.connection.call(bus.connection.channel.exchange_declare, name, "direct")
        service.wait_until_ready(30)
    finally:
        service.stop()


def test_serve_rejects_invalid_bridge_settings(create_service, tmp_path):
    (tmp_path / "bus.toml").write_text('[[bridge]]\nexchange = "asr"\nformat = "vosk"')
    service = create_service(config=tmp_path / "bus.toml")
    assert "bridge asr: set caller" in service.run_cli("serve", status=2).stderr


REAL_FILES = {
    "aws-transcribe.json": ("aws", None),
    "deepgram.json": ("deepgram", None),
    "google-stt.json": ("google", None),
    "whisper-timestamped.json": ("whisper", None),
    "pocketsphinx-words.jsonl": ("pocketsphinx", None),
    "pocketsphinx-phones.json": ("pocketsphinx", "ps"),
    "phnrec-hu.rec": ("rec", "brno"),
    "praat-long.TextGrid": ("textgrid", "praat"),
}


@pytest.fixture(scope="module")
def real_results(create_service, bridge_deployment, shared_directory, tmp_path_factory):
    """The results of sending each real file twice, as the only message of a call."""
    with bridge_deployment.service.create_connection() as connection:
        bus, config = ExternalExchange(connection), tmp_path_factory.mktemp("real") / "bus.toml"
        text = (
            f'[[bridge]]\nexchange = "{bus.name}"\nsession = "key"\ncaller = "*"\nspeaker = "*"\n'
        )
        text += "end = true\nend_seconds = 0.1\n"
        for file_name, (format_name, stream) in REAL_FILES.items():
            text += f'[[bridge.input]]\nkey = "{file_name}"\nformat = "{format_name}"\n'
            text += f'stream = "{stream}"\n' if stream else ""
        config.write_text(text)
        with create_service(config=config) as service:
            deliveries = bus.subscribe("#", service.names.results_exchange)
            bus.publish_messages(
                *[
                    BusMessage(file_name, (shared_directory / "formats" / file_name).read_bytes())
                    for file_name in REAL_FILES
                ]
                * 2
            )
            results = bus.wait_for_results(deliveries, *REAL_FILES)
            assert service.run_cli("rejects", "list").stdout == ""
    return results


@pytest.mark.parametrize("file_name", REAL_FILES)
def test_real_recognizer_output_reaches_a_session_once(real_results, shared_directory, file_name):
    format_name, stream = REAL_FILES[file_name]
    results = real_results[file_name]
    if stream:
        assert {"ps", "brno", "praat"} - set(get_summary(results).incomplete_streams) == {stream}
        return
    segments = FORMATS[format_name].parse(
        (shared_directory / "formats" / file_name).read_bytes(), Options()
    )
    utterances = [utterance for segment in segments for utterance in segment.utterances]
    confidences = [result for result in results if isinstance(result, Confidences)]
    expected = [(word.start, word.word) for utterance in utterances for word in utterance.words]
    actual = [(word.start, word.word) for result in confidences for word in result.words]
    assert expected
    assert sorted(actual) == sorted(expected)

"""Files that release 0.1.0 stored still open, and give the results that it gave."""

import gzip
import json
from pathlib import Path

import pytest
from support.service import wait_until

from phonoprint.schemas.codec import JSON, RESULTS, encode_message

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
TOLERANCE = 1e-3  # for floating-point differences between CPUs


def read_fixture(name):
    return gzip.decompress((FIXTURES / f"{name}.gz").read_bytes())


@pytest.fixture
def extract_fixture(tmp_path):
    def extract_file(name):
        (tmp_path / name).write_bytes(read_fixture(name))
        return tmp_path / name

    return extract_file


def approximate_floats(value):
    """Return a JSON value that compares equal to values within the tolerance."""
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximate_floats, value))
    return pytest.approx(value, abs=TOLERANCE) if isinstance(value, float) else value


def assert_same_table(actual, fixture_name):
    def parse_fields(text):
        return [float(field) if "." in field else field for field in text.split()]

    expected = parse_fields((FIXTURES / fixture_name).read_text())
    assert parse_fields(actual) == approximate_floats(expected)


def test_a_model_file_gives_the_same_scores_and_confidences(run_cli, extract_fixture):
    arguments = FIXTURES / "data", "--model", extract_fixture("model.npz")
    assert_same_table(run_cli("score", *arguments).stdout, "score.txt")
    assert_same_table(run_cli("confidence", *arguments).stdout, "confidence.ctm")


def test_a_rules_file_gives_the_same_confidences(run_cli):
    output = run_cli("confidence", FIXTURES / "data", "--rules", FIXTURES / "words.rules").stdout
    assert_same_table(output, "confidence-with-rules.ctm")


def test_a_store_and_an_imported_export_contain_the_same_speakers(
    run_cli, extract_fixture, tmp_path
):
    export_path, new_store = extract_fixture("export.jsonl"), f"sqlite:///{tmp_path}/new.db"
    model_path = extract_fixture("model.npz")
    run_cli("speakers", "import", export_path, "--store", new_store, "--model", model_path)
    expected = [json.loads(line) for line in export_path.read_text().splitlines()]
    assert [record["opted_out"] for record in expected] == [False, False, True]
    for index, store in enumerate([f"sqlite:///{extract_fixture('store.db')}", new_store]):
        run_cli("speakers", "export", tmp_path / f"{index}.jsonl", "--store", store)
        lines = (tmp_path / f"{index}.jsonl").read_text().splitlines()
        assert [json.loads(line) for line in lines] == expected


def test_open_calls_and_unsent_output_finish_after_an_upgrade(create_service, extract_fixture):
    results = map(json.loads, read_fixture("results.jsonl").splitlines())
    expected = {result["id"]: result for result in results}
    settings = {"namespace": "upgrade", "partitions": 1, "model": extract_fixture("model.npz")}
    with create_service(**settings) as service:
        pass  # declares the exchanges, so that the next queue can be bound before any output
    store_path = extract_fixture("store.db")
    with service.create_connection() as connection:
        connection.call(connection.channel.queue_declare, "all-results", durable=True)
        connection.call(connection.channel.queue_bind, "all-results", "upgrade.results", "#")

    actual = {}

    def collect_results():
        for message in service.drain_queue("all-results"):
            result = RESULTS.decode(message.body, message.properties.content_type)
            actual[result.id] = json.loads(encode_message(result, JSON))
        return actual.keys() >= expected.keys()

    with create_service(**settings, store=f"sqlite:///{store_path}") as service:
        with service.create_connection() as connection:
            for line in read_fixture("remaining-messages.jsonl").splitlines():
                body = encode_message(json.loads(line))  # the sessions were opened in msgpack
                connection.publish(service.names.input_exchange, "", body)
        wait_until(collect_results)
        assert service.drain_queue(service.names.rejects) == []
    # Two voiceprints raise the threshold, so an accept may need more speech than it did.
    del expected["open-undecided/decision"]
    assert actual["open-undecided/decision"]["outcome"] == "accept"
    for result_id, result in expected.items():
        result.pop("threshold", None)
        if result["session"] == "open-impostor" and "outcome" in result:
            result["outcome"] = "inconclusive"  # it hangs up between the thresholds
        assert {key: actual[result_id][key] for key in result} == approximate_floats(result)

import json
import os
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import get_args

import pytest
from jsonschema import Draft202012Validator
from support.messages import (
    build_messages,
    create_engine,
    create_playback,
    find_trial,
    get_decision,
    get_summary,
    send_messages,
)

from phonoprint.data.call import Call
from phonoprint.schemas import control
from phonoprint.schemas.codec import INPUTS, JSON, InvalidMessageError, encode_message
from phonoprint.schemas.documents import DOCUMENT_BUILDERS, render_document
from phonoprint.schemas.messages import Input
from phonoprint.schemas.results import Result, ScoredWord
from phonoprint.schemas.routing import BrokerNames
from phonoprint.workers.engine import Engine
from phonoprint.workers.offline.playback import CallPlayback


def read_published_document(file_name):
    return (files("phonoprint.schemas") / file_name).read_text()


def create_validator(family):
    definitions = json.loads(read_published_document("messages.schema.json"))["$defs"]
    return Draft202012Validator({"$ref": f"#/$defs/{family}", "$defs": definitions})


@pytest.mark.parametrize("file_name", DOCUMENT_BUILDERS)
def test_the_published_documents_match_the_message_types(file_name):
    assert read_published_document(file_name) == render_document(file_name, BrokerNames()), (
        "run python -m phonoprint.schemas.documents"
    )


def test_the_schema_command_prints_the_documents_with_the_configured_namespace(run_cli):
    assert run_cli("schema", "json-schema").stdout == read_published_document(
        "messages.schema.json"
    )
    channels = json.loads(run_cli("schema", settings={"namespace": "bank"}).stdout)["channels"]
    assert channels["input"]["bindings"]["amqp"]["exchange"]["name"] == "bank.input"


def test_the_json_schema_is_valid_by_its_metaschema():
    Draft202012Validator.check_schema(json.loads(read_published_document("messages.schema.json")))


def test_the_official_asyncapi_parser_accepts_the_document_and_rejects_an_invalid_one(run_node):
    text = read_published_document("asyncapi.json")
    report = json.loads(run_node("tests/interop/validate.js", input=text))
    assert report["errors"] == []
    assert {"open", "phones", "decision", "enrol", "reply"} < set(report["messages"])
    invalid_text = text.replace('"is": "queue"', '"is": "heap"')
    assert json.loads(run_node("tests/interop/validate.js", input=invalid_text))["errors"]


def test_the_messages_of_a_real_session_match_the_schema(model, dev):
    trial, (call_with_words, _) = find_trial(dev, True), dev.utterances[0]
    messages = build_messages(create_playback(dev, trial.call, step_seconds=10), "a", trial.model)
    messages += build_messages(
        create_playback(dev, call_with_words, step_seconds=10), "b", features=True
    )
    results = send_messages(create_engine(model, dev, [trial.model]), messages)
    requests = [control.List(id="1"), control.Enrol(id="2", speaker="ada", session="a")]
    record = control.Portable(speaker="ada", calls={"a": b"\x00"})
    replies = [control.Reply(id="3", ok=True, outcome="found", record=record)]
    families = {"Input": messages, "Result": results, "Request": requests, "Response": replies}
    for family, family_messages in families.items():
        validator = create_validator(family)
        for message in family_messages:
            validator.validate(json.loads(encode_message(message, JSON)))
    assert {type(result).__name__ for result in results} >= {"Decision", "Summary", "Confidences"}


def test_the_documented_messages_are_valid_and_every_field_is_documented(model):
    page = (Path(__file__).parents[2] / "docs" / "messages.md").read_text()
    examples = [
        INPUTS.decode(line.encode(), JSON) for line in page.split("\n") if line.startswith("{")
    ]
    assert get_summary(send_messages(Engine(model), examples)).utterances == 1
    for message_type in (*get_args(Input), *get_args(Result), ScoredWord):
        assert not [name for name in message_type.__struct_fields__ if f"`{name}`" not in page]


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"seq": -1},
        {"session": ""},
        {"starts": ["0"]},
        {"speech": [[0, 1, 2]]},
        {"type": "phone"},
        {"extra": 1},
    ],
)
def test_the_schema_and_the_service_reject_the_same_messages(change):
    chunk = {"type": "phones", "session": "a", "stream": "en", "seq": 0, "labels": ["AH"]}
    chunk |= {"starts": [0], "ends": [0.1], "speech": [[0, 1]]}
    assert create_validator("Input").is_valid(chunk)
    assert not create_validator("Input").is_valid(chunk | change)
    with pytest.raises(InvalidMessageError):
        INPUTS.decode(json.dumps(chunk | change).encode(), JSON)


@pytest.mark.parametrize("is_genuine", [True, False])
def test_a_node_program_gets_a_decision_using_only_the_documents(
    run_node, isolated_service, broker, model, dev, tmp_path, is_genuine
):
    trial, document = find_trial(dev, is_genuine), tmp_path / "asyncapi.json"
    document.write_text(isolated_service.run_cli("schema", "asyncapi").stdout)
    streams = dev.calls[trial.call].streams.items()
    call = Call({name: replace(phones, log_likelihoods=None) for name, phones in streams})
    for stream, phones in streams:
        rows = zip(phones.starts, phones.ends, phones.labels, strict=True)
        lines = [f"call A {start:.2f} {end - start:.2f} {label}\n" for start, end, label in rows]
        (tmp_path / f"{stream}.ctm").write_text("".join(lines))
    arguments = [document, trial.model, *tmp_path.glob("*.ctm")]
    environment = os.environ | {"PHONOPRINT_BROKER": broker.url}
    decision = json.loads(run_node("examples/node/verify.js", *arguments, env=environment))
    create_validator("Result").validate(decision)
    engine = create_engine(model, dev, dev.enroll)  # the same calibration as the service
    expected = get_decision(
        send_messages(engine, build_messages(CallPlayback(call), claim=trial.model))
    )
    assert (decision["outcome"], decision["score"]) == (expected.outcome, expected.score)
    assert expected.outcome == "accept" or not is_genuine

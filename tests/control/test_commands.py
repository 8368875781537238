"""The command line on a store, with no service running."""

import json
import shutil

import pytest

from phonoprint.daemon.cli.control_requests import open_requester, quote_name
from phonoprint.daemon.control.customers import load_customers
from phonoprint.daemon.control.export_file import read_records, write_records
from phonoprint.daemon.control.voiceprints import load_voiceprints
from phonoprint.daemon.store import Store
from phonoprint.errors import BadFile, BadInput
from phonoprint.schemas.control import MAX_CONTROL_BYTES, Import, OptOut, Portable


@pytest.fixture
def store_url(enrolled_store, tmp_path):
    return f"sqlite:///{shutil.copy(enrolled_store, tmp_path)}"


def load_voiceprint_bytes(store_url, model, names):
    with Store(store_url) as store:
        results = load_voiceprints(store, model, names).items()
    return {
        name: result if isinstance(result, str) else result.to_bytes() for name, result in results
    }


def parse_outcomes(process):
    return [outcome for _, outcome in map(str.split, process.stdout.splitlines())]


def test_enroll_stores_the_voiceprints_that_score_computes(store_url, model, dev):
    expected = {}
    for name, call_ids in dev.enroll.items():
        calls = {call_id: dev.calls[call_id] for call_id in call_ids}
        expected[name] = model.speaker.enroll_speaker(calls, dev.get_speaker(name)).to_bytes()
    assert load_voiceprint_bytes(store_url, model, dev.enroll) == expected


def test_enroll_continues_after_a_refusal_and_replaces_only_with_the_flag(
    run_cli, store_url, model_file, dev, tmp_path
):
    directory = shutil.copytree(dev.path, tmp_path / "dev")
    (first, first_calls), (second, second_calls), *_ = dev.enroll.items()
    lines = f"{first} {first_calls[0]}\n{second} {' '.join(second_calls)}\nnew {first_calls[1]}\n"
    (directory / "enroll").write_text(lines)
    command = "enroll", directory, "--model", model_file, "--store", store_url
    assert parse_outcomes(run_cli(*command, status=3)) == [
        "already_enrolled",
        "unchanged",
        "enrolled",
    ]
    assert parse_outcomes(run_cli(*command, "--replace")) == ["replaced", "unchanged", "unchanged"]


def test_enroll_needs_no_model_and_keeps_the_order_of_the_file(run_cli, model, dev, tmp_path):
    directory, store_url = (
        shutil.copytree(dev.path, tmp_path / "dev"),
        f"sqlite:///{tmp_path}/new.db",
    )
    lines = (directory / "enroll").read_text().splitlines()[2::-1]
    (directory / "enroll").write_text("\n".join(lines))
    run_cli("enroll", directory, "--store", store_url, "--override")
    with Store(store_url) as store:
        names = [customer.name for customer in load_customers(store, model, 10)]
        assert [record.detail["override"] for record in store.audit.iter_records()] == [True] * 3
    assert names == [line.split()[0] for line in lines]


def test_an_export_copies_speakers_and_opt_outs_to_another_store(
    run_cli, store_url, model, model_file, dev, tmp_path
):
    first, second, *_ = dev.enroll
    export_path, copy_url = tmp_path / "speakers.jsonl", f"sqlite:///{tmp_path}/copy.db"
    run_cli("speakers", "opt-out", first, "--store", store_url)
    run_cli("speakers", "expire", second, "--in", "30", "--store", store_url)
    run_cli("speakers", "export", export_path, "--store", store_url)
    assert export_path.stat().st_mode & 0o777 == 0o600
    run_cli("speakers", "import", export_path, "--model", model_file, "--store", copy_url)
    expected = load_voiceprint_bytes(store_url, model, dev.enroll)
    assert load_voiceprint_bytes(copy_url, model, dev.enroll) == expected
    lines = run_cli("speakers", "list", "--store", copy_url).stdout.splitlines()
    assert [
        (name, status, call_count, expires == "never")
        for name, status, call_count, _, expires in map(str.split, lines[:2])
    ] == [(first, "opted_out", "0", True), (second, "enrolled", "3", False)]
    record = json.loads(run_cli("speakers", "show", second, "--store", copy_url).stdout)
    assert record["call_ids"] == dev.enroll[second]
    output = run_cli(
        "audit", "--speaker", first, "--since", "2020-01-01", "--store", store_url
    ).stdout
    kinds = [json.loads(line)["kind"] for line in output.splitlines()]
    assert kinds == ["import", "opt_out", "export"]


def test_invalid_arguments_are_reported(run_cli, store_url, tmp_path):
    process = run_cli(
        "speakers", "delete", "a", "--store", f"sqlite:///{tmp_path}/typo.db", status=2
    )
    assert "no store at" in process.stderr
    assert not (tmp_path / "typo.db").exists()
    assert (
        run_cli("speakers", "delete", "a", "--store", store_url, status=3).stdout
        == "a not_enrolled\n"
    )
    assert "200" in run_cli("speakers", "opt-out", "a" * 201, "--store", store_url, status=2).stderr
    run_cli("speakers", "export", tmp_path / "out", "nobody", "--store", store_url, status=3)
    assert not (tmp_path / "out").exists()


def test_a_local_request_is_validated_but_has_no_message_size_limit(store_url, model_file):
    record = Portable(speaker="a", calls={"call": bytes(MAX_CONTROL_BYTES + 1)})
    with open_requester(None, store_url, None, model_file) as requester:
        assert requester.send_request(Import, record=record).outcome == "too_much_speech"
        with pytest.raises(BadInput, match="surrogate"):
            requester.send_request(OptOut, speaker="\udcff")


def test_an_export_file_may_have_a_byte_order_mark_crlf_and_blank_lines(tmp_path):
    path = tmp_path / "speakers.jsonl"
    records = [Portable(speaker=name, calls={"call": b"\xff"}) for name in ("a\u2028", "é")]
    assert write_records(path, records) == 2
    with pytest.raises(BadFile, match="exists"):
        write_records(path, [])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert list(read_records(path, watchlist=False)) == records
    with pytest.raises(BadFile, match=r"jsonl:1: .*speakers import"):
        list(read_records(path, watchlist=True))


@pytest.mark.parametrize(
    "line", [b'{"speaker": "a", "format": 2}', b'{"spea', b"\xff", b"[" * 9999]
)
def test_an_invalid_export_record_is_reported_with_its_line_number(tmp_path, line):
    path = tmp_path / "speakers.jsonl"
    path.write_bytes(b'{"speaker": "a"}\n' + line)
    with pytest.raises(BadFile, match=r"jsonl:2: "):
        list(read_records(path, watchlist=False))


def test_names_with_whitespace_or_control_characters_are_quoted():
    expected = {"Zoë": "Zoë", "a b": '"a b"', "\x1b[2J": r'"\u001b[2J"', "a\nb": r'"a\nb"'}
    assert {name: quote_name(name) for name in expected} == expected

"""A profile's kind that is a user's own request."""

import json
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

import loadgen
from loadgen import UsageError
from loadgen.commands.hunt.workload import scope_of, workload_of
from loadgen.config.parse import parse_values
from loadgen.model.endpoint import Calibration, Dialect, Endpoint
from loadgen.model.request import BLOCK
from loadgen.workload.profile import Profile
from loadgen.workload.profile_file import load_profile, profile_from
from loadgen.workload.synthetic import Synthetic
from tests.support import cli, records

RAW = '{ "max_tokens":6,\r\n "messages": [{"role":"user", "content":"caf\\u00e9 of my own"}], "top_p": 0.50}\n'
BODY = json.loads(RAW)
WRITTEN = {"name": "filler", "input_tokens": 24, "output_tokens": 4}
FAST = {"ttft_ms": 0, "prefill_ms": 0, "tpot_ms": 0}


def save(*others, raw=RAW, **kind):
    Path("mine").mkdir()
    Path("mine/real.json").write_bytes(raw.encode())
    Path("mine/p.yaml").write_text(json.dumps({"requests": [{"name": "real", "body": "real.json"} | kind, *others]}))
    return "mine/p.yaml"


def sample(profile, count=40):
    return list(islice(Synthetic(profile, 0, Calibration()).requests(BLOCK), count))


def test_a_body_is_sent_byte_for_byte_unless_a_value_changes_it():
    requests = sample(load_profile(save(vary={"top_p": [0.5, 0.9, None]})))
    sent = {request.varied: request.body for request in requests}
    assert sent["top_p=0.5"] == RAW.encode()
    assert json.loads(sent["top_p=0.9"]) == BODY | {"top_p": 0.9}
    assert "top_p" not in json.loads(sent["top_p=null"])
    assert len({request.index for request in requests}) == len(requests)


def test_weight_params_and_cancel_work_on_a_body_beside_other_kinds():
    cancel = {"share": 0.5, "after_tokens": 3}
    kind = {"name": "real", "body": BODY, "weight": 3, "params": {"max_tokens": None, "stream": True}, "cancel": cancel}
    real = [request for request in sample(profile_from([kind, WRITTEN]), 400) if request.kind == "real"]
    assert 270 < len(real) < 330
    assert {(request.stream, request.output_tokens, request.hang_up_tokens) for request in real} == {
        (True, None, 3),
        (True, None, None),
    }


@pytest.mark.parametrize(
    ("kinds", "said"),
    [
        ([{"body": "gone.json"}], "gone.json"),
        ([{"body": 7}], "write the request as a mapping"),
        ([{"body": '{"messages": ['}], "not one JSON body"),
        ([{"body": BODY, "turns": 2}], "requests[0]: turns does not go with body"),
        ([{"bdy": BODY}], "Did you mean body?"),
        ([{"body": BODY}, {"body": {"prompt": "hi"}}], "give each protocol its own profile"),
    ],
)
def test_a_mistake_is_named(kinds, said):
    with pytest.raises(UsageError) as refusal:
        profile_from(kinds)
    assert said in str(refusal.value)


def test_lengths_from_flags_need_a_kind_that_has_them():
    with pytest.raises(UsageError, match="has its own lengths"):
        loadgen.run("127.0.0.1:1", profile=[{"body": BODY}], input_tokens=64)


def test_a_stored_profile_can_have_no_file_read():
    save()
    with pytest.raises(ValueError, match="cannot be read from here"):
        Profile.model_validate({"requests": [{"body": "mine/real.json"}]})


def test_the_preview_shows_a_body():
    shown = cli("profiles", save(WRITTEN)).stdout
    assert f"real (50%): a body of {len(RAW)} bytes" in shown


def test_a_run_holds_its_body_without_the_key_and_replays_when_the_file_is_gone(sim):
    key = "sk-0123456789abcdef"
    raw = RAW.replace('"top_p"', f'"api_key": "{key}", "top_p"')
    server = sim(**FAST)
    summary = loadgen.run(server.url, profile=save(WRITTEN, raw=raw), requests=8, seed=1, out="run")
    sent = [row["raw"] for row in server.load(summary)]
    assert (summary.verdict, summary.kinds.keys()) == ("passed", {"real", "filler"})
    assert sent.count(raw) == summary.kinds["real"]["requests"]
    assert all(record["asked_input_tokens"] == record["input_tokens"] for record in records(summary))
    assert not any(key.encode() in path.read_bytes() for path in Path("run").iterdir() if path.is_file())

    Path("mine/real.json").unlink()
    replayed = loadgen.replay("run", server.url)
    assert sorted(row["raw"] for row in server.load(replayed)) == sorted(
        each.replace(key, "[redacted]") for each in sent
    )


def test_a_hunt_takes_a_body_with_its_varied_values_as_its_base():
    settings = parse_values({"url": "", "profile": save(vary={"top_k": [1, 2]})})
    job = SimpleNamespace(seed=0, dialect=Dialect(api="chat"), endpoint=Endpoint(dialect=Dialect(api="chat")))
    own = scope_of(settings, job, workload_of(settings)).user_requests
    assert all(request.messages == BODY["messages"] and request.own_text for request in own)
    assert {(request.params["top_k"], request.params["top_p"]) for request in own} == {(1, 0.5), (2, 0.5)}


def test_a_body_chooses_the_route_and_the_model(mock):
    server = mock()
    server.pages["/v1/models"] = {"data": [{"id": "other"}, {"id": "m"}]}
    loadgen.run(server.url, profile=[{"body": {"model": "m", "prompt": "hi", "max_tokens": 3}}, WRITTEN], requests=4)
    assert {(call.path, call.body["model"]) for call in server.calls} == {("/v1/completions", "m")}

"""Profiles with tools and images: their requests, their conversations, and what preflight makes of them."""

import base64
import json
import struct
import zlib
from itertools import islice
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadgen
from loadgen import UsageError
from loadgen.checks.answers import expected_of, reply_of
from loadgen.checks.content import find_schema_violation
from loadgen.model.endpoint import Calibration, Dialect, Endpoint
from loadgen.model.record import Record
from loadgen.model.request import BLOCK, Request
from loadgen.protocols.answer import Choice, ToolCall
from loadgen.protocols.openai.events import OpenAiAnswer
from loadgen.workload.conversation import Conversation
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.lengths import WINDOW_EDGE
from loadgen.workload.features.table import draft_of, user_spec, with_feature_values
from loadgen.workload.images import Size, noise_url, parse_sizes
from loadgen.workload.profile import Profile, json_schema
from loadgen.workload.profile_file import load_profile, profile_from
from loadgen.workload.synthetic import Synthetic
from loadgen.workload.tools import MOST_MADE_UP, made_up, names_of
from tests.support import cli, delta, records

KIND = {"name": "k", "input_tokens": 64, "output_tokens": 32}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
SEARCH = {"type": "function", "function": {"name": "search", "parameters": SCHEMA}}
FAST = {"ttft_ms": 0, "prefill_ms": 0, "tpot_ms": 0}
OK = Record(index=0, start_s=0, end_s=0, outcome="ok")


def requests(count=1, seed=0, calibration=None, **kind):
    source = Synthetic(profile_from([KIND | kind]), seed, calibration or Calibration())
    return list(islice(source.requests(BLOCK), count))


def urls_in(messages):
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def chunks_of(url):
    data = base64.b64decode(url.removeprefix("data:image/png;base64,"))[8:]
    chunks = {}
    while data:
        end = 8 + int.from_bytes(data[:4])
        assert zlib.crc32(data[4:end]) == int.from_bytes(data[end : end + 4])
        chunks[data[4:8].decode()] = data[8:end]
        data = data[end + 4 :]
    return chunks


def size_of(url):
    return Size(*struct.unpack(">II", chunks_of(url)["IHDR"][:8]))


@given(st.integers(1, 70), st.integers(1, 70))
def test_an_image_is_a_whole_png_of_its_size(width, height):
    url = noise_url(Size(width, height), "key")
    rows = zlib.decompress(chunks_of(url)["IDAT"])
    stride = 1 + (width + 7) // 8
    assert (size_of(url), len(rows), set(rows[::stride])) == ((width, height), stride * height, {0})


def test_images_follow_their_ranges_all_differ_and_come_again_with_the_seed():
    images = {"count": "0..3", "size": "32x16..64x48"}
    drawn = requests(60, images=images)
    urls = [url for request in drawn for url in urls_in(request.messages)]
    assert {len(urls_in(request.messages)) for request in drawn} == {0, 1, 2, 3}
    assert all(32 <= size.width <= 64 and abs(size.width - size.height - 16) <= 1 for size in map(size_of, urls))
    assert len({chunks_of(url)["IDAT"] for url in urls}) == len(urls)
    assert drawn == requests(60, images=images)
    assert not set(urls) & {url for request in requests(60, 1, images=images) for url in urls_in(request.messages)}


@given(st.text("0123456789x.-% k", max_size=12))
def test_a_size_is_read_or_refused_and_reads_back(text):
    try:
        sizes = parse_sizes(text)
    except ValueError:
        return
    assert min(sizes.low) >= 1
    assert parse_sizes(str(sizes)) == sizes


def test_made_up_tools_are_distinct_and_have_sound_schemas():
    tools = made_up(MOST_MADE_UP)
    assert len(set(names_of(tools))) == MOST_MADE_UP
    for tool in tools[:5]:
        jsonschema.Draft202012Validator.check_schema(tool["function"]["parameters"])


def test_a_request_with_no_tools_has_no_choice_and_one_with_tools_asks_for_a_call():
    drawn = requests(40, tools="0..2", tool_choice="get_order")
    assert {len(request.params.get("tools", [])) for request in drawn} == {0, 1, 2}
    for request in drawn:
        offered = "tools" in request.params
        named = {"type": "function", "function": {"name": "get_order"}}
        assert request.params.get("tool_choice") == (named if offered else None)
        assert ("Call the tool get_order" in request.messages[0]["content"]) == offered


@pytest.mark.parametrize(
    "tools",
    [
        [SEARCH],
        [SEARCH["function"]],
        [{"type": "function", **SEARCH["function"]}],
        [{"name": "search", "input_schema": SCHEMA}],
        "tools.json",
    ],
)
def test_own_tools_are_read_in_any_usual_form(tools):
    Path("mine").mkdir()
    Path("mine/tools.json").write_text(json.dumps({"tools": [SEARCH]}))
    written = {"requests": [KIND | {"tools": tools, "images": 2}]}
    Path("mine/p.yaml").write_text(json.dumps(written))
    profile = load_profile("mine/p.yaml")
    assert profile.written[0].tools == [SEARCH]
    assert Profile.model_validate(profile.model_dump(mode="json", exclude_defaults=True)) == profile
    assert jsonschema.Draft202012Validator(json_schema()).is_valid(written)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tools": 999}, "tools: 999 is not a count from 1 to 256"),
        ({"tools": True}, "is not a count"),
        ({"tools": []}, "the list is empty"),
        ({"tools": SEARCH}, "write a list of tools"),
        ({"tools": ["search"]}, "tool 1 is not a function with a name"),
        ({"tools": [SEARCH, SEARCH]}, "two tools are named 'search'"),
        ({"tools": [{"name": "a", "parameters": "q"}]}, "the parameters of a should be a JSON Schema"),
        ({"tools": "gone.json"}, "gone.json"),
        ({"tools": "1..3", "tool_choice": "get_flight"}, "use auto, required, none or get_order"),
        ({"tools": 1, "vary": {"tool_choice": ["any"]}}, "not every request has a tool 'any'"),
        ({"tools": 1, "params": {"tools": [SEARCH]}}, "tools is given twice"),
        ({"tool_choice": "auto"}, "tool_choice needs tools"),
        ({"images": "50%"}, "is not a count"),
        ({"images": {"sise": 64}}, "Did you mean size?"),
        ({"images": {"size": "big"}}, "is not a size in pixels"),
        ({"images": {"size": "640x480..480x640"}}, "runs backwards"),
        ({"images": {"size": 9000}}, "1 to 8,192 pixels"),
        ({"images": {"size": 8000, "count": 9}}, "use fewer or smaller images"),
    ],
)
def test_a_mistake_is_named(fields, said):
    with pytest.raises(UsageError) as refusal:
        profile_from([KIND | fields])
    assert said in str(refusal.value)


def calling(*calls):
    answer = Choice()
    for place, (name, arguments, call_id) in enumerate(calls):
        answer.calls[place] = ToolCall(name, bytearray(arguments.encode()), call_id)
    return answer


def second_turn(*calls):
    [first] = requests(tools=[SEARCH], turns=2)
    return first, Conversation(first, Calibration()).next_turn(first.follow_ups[0], calling(*calls), OK)


def test_the_next_turn_holds_each_call_and_its_result():
    first, turn = second_turn(("search", '{"q": "a"}', "one"), ("search", "", ""))
    _, reply, *results = turn.messages
    assert [call["function"]["arguments"] for call in reply["tool_calls"]] == ['{"q": "a"}', "{}"]
    assert [call["id"] for call in reply["tool_calls"]] == ["one", "t0000c001"]
    assert [(each["role"], each["tool_call_id"]) for each in results] == [("tool", "one"), ("tool", "t0000c001")]
    assert sum(len(each["content"].split()) for each in results) == 64
    assert turn.params == first.params


@pytest.mark.parametrize("call", [("search", '{"q": "a', "1"), ("search", "[1]", "1"), ("other", "{}", "1")])
def test_a_call_that_a_server_would_refuse_is_not_carried(call):
    _, turn = second_turn(call)
    assert [message["role"] for message in turn.messages] == ["user", "assistant", "user"]
    assert "tool_calls" not in turn.messages[1]


@pytest.mark.parametrize("window", [420, 700])
def test_a_full_window_keeps_the_tools_and_leaves_no_result_without_its_call(window):
    calibration = Calibration(window=window, measured={"tools/1/k": 300})
    [first] = requests(tools=[SEARCH], turns=9, calibration=calibration)
    conversation = Conversation(first, calibration)
    for follow_up in first.follow_ups:
        turn = conversation.next_turn(follow_up, calling(("search", "{}", "id")), OK)
        roles = [message["role"] for message in turn.messages]
        assert roles == ["user", *["assistant", "tool"] * (len(roles) // 2)]
        assert 300 + 64 * (len(roles) // 2 + 1) <= turn.input_tokens <= window - 32


def test_a_hunt_leaves_room_for_a_profiles_tools_at_the_edge_of_the_window():
    calibration = Calibration(window=2048, window_known=True, measured={"tools/2/k": 500})
    own = requests(tools=2, calibration=calibration)
    scope = Scope(Endpoint(dialect=Dialect(api="chat"), calibration=calibration), 0, user_requests=tuple(own))
    spec = user_spec(scope, 0)
    draft = draft_of(with_feature_values(spec, WINDOW_EDGE.feature_values(scope)[:1]), scope)
    assert (spec.prompt, draft.params["tools"], draft.extra, draft.tokens) == (64, made_up(2), 500, 2048)


def assembled(*calls):
    answer = OpenAiAnswer(Request(index=0))
    for call in calls:
        answer.read(json.dumps(delta(tool_calls=[call])).encode(), 0.0)
    return answer


def piece(arguments, name=None, **fields):
    return {"index": 0, "function": {"name": name, "arguments": arguments}, **fields}


def test_calls_that_share_an_index_are_told_apart_by_their_ids():
    pieces = [piece("{", "a", id="1"), piece("}", id="9"), piece("{", "b", id="2"), piece("}", "b", id="2")]
    calls = assembled(*pieces, piece("{}", "c", id="3")).first.calls.values()
    assert [(call.id, call.name, call.arguments) for call in calls] == [
        ("1", "a", b"{}"),
        ("2", "b", b"{}"),
        ("3", "c", b"{}"),
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "seen"),
    [("search", '{"q": "a"}', None), ("search", "{}", "'q' is a required"), ("find", "{}", "no tool named 'find'")],
)
def test_a_call_is_checked_against_its_tool(name, arguments, seen):
    expected = expected_of(Request(index=0), {"tools": [SEARCH]})
    found = find_schema_violation(expected, reply_of(assembled(piece(arguments, name))))
    assert seen in found if seen else found is None


def test_the_tool_calls_profile_counts_calls_and_sends_their_results(sim):
    server = sim(**FAST)
    done = cli("run", server.url, "--profile", "tool-calls", "-n", 24, "--seed", 1, "--out", "run")
    summary = loadgen.read_run("run")
    calls = sum(record.get("tool_calls", 0) for record in records(summary))
    assert (done.returncode, summary.totals["tool_calls"], summary.kinds["plain"]["tool_calls"]) == (0, calls, None)
    assert calls > summary.kinds["forced-call"]["tool_calls"] == summary.kinds["forced-call"]["requests"]
    assert "Tool calls" in done.stdout
    assert "Tool calls" in Path("run/report.html").read_text()
    assert any(row["body"]["messages"][-1]["role"] == "tool" for row in server.load(summary))


def test_a_share_of_the_window_gives_way_to_the_measured_images(sim):
    kind = KIND | {"input_tokens": "90%..100%", "images": {"count": "1..3", "size": "16..64"}}
    summary = loadgen.run(sim(context_window=512, **FAST).url, profile=[kind], requests=12)
    assert summary.verdict == "passed"
    for record in records(summary):
        assert record["input_tokens"] == record["asked_input_tokens"]
        assert 490 < record["input_tokens"] + record["output_tokens"] <= 512


def test_images_that_cannot_fit_are_wrong_usage(sim):
    with pytest.raises(UsageError, match="The images of k take up to 528 tokens"):
        loadgen.run(sim(context_window=512, **FAST).url, profile=[KIND | {"images": {"count": 8, "size": 16}}])


def test_a_protocol_with_no_place_for_them_is_wrong_usage(mock):
    with pytest.raises(UsageError, match="The completions API has no place for the images of one-image"):
        loadgen.run(mock().url, api="completions", profile="images")


def answering(mock, refuses, status=500, said=""):
    """A server that counts only text, and fails the requests that it `refuses`."""

    def handle(call):
        if refuses(call):
            return call.reply(status, {"error": {"message": said}})
        for message in call.body["messages"]:
            if isinstance(message["content"], list):
                message["content"] = message["content"][0]["text"]
        call.good()

    return mock(handle, always=True).url


@pytest.mark.parametrize(
    ("held", "status", "said", "what"),
    [
        (b"image_url", 500, "image input is not supported - hint: you may need to provide the mmproj", "images"),
        (b"image_url", 400, "At most 1 image(s) may be provided in one prompt.", "images"),
        (b'"tools"', 500, "tools param requires --jinja flag", "tools"),
        (b"tool_call_id", 500, "Only user and assistant roles are supported!", "tools"),
    ],
)
def test_a_server_that_takes_no_images_or_tools_is_wrong_usage(mock, held, status, said, what):
    url = answering(mock, lambda call: held in call.raw, status, said)
    with pytest.raises(UsageError, match=f"does not take the {what} of k"):
        loadgen.run(url, profile=[KIND | {"images": {"size": 16}, "tools": 1, "turns": 2}])


def test_a_crash_in_the_code_for_images_is_the_servers_failure(mock):
    url = answering(mock, lambda call: b"image_url" in call.raw, said="CUDA error in the image encoder")
    assert loadgen.run(url, profile=[KIND | {"images": {"size": 16}}]).verdict == "failed"


def test_a_server_that_drops_them_gets_a_notice(mock):
    profile = [KIND | {"images": {"size": 16}, "tools": 2}]
    summary = loadgen.run(answering(mock, lambda call: False), profile=profile, requests=2)
    assert (summary.verdict, summary.totals["tool_calls"]) == ("passed", 0)
    assert sum("counts no tokens for the" in warning for warning in summary.warnings) == 2


def test_a_request_that_was_measured_to_fit_is_not_excused_as_too_long(mock):
    said = "This model's maximum context length is 8192 tokens."
    url = answering(mock, lambda call: call.body["max_tokens"] == 31, 400, said)
    profile = [KIND | {"images": 1, "output_tokens": "1..32"}]
    summary = loadgen.run(url, profile=profile, requests=40, seed=3)
    assert (summary.verdict, summary.failure["outcome"]) == ("failed", "rejected")

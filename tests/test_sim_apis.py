"""The simulator's other APIs, read with plain httpx and held against what real servers sent."""

import asyncio
import base64
import json
import math
import struct
from dataclasses import replace
from itertools import groupby

import httpx
import pytest

from loadgen.sim.app import App
from tests.support import FIXTURES
from tests.test_sim_answers import PROMPTS, SCHEMA, Server, fits, is_stuck

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
CHAT = "/api/chat"
GENERATE = "/api/generate"
NATIVE = "/completion"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
ROUTES = (RESPONSES, MESSAGES, CHAT, GENERATE, NATIVE)
WINDOW = 8192
LIMIT = 12
TOOL = {
    RESPONSES: {"tools": [{"type": "function", "name": "plan", "parameters": SCHEMA}], "tool_choice": "required"},
    MESSAGES: {"tools": [{"name": "plan", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "plan"}},
    CHAT: {"tools": [{"type": "function", "function": {"name": "plan", "parameters": SCHEMA}}]},
}
STRUCTURED = {
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    CHAT: {"format": SCHEMA},
    GENERATE: {"format": SCHEMA},
    NATIVE: {"json_schema": SCHEMA},
}
LOGPROBS = {
    RESPONSES: {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
    CHAT: {"logprobs": True, "top_logprobs": 2},
    GENERATE: {"logprobs": True, "top_logprobs": 2},
    NATIVE: {"n_probs": 2},
}
each_route = pytest.mark.parametrize("route", ROUTES)
both_ways = pytest.mark.parametrize("stream", [False, True])


def body(route, prompt="a b c", stream=False, limit=LIMIT, stop=None, **fields):
    sampling = {"temperature": 0}
    if stop:
        sampling["stop_sequences" if route == MESSAGES else "stop"] = [stop]
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    own = {
        RESPONSES: {"input": prompt, "max_output_tokens": limit, **sampling},
        MESSAGES: {"messages": turns, "max_tokens": limit, **sampling},
        CHAT: {"messages": turns, "options": {"num_predict": limit, **sampling}},
        GENERATE: {"prompt": prompt, "options": {"num_predict": limit, **sampling}},
        NATIVE: {"prompt": prompt, "n_predict": limit, **sampling},
    }
    return {"model": "sim", "stream": stream} | own[route] | fields


def ask(server, route, *arguments, **fields):
    return server.post(route, body(route, *arguments, **fields))[0]


def events(text):
    lines = [line.removeprefix("data: ") for line in text.splitlines()]
    return [json.loads(line) for line in lines if line.startswith("{")]


def values(tree, key):
    if isinstance(tree, list):
        return [value for item in tree for value in values(item, key)]
    if isinstance(tree, dict):
        return [tree[key]] if key in tree else values(list(tree.values()), key)
    return []


def text(route, reply):
    said = events(reply.text)
    if route == RESPONSES and "type" in said[0]:
        return "".join(event["delta"] for event in said if event.get("type") == "response.output_text.delta")
    if route == RESPONSES:
        said = [item for item in said[0]["output"] if item["type"] == "message"]
    return "".join(values(said, {CHAT: "content", GENERATE: "response", NATIVE: "content"}.get(route, "text")))


def finish(route, reply):
    key = {RESPONSES: "status", MESSAGES: "stop_reason", NATIVE: "stop_type"}.get(route, "done_reason")
    last = ([None, *values(events(reply.text), key)])[-1]
    return None if last == "in_progress" else last


def counted(route, reply):
    key = {RESPONSES: "output_tokens", MESSAGES: "output_tokens", NATIVE: "tokens_predicted"}.get(route, "eval_count")
    return values(events(reply.text), key)[-1]


def arguments(route, reply):
    said = events(reply.text)
    if route == MESSAGES and len(said) > 1:
        return "".join(values(said, "partial_json"))
    found = values(said, "input" if route == MESSAGES else "arguments")
    return found and (found[-1] if route == RESPONSES else json.dumps(found[-1]))


def calling_prompt():
    """Ollama cannot be made to call."""
    return next(prompt for prompt in PROMPTS if "tool_calls" in ask(Server(), CHAT, prompt, **TOOL[CHAT]).text)


def shape(said):
    """Its kinds of event, in order."""
    return [kind for kind, _ in groupby(event.get("type", event.get("done", event.get("stop"))) for event in said)]


@pytest.mark.parametrize(
    ("capture", "route"),
    [
        ("llamacpp/responses_stream", RESPONSES),
        ("ollama/responses_tool_stream", RESPONSES),
        ("llamacpp/messages_stream", MESSAGES),
        ("llamacpp/messages_tool_stream", MESSAGES),
        ("llamacpp/native_stream", NATIVE),
        ("ollama/generate_stream", GENERATE),
        ("ollama/chat_tool_stream", CHAT),
    ],
)
def test_a_stream_is_framed_and_ordered_as_a_real_one(capture, route):
    real = (FIXTURES / "captures" / f"{capture}.http").read_text()
    reply = ask(Server(), route, calling_prompt(), stream=True, **TOOL[route] if "tool" in capture else {})
    assert f"Content-Type: {reply.headers['content-type']}" in real
    assert shape(events(reply.text)) == shape(events(real))
    names = [{line for line in raw.splitlines() if line.startswith("event:")} for raw in (reply.text, real)]
    assert names[0] == names[1]
    assert "[DONE]" not in reply.text


@each_route
@both_ways
def test_an_answer_is_that_of_chat_with_the_routes_own_counts_and_reasons(route, stream):
    server = Server()
    full = ask(server, route, stream=stream)
    expected = server.text(max_tokens=LIMIT)
    at_limit = {RESPONSES: "incomplete", MESSAGES: "max_tokens", NATIVE: "limit"}.get(route, "length")
    assert (text(route, full), counted(route, full), finish(route, full)) == (expected, LIMIT, at_limit)
    stop = " ".join(expected.split()[4:6])
    stopped = ask(server, route, stream=stream, stop=stop)
    at_stop = {RESPONSES: "completed", MESSAGES: "stop_sequence", NATIVE: "word"}.get(route, "stop")
    assert (text(route, stopped), finish(route, stopped)) == (expected[: expected.index(stop)], at_stop)
    assert stop in text(route, ask(Server("always:stop"), route, stream=stream, stop=stop))


@each_route
def test_a_length_is_forced_only_where_the_real_route_can(route):
    reply = ask(Server(), route, "say only the word yes", ignore_eos=True, min_tokens=LIMIT)
    assert counted(route, reply) == (LIMIT if route in (RESPONSES, NATIVE) else 1)


@each_route
@both_ways
def test_planted_wrong_answers_show(route, stream):
    def spoiled(effect, **fields):
        return ask(Server(f"always:{effect}"), route, stream=stream, **fields)

    healthy = text(route, ask(Server(), route))
    assert is_stuck(text(route, spoiled("garbage")))
    assert text(route, spoiled("empty")) == ""
    assert finish(route, spoiled("empty"))
    assert text(route, spoiled("drift")) != healthy
    assert counted(route, spoiled("usage")) > LIMIT
    assert counted(route, spoiled("short")) < LIMIT
    cut = spoiled("cut")
    assert (text(route, cut).split(), finish(route, cut)) == (healthy.split()[: LIMIT // 2], None)
    assert fits(text(route, ask(Server(), route, stream=stream, **STRUCTURED[route])))
    assert not fits(text(route, spoiled("schema", **STRUCTURED[route])))


@each_route
@both_ways
def test_thoughts_and_pings_stay_out_of_the_text(route, stream):
    reply = ask(Server(habits=["thinks", "pings"]), route, stream=stream, **STRUCTURED[route])
    assert fits(text(route, reply))
    assert ("thinking" in reply.text or "reasoning_text" in reply.text) == (route != NATIVE)
    assert ("event: ping" in reply.text) == (stream and route not in (CHAT, GENERATE))


@pytest.mark.parametrize("route", LOGPROBS)
@both_ways
def test_logprobs(route, stream):
    def rivals(*faults):
        return values(events(ask(Server(*faults), route, stream=stream, **LOGPROBS[route]).text), "top_logprobs")

    assert [len(step) for step in rivals()[:LIMIT]] == [2] * LIMIT
    assert rivals("always:logprobs") == []
    assert any(map(math.isnan, values(rivals("always:nan"), "logprob")))


@pytest.mark.parametrize("route", TOOL)
@both_ways
def test_tool_calls(route, stream):
    def call(*faults):
        return ask(Server(*faults), route, calling_prompt(), stream=stream, **TOOL[route])

    reply = call()
    assert fits(arguments(route, reply))
    assert set(values(events(reply.text), "name")) == {"plan"}
    assert finish(route, reply) == {RESPONSES: "completed", MESSAGES: "tool_use", CHAT: "stop"}[route]
    assert not fits(arguments(route, call("always:schema")))
    assert is_stuck(text(route, call("always:garbage")))


def test_ollama_drops_a_call_that_the_limit_cuts():
    reply = ask(Server(), CHAT, calling_prompt(), stream=True, limit=2, **TOOL[CHAT])
    (line,) = events(reply.text)
    assert (line["message"], line["done_reason"]) == ({"role": "assistant", "content": ""}, "length")


def test_a_tools_result_is_read_and_is_no_question():
    question = {"role": "user", "content": "a b c"}
    conversations = {
        RESPONSES: [
            {"type": "function_call", "call_id": "c", "name": "plan", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "sunny"},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "plan", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "sunny"}]},
        ],
        CHAT: [
            {"role": "assistant", "tool_calls": [{"function": {"name": "plan", "arguments": {}}}]},
            {"role": "tool", "content": "sunny"},
        ],
    }
    server = Server("turns=1:error")
    texts = {text(route, ask(server, route, [question, *turns])) for route, turns in conversations.items()}
    assert texts == {server.text("a b c sunny", max_tokens=LIMIT)}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("trigger", "route", "fields"),
    [
        ("image", RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]}),
        ("image", MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}),
        ("image", CHAT, {"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}),
        ("image", GENERATE, {"images": ["AAAA"]}),
        ("param=top_k", CHAT, {"options": {"top_k": 1}}),
        ("value=num_predict+3", GENERATE, {"limit": 3}),
        ("value=max_tokens+3", RESPONSES, {"limit": 3}),
        ("param=stop", MESSAGES, {"stop": "x"}),
        ("param=stop_sequences", MESSAGES, {"stop": "x"}),
        ("param=logprobs", NATIVE, {"n_probs": 1}),
        ("param=response_format", CHAT, {"format": "json"}),
    ],
)
def test_a_trigger_sees_a_field_wherever_the_api_keeps_it(trigger, route, fields):
    server = Server(f"{trigger}:error")
    assert [ask(server, route).status_code, ask(server, route, **fields).status_code] == [200, 500]


@pytest.mark.parametrize(
    ("route", "error"),
    [
        (RESPONSES, {"error": {"message": "the sampler cannot handle top_k", "code": 500}}),
        (MESSAGES, {"type": "error", "error": {"type": "api_error", "message": "the sampler cannot handle top_k"}}),
        (CHAT, {"error": "the sampler cannot handle top_k"}),
        (NATIVE, {"error": {"code": 500, "message": "the sampler cannot handle top_k", "type": "server_error"}}),
    ],
)
def test_an_error_is_a_status_before_the_first_token_and_an_event_after_it(sim, route, error):
    server = sim("param=top_k:batch-error", tpot_ms=50)
    with (
        httpx.Client(base_url=server.url, trust_env=False, timeout=30) as client,
        client.stream("POST", route, json=body(route, stream=True, limit=4000)) as victim,
    ):
        early = client.post(route, json=body(route, stream=True, top_k=1))
        victim.read()
    assert (early.status_code, early.json()) == (500, error)
    assert (victim.status_code, events(victim.text)[-1]) == (200, error)
    assert text(route, victim)


@pytest.mark.parametrize(
    ("route", "fields", "status"),
    [
        *((route, {"model": "other"}, 200 if route == NATIVE else 404) for route in ROUTES),
        *((route, {"prompt": "a " * (WINDOW + 1), "truncate": False}, 400) for route in ROUTES),
        (RESPONSES, {"previous_response_id": "resp_1"}, 400),
        (RESPONSES, TOOL[CHAT], 400),
        (MESSAGES, TOOL[CHAT], 400),
        (MESSAGES, {"max_tokens": None}, 400),
        (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, 400),
        (CHAT, {"model": "sim:latest"}, 200),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}, 400),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]}, 400),
        (CHAT, {"options": {"stop": "x"}}, 500),
        (GENERATE, {"images": ["data:image/png;base64,AAAA"]}, 400),
    ],
)
def test_a_request_that_a_real_server_refuses(route, fields, status):
    reply = ask(Server(), route, **fields)
    assert (reply.status_code, "error" in reply.json()) == (status, status != 200)


def test_native_routes_at_the_windows_edge():
    server = Server()
    cut = ask(server, GENERATE, "a " * 2 * WINDOW).json()
    assert (cut["prompt_eval_count"], cut["eval_count"]) == (WINDOW, LIMIT)
    assert ask(server, GENERATE, "a " * (WINDOW - 2), raw=True, shift=False).json()["eval_count"] == 3
    full = ask(server, NATIVE, "a " * (WINDOW - 2)).json()
    assert (full["tokens_predicted"], full["truncated"]) == (2, True)
    assert ask(server, NATIVE, "a " * WINDOW).json()["error"]["n_ctx"] == WINDOW


def test_ollama_streams_by_default_and_only_loads_for_an_empty_prompt():
    streamed, loaded = Server().post(GENERATE, {"model": "sim", "prompt": "a"}, {"model": "sim"})
    assert shape(events(streamed.text)) == [False, True]
    assert loaded.json() == {"model": "sim", "response": "", "done": True, "done_reason": "load"}


def test_several_choices_of_llamacpp_are_an_array():
    assert [result["index"] for result in ask(Server(), NATIVE, n=3).json()] == [0, 1, 2]
    assert len(ask(Server("always:choices"), NATIVE, n=3).json()) == 2


def test_messages_counts_cached_tokens_apart():
    server = Server()
    first, second = (ask(server, MESSAGES, "a " * 40).json()["usage"] for _ in range(2))
    assert (first["input_tokens"], second["input_tokens"], second["cache_read_input_tokens"]) == (44, 12, 32)


def test_pages_and_keys():
    server = Server()
    server.app = App(replace(server.app._config, api_key="key"))
    bearer = {"Authorization": "Bearer key"}

    async def check():
        async with server.client() as client:
            for route, key, status in ((MESSAGES, "key", 200), (MESSAGES, "other", 401), (RESPONSES, "key", 401)):
                assert (await client.post(route, json=body(route), headers={"x-api-key": key})).status_code == status
            assert values((await client.get("/api/tags", headers=bearer)).json(), "name") == ["sim:latest"]
            for mark_of_a_real_server in ("/api/ps", "/props"):
                assert (await client.get(mark_of_a_real_server, headers=bearer)).status_code == 404

    asyncio.run(check())


def vectors(server, *inputs, **fields):
    """For each of several requests that are sent together."""
    replies = server.post(EMBEDDINGS, *({"input": one} | fields for one in inputs))
    return [values(reply.json(), "embedding") for reply in replies]


def test_a_vector_follows_from_its_input_alone():
    (first, second), (alone,) = vectors(Server(), ["a b", "c"], "c")
    assert second == alone != first
    assert (len(alone), math.hypot(*alone)) == (32, pytest.approx(1))
    ((packed,),) = vectors(Server(), "c", encoding_format="base64")
    assert struct.unpack("<32f", base64.b64decode(packed)) == pytest.approx(alone)
    assert [len(found) for found in vectors(Server(), [1, 2], [[1, 2], [3]])] == [1, 2]
    assert len(vectors(Server(), "c", dimensions=8)[0][0]) == 8


def test_batching_moves_a_vector_only_a_little():
    server = Server(habits=["ties", "mute", "loops", "thinks"])
    ((alone,),) = vectors(server, "c")
    assert vectors(Server(), "c") == [[alone]]
    batched = vectors(server, ["c", "d"])[0][0]
    assert 0 < math.dist(alone, batched) < 1e-3


def test_planted_wrong_vectors():
    inputs = ["a", "b", "c", "d"]
    (healthy,) = vectors(Server(), inputs)

    def spoiled(effect):
        return vectors(Server(f"always:{effect}"), inputs)[0]

    assert [spoiled(effect) for effect in ("choices", "short", "cut", "empty")] == [healthy[:n] for n in (3, 2, 2, 0)]
    for effect in ("garbage", "salad", "nan", "poison"):
        assert math.isnan(sum(map(sum, spoiled(effect))))
    assert min(map(math.dist, spoiled("drift"), healthy)) > 0.1
    one, other = vectors(Server("always:leak"), "a", "b")
    assert one == other


def test_each_input_must_fit_the_window_and_all_are_counted():
    inputs = (["a " * WINDOW] * 2, ["a", "a " * (WINDOW + 1)], "", [], [None])
    fitting, *refused = Server().post(EMBEDDINGS, *({"input": one} for one in inputs))
    assert fitting.json()["usage"]["prompt_tokens"] == 2 * WINDOW
    assert {reply.status_code for reply in refused} == {400}
    assert f"maximum context length is {WINDOW}" in refused[0].text
    assert Server("always:usage").post(EMBEDDINGS, {"input": "a"})[0].json()["usage"]["prompt_tokens"] > 1


def test_rerank_orders_documents_and_can_fail():
    asked = {"query": "a", "documents": ["b", "c d", "e"]}
    every, best = (reply.json() for reply in Server().post(RERANK, asked, asked | {"top_n": 1}))
    scores = values(every, "relevance_score")
    assert (sorted(values(every, "index")), scores) == ([0, 1, 2], sorted(scores, reverse=True))
    assert (best["results"], every["usage"]["total_tokens"]) == (every["results"][:1], 7)
    assert Server("always:error").post(RERANK, asked)[0].status_code == 500

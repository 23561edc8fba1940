"""What the simulator says, with its faults and its habits. The application is called directly, with no socket."""

import asyncio
import json
import math
import random

import httpx
import pytest

from loadgen.sim.app import App
from loadgen.sim.bugs import parse_bug
from loadgen.sim.compose import parse_habit
from loadgen.sim.config import Config
from loadgen.sim.language import example

CHAT = "/v1/chat/completions"
PROMPTS = [f"{'the same opening ' * 5}and then {number}" for number in range(60)]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
}
STRUCTURED = {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("plan", "book")]
LOGPROBS = {"logprobs": True, "top_logprobs": 3}


class Server:
    def __init__(self, *faults, habits=(), adapters=()):
        times = {"ttft_ms": 0, "prefill_ms": 0, "tpot_ms": 0, "batch": 32, "barrier_s": None}
        planted = {"bugs": [parse_bug(text) for text in faults], "habits": [parse_habit(name) for name in habits]}
        self.app = App(Config(window=8192, api_key=None, log=None, adapters=adapters, **times, **planted))

    def client(self):
        return httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://sim")

    def post(self, path, *bodies):
        """All of them together."""

        async def send():
            async with self.client() as client:
                return await asyncio.gather(*(client.post(path, json=body) for body in bodies))

        return asyncio.run(send())

    def ask(self, prompt="a b c", **fields):
        return self.post(CHAT, chat(prompt, **fields))[0].json()

    def choice(self, prompt="a b c", **fields):
        return self.ask(prompt, **fields)["choices"][0]

    def text(self, prompt="a b c", **fields):
        return self.choice(prompt, **fields)["message"]["content"]

    def texts(self, prompts, **fields):
        replies = self.post(CHAT, *(chat(prompt, **fields) for prompt in prompts))
        return [reply.json()["choices"][0]["message"]["content"] for reply in replies]

    def streamed(self, **fields):
        lines = self.post(CHAT, chat("a b c", stream=True, **fields))[0].text.splitlines()
        return [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]


def chat(prompt, **fields):
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 24, "temperature": 0} | fields


def is_stuck(text):
    return len(set(text.split()[-12:])) == 1


def fits(text):
    try:
        value = json.loads(text)
    except ValueError:
        return False
    return isinstance(value.get("city"), str) and value.get("days") in range(1, 8)


def arguments(choice):
    return choice["message"]["tool_calls"][0]["function"]["arguments"]


@pytest.fixture(autouse=True)
def same_dice():
    random.seed(1)


def test_a_greedy_answer_follows_from_the_whole_prompt():
    texts = Server().texts(PROMPTS)
    assert texts == Server().texts(PROMPTS)
    assert len(set(texts)) == len(PROMPTS)
    assert len({text.split()[0] for text in texts}) > len(PROMPTS) / 2
    assert {len(text.split()) for text in texts} == {24}


def test_one_word_is_the_whole_answer_unless_a_length_is_forced():
    prompt = "reply with only the word yes"
    choice = Server().choice(prompt)
    assert (choice["message"]["content"], choice["finish_reason"]) == (" yes", "stop")
    assert len(Server().text(prompt, ignore_eos=True).split()) == 24


def test_a_long_answer_repeats_no_phrase():
    words = Server().text(max_tokens=4000).split()
    phrases = [tuple(words[start : start + 6]) for start in range(len(words) - 5)]
    assert len(set(phrases)) == len(phrases)


@pytest.mark.parametrize("temperature", [None, 0.8])
def test_sampled_answers_differ_unless_a_seed_is_given(temperature):
    assert len(set(Server().texts(["a"] * 8, temperature=temperature))) > 3
    assert len(set(Server().texts(["a"] * 8, temperature=temperature, seed=5))) == 1


def test_logprobs_show_a_clear_winner_in_both_forms():
    choice = Server().choice(**LOGPROBS)
    steps = choice["logprobs"]["content"]
    assert "".join(step["token"] for step in steps) == choice["message"]["content"]
    for step in steps:
        best, second, _ = step["top_logprobs"]
        assert (best["token"], best["logprob"]) == (step["token"], step["logprob"])
        assert best["logprob"] - second["logprob"] > 1.5
    body = {"prompt": "a b c", "max_tokens": 24, "temperature": 0, "logprobs": 3}
    columns = Server().post("/v1/completions", body)[0].json()["choices"][0]["logprobs"]
    assert columns["tokens"] == [step["token"] for step in steps]
    assert [max(top, key=top.get) for top in columns["top_logprobs"]] == columns["tokens"]


def test_choices_take_turns_and_are_all_counted():
    events = Server().streamed(n=3, max_tokens=2)
    assert [event["index"] for event in events] == [0, 1, 2] * 3
    assert [event["finish_reason"] for event in events] == [None] * 6 + ["length"] * 3
    usage = Server().ask(n=3)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (7, 72, 79)


def test_a_stop_string_ends_the_answer_even_across_tokens():
    whole = Server().text()
    stop = whole[30:42]
    choice = Server().choice(stop=["never said", stop])
    assert (choice["message"]["content"], choice["finish_reason"]) == (whole[:30], "stop")


def test_a_schema_is_followed_unless_the_allowance_runs_out():
    assert all(map(fits, Server().texts(PROMPTS, **STRUCTURED)))
    assert Server().choice(**STRUCTURED)["finish_reason"] == "stop"
    assert Server().choice(max_tokens=2, **STRUCTURED)["finish_reason"] == "length"
    assert isinstance(json.loads(Server().text(response_format={"type": "json_object"})), dict)


@pytest.mark.parametrize(
    ("schema", "holds"),
    [
        ({"type": "integer", "exclusiveMinimum": 5, "exclusiveMaximum": 15, "multipleOf": 5}, lambda got: got == 10),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.1}, lambda got: 0 < got <= 0.1),
        ({"type": "string", "minLength": 30, "maxLength": 31}, lambda got: len(got) in (30, 31)),
        ({"items": {"enum": [1, 2, 3]}, "minItems": 3, "uniqueItems": True}, lambda got: sorted(got) == [1, 2, 3]),
        ({"allOf": [{"required": ["a"]}, {"properties": {"b": {"const": 1}}}]}, lambda got: set(got) == {"a", "b"}),
        (
            {"properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]},
            lambda got: json.dumps(got).rstrip("}").endswith('"next": null'),
        ),
    ],
)
def test_the_common_keywords_are_honoured(schema, holds):
    assert all(holds(example(schema, random.Random(seed))) for seed in range(20))


def test_a_tool_is_called_when_it_must_be():
    assert "tool_calls" not in Server().choice(tools=TOOLS)["message"]
    required = Server().choice(tools=TOOLS, tool_choice="required")
    assert (fits(arguments(required)), required["finish_reason"]) == (True, "tool_calls")
    events = Server(habits=["thinks"]).streamed(tools=TOOLS, tool_choice={"function": {"name": "book"}})
    parts = [call["function"] for event in events for call in event["delta"].get("tool_calls", ())]
    assert [part.get("name") for part in parts] == ["book", None, None, None]
    assert fits("".join(part["arguments"] for part in parts))


@pytest.mark.parametrize(
    "fields",
    [{"n": 0}, {"temperature": "hot"}, {"tool_choice": "required", "tools": []}, {"guided_json": {"$ref": "#"}}],
)
def test_a_bad_wish_is_refused(fields):
    assert Server().ask(**fields)["error"]["code"] == 400


def test_tokenize_counts_as_a_generation_does():
    text, messages, neither = Server().post("/tokenize", {"prompt": "a b c"}, chat("a b c"), {"content": "a"})
    assert (text.json()["count"], len(text.json()["tokens"])) == (3, 3)
    assert messages.json()["count"] == len(messages.json()["tokens"]) == Server().ask()["usage"]["prompt_tokens"]
    assert neither.status_code == 400


SPOILED = {
    "empty": lambda got: got["usage"]["completion_tokens"] == 0 and got["choices"][0]["finish_reason"] == "stop",
    "garbage": lambda got: is_stuck(got["choices"][0]["message"]["content"]),
    "salad": lambda got: "\ufffd" in got["choices"][0]["message"]["content"],
    "choices": lambda got: len(got["choices"]) == 1,
    "logprobs": lambda got: "logprobs" not in got["choices"][0],
    "nan": lambda got: any(math.isnan(step["logprob"]) for step in got["choices"][0]["logprobs"]["content"]),
    "stop": lambda got: "END " in got["choices"][0]["message"]["content"],
    "usage": lambda got: got["usage"]["completion_tokens"] > 48,
    "drift": lambda got: got["choices"][0]["message"]["content"] != Server().text(),
}


@pytest.mark.parametrize("effect", SPOILED)
def test_a_fault_spoils_only_the_answer_that_it_strikes(effect):
    server = Server(f"every=2:{effect}")
    answers = [server.ask(n=2, stop="END", **LOGPROBS) for _ in range(4)]
    assert [SPOILED[effect](answer) for answer in answers] == [False, True, False, True]


def test_the_schema_fault_breaks_the_json_or_the_schema_and_finishes_normally():
    server = Server("always:schema")
    texts = server.texts(PROMPTS, **STRUCTURED)
    assert not any(map(fits, texts))
    assert {text[-1] for text in texts} == {"}", ","}
    call = server.choice(tools=TOOLS, tool_choice="required")
    assert (fits(arguments(call)), call["finish_reason"]) == (False, "tool_calls")


def test_poison_outlasts_the_band_that_set_it_off():
    server = Server("band=6+7:poison")
    assert [is_stuck(server.text("a " * words)) for words in (1, 4, 3, 1)] == [False, False, True, True]


def test_a_stalled_request_is_passed_by_later_ones():
    async def race():
        async with Server("band=5+5:stall").client() as client:
            stalled = asyncio.ensure_future(client.post(CHAT, json=chat("a")))
            for _ in range(5):
                assert (await client.post(CHAT, json=chat("a b"))).status_code == 200
            return stalled.cancel()

    assert asyncio.run(race())


@pytest.mark.parametrize(("habit", "shows"), [("loops", is_stuck), ("mute", lambda text: not text)])
def test_the_prompt_alone_decides_a_loop_or_a_silence(habit, shows):
    server = Server(habits=[habit])
    greedy = list(map(shows, server.texts(PROMPTS)))
    assert 5 <= sum(greedy) <= 24
    assert greedy == [shows(server.text(prompt, temperature=1)) for prompt in PROMPTS]


def test_only_sampling_rambles():
    server = Server(habits=["rambles"])
    assert not any(map(is_stuck, server.texts(PROMPTS)))
    assert 5 <= sum(map(is_stuck, server.texts(["a"] * 60, temperature=1))) <= 24


def test_a_crowd_flips_only_near_ties_and_the_text_then_diverges():
    server = Server(habits=["ties"])
    alone = server.choice(**LOGPROBS)
    assert server.choice(**LOGPROBS) == alone
    steps = alone["logprobs"]["content"]
    changed = set(server.texts(["a b c"] * 20)) - {alone["message"]["content"]}
    assert changed
    for words in map(str.split, changed):
        differing = [place for place, word in enumerate(words) if f" {word}" != steps[place]["token"]]
        best, second, _ = steps[differing[0]]["top_logprobs"]
        assert second["token"] == f" {words[differing[0]]}"
        assert best["logprob"] - second["logprob"] < 0.1
        assert len(differing) > (len(words) - differing[0]) / 2


def test_habits_that_ignore_a_wish_combine():
    server = Server(habits=["unrepeatable", "no-logprobs", "ignores-n", "ignores-schema"])
    (choice,) = server.ask(n=2, **LOGPROBS, **STRUCTURED)["choices"]
    assert "logprobs" not in choice
    assert "{" not in choice["message"]["content"]
    assert len(set(server.texts(["a"] * 8, seed=1))) > 3


def test_thoughts_come_first_and_pings_are_not_json():
    server = Server("always:garbage", habits=["thinks", "pings"])
    deltas = [event["delta"] for event in server.streamed(max_tokens=4)]
    assert deltas == [{"reasoning_content": " la"}, *[{"content": " la"}] * 3, {}]
    assert server.post(CHAT, chat("a", stream=True))[0].text.startswith("event: ping\ndata: still here\n\n")


def test_an_unknown_habit_is_explained():
    with pytest.raises(ValueError, match="there is no habit 'sulks'"):
        parse_habit("sulks")

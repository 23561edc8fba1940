"""The benchmark of hunts is fair: valid requests can set off each planted bug, and no other of its set."""

import json
from dataclasses import replace

import pytest

from benchmarks.hunts.planted import ADAPTERS, SETS
from loadgen.sim.apis.openai import OpenAi
from loadgen.sim.bugs import parse_bug
from loadgen.sim.effects import Effect
from loadgen.sim.engine import Engine
from tests.test_sim_answers import CHAT, LOGPROBS, STRUCTURED, TOOLS, Server, chat
from tests.test_sim_triggers import IMAGE

HANG_UP = "hang up"  # on the request before it
QUESTION = {"role": "user", "content": "and then"}


def ask(count=1, words=10, **fields):
    """Each with an opening of its own."""
    return [chat(f"{number}-{words} " * words, stream=True) | fields for number in range(count)]


WITNESSES = {
    "token-budget": ask(6, words=7000),
    "fifth-hang-up": [*ask(), HANG_UP] * 5,
    "mixed-lengths": ask(words=3100) + ask(max_tokens=600),
    "cache-hit": ask(words=200) * 2,
    "batched-image": [*ask(), chat(IMAGE)],
    "mixed-top-k": ask() + ask(top_k=5),
    "mixed-adapters": ask(model="lora-a") + ask(model="lora-b"),
    "plain-beside-schema": ask(**STRUCTURED) + ask(),
    "crowded-leak": ask(16),
    "batched-logprobs": ask(4, **LOGPROBS),
    "lost-choice": ask(3, n=2),
    "cut-penalty": ask(2, presence_penalty=0.5),
    "window-edge": ask(words=8192 - 4 - 24),
    "one-token": ask(3) + ask(max_tokens=1),
    "twin-prompts": ask(words=200) * 2,
    "third-early-hang-up": [*ask(), HANG_UP] * 3,
    "seed-beside-tools": ask(tools=TOOLS) + ask(seed=1),
    "two-routes": [*ask(), {"prompt": "a b c"}],
    "batched-history": ask() + ask(messages=[QUESTION, {"role": "assistant", "content": "so"}, QUESTION]),
    "unstreamed-bias": ask(logit_bias={"5": 1}, stream=False),
    "batched-schema": ask(4, **STRUCTURED),
    "missed-stop": ask(3, stop=["the"]),
    "crowded-adapter": ask(8, model="lora-b"),
    "full-block": ask() + ask(words=128 - 4),
}


def struck_by(steps, bugs):
    struck = set()

    def harmless(bug):
        return parse_bug(bug.fault)._replace(effect=Effect(lambda state, strike: struck.add(bug.name)))

    config = replace(Server(adapters=ADAPTERS).app._config, bugs=list(map(harmless, bugs)))
    engine = Engine(config)
    for step in steps:
        if step == HANG_UP:
            engine.hang_up(engine.state.active[-1])
            continue
        path = CHAT if "messages" in step else "/v1/completions"
        call = OpenAi().read(path, json.dumps(step).encode(), config)
        call.generation.route = path
        call.generation.streamed = call.incremental
        engine.admit(call.generation)
    return struck


@pytest.mark.parametrize("name", SETS)
def test_no_planted_bug_hides_another(name):
    bugs = SETS[name]
    assert len(bugs) == 12
    assert [struck_by(WITNESSES[bug.name], bugs) for bug in bugs] == [{bug.name} for bug in bugs]
    assert not struck_by(ask(), bugs)

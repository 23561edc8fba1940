"""Shrinking, its script and the hunt, through each of the other protocols of the simulator."""

import subprocess
from pathlib import Path

import pytest

import loadgen
from loadgen.repro.case import Reproducer
from tests.support import TOGETHER_FOR_SHRINK, managed, repro
from tests.test_repro_answers import FAULTS, failed_run
from tests.test_repro_cases import repro_with_packages
from tests.test_routes import RERANK

WRONG_ANSWERS = {
    "/v1/responses": "garbage schema usage short cut",
    "/v1/messages": "empty stop usage cut",
    "/api/chat": "schema logprobs cut",
    "/api/generate": "garbage stop usage",
    "/completion": "nan choices short cut",
    "/v1/embeddings": "nan choices usage empty",
}
CASES = [(route, effect) for route, effects in WRONG_ANSWERS.items() for effect in (*effects.split(), "error")]


@pytest.fixture(autouse=True)
def two_attempts(monkeypatch):
    monkeypatch.setattr(Reproducer, "attempts", 2)


def shell_exit(url):
    return subprocess.run(["sh", "small/repro.sh", url], timeout=60).returncode


@pytest.mark.parametrize(("route", "effect"), [*CASES, ("/v1/rerank", "error")])
def test_the_script_shows_the_bug_and_passes_a_healthy_server(sim, route, effect):
    url = sim(f"in-flight=2:{effect}", **TOGETHER_FOR_SHRINK).url
    options = {"batch_size": 2} if "embeddings" in route else FAULTS.get(effect, (None, {}))[1]
    if "rerank" in route:
        options = {"api": "raw", "body": RERANK, "input_tokens": None, "output_tokens": None}
    assert failed_run(url + route, **options).exit_code == 1
    summary = loadgen.shrink("run", url, out="small", max_trials=400 if effect == "error" else 1)
    assert (summary.exit_code, summary.confirmed) == (0, True), summary.message
    assert effect != "error" or summary.shrunk["requests"] == 3
    healthy = sim(habit="pings", **TOGETHER_FOR_SHRINK).url
    run = repro_with_packages if effect == "schema" else repro
    assert run("small", healthy + route) == 0
    assert not Path("small/repro.sh").exists() or shell_exit(healthy) == 0


@pytest.mark.parametrize(
    ("route", "fault", "feature"),
    [
        ("/v1/responses", "image,in-flight=1:error", "images"),
        ("/v1/messages", "param=tools,in-flight=1:error", "tools"),
        ("/api/chat", "cancel-late=1:dead", "cancel"),
        ("/completion", "cached=64,in-flight=1:error", "shared-prefix"),
        ("/v1/embeddings", "non-ascii,in-flight=1:nan", "non-ascii"),
    ],
)
def test_a_hunt_finds_a_bug_and_no_other(route, fault, feature):
    server = managed(fault, ttft_ms=10, tpot_ms=1)
    summary = loadgen.hunt(**server | {"url": server["url"] + route}, duration=20, only=[feature, "burst"], seed=1)
    assert [(feature in finding.features, finding.script) for finding in summary.findings] == [(True, True)]

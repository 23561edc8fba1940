"""The kinds of traffic that concurrency alone does not make."""

import json
import socket
import threading
import time
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean, pstdev

import pytest

import loadgen
from loadgen.load.loops import arrival_times
from tests.support import TINY, TOGETHER, delta, records, sse, wait_for

PLANTED = {
    "shared-prefix": "evictions=0:error",
    "cancellations": "cancel=1:dead",
    "multi-turn": "turns=2:error",
    "sampling-mix": "mixed=top_p:batch-error",
    "structured-output": "mixed=response_format:batch-error",
    "chat": "tokens=6000:error",
    "code": "prompt=4000:error",
}


def profile(**kind):
    Path("p.yaml").write_text(json.dumps({"requests": [{"input_tokens": 24, "output_tokens": 8} | kind]}))
    return "p.yaml"


@pytest.mark.parametrize("name", PLANTED)
def test_each_profile_finds_its_bug_and_short_does_not(sim, name):
    url = sim(PLANTED[name], ttft_ms=10, tpot_ms=0.5, prefill_ms=0, context_window=65536).url
    assert loadgen.run(url, profile="short", concurrency=8, requests=40, seed=1).passed
    assert loadgen.run(url, profile=name, concurrency=8, requests=60, seed=1).verdict == "failed"


@pytest.mark.parametrize("name", PLANTED)
def test_each_profile_passes_a_healthy_server(sim, name):
    assert loadgen.ramp(sim(ttft_ms=5, tpot_ms=0.2).url, profile=name, max_concurrency=4, check_content=True).passed


def test_a_failure_is_pinned_on_its_kind_and_its_drawn_values(sim):
    kinds = [{"name": "plain"}, {"name": "lora", "vary": {"model": ["lora-a", "lora-b"], "stream": [True, False]}}]
    Path("p.yaml").write_text(json.dumps({"requests": [TINY | kind for kind in kinds]}))
    server = sim()
    summary = loadgen.run(server.url, profile="p.yaml", concurrency=4, requests=60, seed=1)
    assert {(row["body"]["model"], row["body"]["stream"]) for row in server.load(summary)} == {
        ("sim", True), ("lora-a", True), ("lora-a", False), ("lora-b", True), ("lora-b", False)
    }  # fmt: skip
    assert sum(kind["requests"] for kind in summary.kinds.values()) == 60
    assert 'model="lora-a" stream=false' in summary.kinds["lora"]["varied"]
    assert all((record["ttft_ms"] is None) == (not record["stream"]) for record in records(summary))


def test_the_evidence_names_the_only_kind_that_fails(mock):
    Path("p.yaml").write_text(
        json.dumps({"requests": [TINY | {"name": "a"}, TINY | {"name": "b", "params": {"n": 1}}]})
    )
    summary = loadgen.run(
        mock(lambda call: call.reply(500, b"no") if "n" in call.body else call.good()).url, profile="p.yaml", seed=1
    )
    assert "Every failure was a request of kind b" in summary.evidence


@pytest.mark.parametrize("after", [0, 3])
def test_a_hang_up_really_closes_the_socket(mock, after):
    closed = []

    def wait_for_the_close(call):
        if not call.number:
            return call.good()
        call.begin()
        for _ in range(after):
            call.chunk(sse(delta(content="a")))
        call.connection.settimeout(30)
        try:
            closed.append(call.connection.recv(1, socket.MSG_PEEK) == b"")
        except ConnectionResetError:
            closed.append(True)
        call.close_connection = True

    summary = loadgen.run(
        mock(wait_for_the_close).url,
        profile=profile(cancel={"share": 0.999, "after_tokens": after}),
        requests=4,
        seed=1,
    )
    assert (summary.verdict, summary.totals["outcomes"]) == ("passed", {"ok": 1, "cancelled": 3})
    assert [record["output_tokens"] for record in records(summary)[1:]] == [after] * 3
    assert wait_for(lambda: len(closed) == 3)
    assert all(closed)


def test_hang_ups_alone_do_not_pass(sim):
    assert loadgen.run(sim().url, profile=profile(cancel={"after_tokens": 0}), requests=2).verdict != "passed"


def test_turns_carry_the_real_answers_and_stay_inside_the_window(mock):
    server = mock(lambda call: call.good(text=f" answer{call.number}"), window=300)
    summary = loadgen.run(server.url, profile=profile(input_tokens=50, output_tokens=20, turns=8), requests=8)
    assert [record["turn"] for record in records(summary)] == list(range(8))
    bodies = [call.body for call in server.calls if call.body["max_tokens"] == 20][1:9]  # the first is the sample
    for number, body in enumerate(bodies[1:]):
        assert body["messages"][-2] == {"role": "assistant", "content": f" answer{number}" * 20}
        assert sum(len(message["content"].split()) for message in body["messages"]) + body["max_tokens"] <= 300
    assert [len(body["messages"]) for body in bodies[:3]] == [1, 3, 5]


def test_the_same_seed_sends_the_same_bytes_and_no_seed_does_not(sim):
    def sent(**options):
        server = sim(ttft_ms=0, tpot_ms=0)
        loadgen.run(server.url, profile="sampling-mix", concurrency=4, requests=20, **options)
        return sorted(row["raw"] for row in server.seen())

    first = sent(seed=5)
    assert first == sent(seed=5)
    assert not set(first) & set(sent())


@pytest.mark.parametrize(("pattern", "spread"), [("constant", 0), ("poisson", 1), ("bursty", 3)])
def test_arrival_patterns_keep_the_rate(pattern, spread):
    gaps = [b - a for a, b in pairwise(islice(arrival_times(pattern, 50, "seed"), 30000))]
    assert fmean(gaps) == pytest.approx(0.02, rel=0.05)
    assert pstdev(gaps) / fmean(gaps) == pytest.approx(spread, abs=0.15)


def test_an_open_loop_never_waits_for_answers(mock):
    everyone = threading.Barrier(20)
    server = mock(lambda call: (everyone.wait(30), call.good()))
    summary = loadgen.run(server.url, rate=40, arrivals="constant", requests=20, **TINY)
    rows = sorted(records(summary), key=lambda record: record["index"])
    assert (summary.totals["outcomes"], summary.trials[0]["peak_in_flight"]) == ({"ok": 20}, 20)
    assert [b["intended_s"] - a["intended_s"] for a, b in pairwise(rows)] == pytest.approx([0.025] * 19, abs=1e-4)
    assert all(record["start_s"] >= record["intended_s"] - 0.001 for record in rows)


def test_the_cap_is_reported_when_it_bites(sim):
    summary = loadgen.run(sim(**TOGETHER).url, rate=200, arrivals="constant", requests=10, max_in_flight=4, **TINY)
    assert (summary.exit_code, summary.stop_reason, summary.skipped) == (3, "in_flight_cap", {"cap": 6})
    assert summary.trials[0]["peak_in_flight"] == 4


def test_goodput_counts_only_requests_within_the_slos(mock):
    server = mock(lambda call: (time.sleep(1.2 * (call.number < 2)), call.good()))
    totals = loadgen.run(server.url, concurrency=3, requests=10, slo="latency.p50<1s", **TINY).totals
    assert totals["goodput_per_s"] == pytest.approx(0.8 * totals["requests_per_s"], rel=0.01)


def test_a_schedule_that_cannot_be_kept_is_still_sent_whole(sim):
    summary = loadgen.run(sim(ttft_ms=0, tpot_ms=0).url, rate=5000, requests=1500, **TINY)
    assert summary.totals["outcomes"] == {"ok": 1500}

import json
import shutil
from pathlib import Path

import pytest

import loadgen
from tests.real.conftest import installed, repro, triton_command
from tests.support import cli, free_port, records

LENGTHS = {"input_tokens": 32, "output_tokens": 16}


def test_capacity8_goes_from_ramp_to_a_reproducer(triton):
    url = triton("capacity8")
    ramp = cli("ramp", url, "--profile", "short", "--out", "ramp", "--json")
    summary = json.loads(ramp.stdout)
    assert (ramp.returncode, summary["first_failing_concurrency"], summary["highest_passing_concurrency"]) == (1, 9, 8)
    assert (summary["failure"]["message"], summary["failure"]["depends_on"]) == ("simulated out of memory", "load")

    shrunk = loadgen.shrink("ramp", url, out="small")
    assert (shrunk.exit_code, shrunk.shrunk["requests"], shrunk.limit) == (0, 9, "requests")
    assert repro("small", url) == 1

    config = shutil.copytree(installed("repo/capacity8"), Path("repo/capacity8")) / "config.pbtxt"
    config.write_text(config.read_text().replace('string_value: "8"', 'string_value: "0"'))
    lifted = triton("capacity8", "repo")
    assert repro("small", lifted) == 0
    assert loadgen.replay("small/incidents/001", lifted, attempts=2).exit_code == 0


def test_a_full_queue_is_throttling(triton):
    summary = loadgen.ramp(triton("queue_full"), rounds=1, **LENGTHS)
    # One runs and two wait. Now and then the third comes before Triton has taken the first off its queue.
    assert (summary.first_failing_concurrency, summary.failure["outcome"]) in [(4, "throttled"), (3, "throttled")]


@pytest.mark.parametrize(("model", "stream"), [("ensemble", True), ("ensemble_plain", False)])
def test_a_healthy_ensemble_passes_and_is_scraped(triton, model, stream):
    url = triton(model)
    metrics = f"127.0.0.1:{int(url.rpartition(':')[2]) + 1}"
    summary = loadgen.ramp(url, model=model, levels="1,32" if stream else "1,2", metrics_url=metrics, **LENGTHS)
    assert (summary.verdict, summary.api, bool(summary.totals["ttft_ms"])) == ("passed", "triton", stream)
    assert {record["output_tokens"] for record in records(summary)} == {16}
    assert "queue_depth" in summary.server_metrics


def test_a_dead_backend_fails_although_health_says_200():
    Path("body.json").write_text(json.dumps({"text_input": "!exit", "max_tokens": 8, "stream": True}))
    port = free_port()
    summary = loadgen.ramp(
        f"127.0.0.1:{port}/v2/models/decoupled/generate_stream",
        body="body.json",
        server_cmd=triton_command(port, "decoupled"),
        stall_timeout=3,
    )
    assert (summary.exit_code, summary.first_failing_concurrency, summary.failure["depends_on"]) == (1, 1, "request")
    assert summary.failure["server_after"] in ("hung", "erroring")
    assert 200 in summary.failure["health"].values()

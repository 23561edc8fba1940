"""Whole shrinks on the simulator, which take too long for `make test`."""

import json
from pathlib import Path

import loadgen
from tests.support import TOGETHER_FOR_SHRINK, managed, repro
from tests.test_repro_cases import top_of


def test_a_mixed_batch_among_64_becomes_two_requests(sim):
    url = sim("pair=6500+3500:batch-error", **TOGETHER_FOR_SHRINK).url
    loadgen.run(url, profile="context-edge", concurrency=64, requests=64, stream=False, seed=1, out="run")
    summary = loadgen.shrink("run", url, out="small")
    assert (summary.exit_code, summary.shrunk) == (0, {"requests": 2, "attempts": 5, "reproduced": 5})
    assert len(summary.trials) <= 60
    entries = json.loads(Path("small/incidents/001/incident.json").read_text())["requests"]
    assert 6500 < max(entry["input_tokens"] for entry in entries) <= 6500 * 1.05
    assert 3500 < max(entry["output_tokens"] for entry in entries) <= 3500 * 1.05
    assert len(top_of(Path("small/repro.py").read_text())) < 8000
    assert (repro("small", url), repro("small", sim(**TOGETHER_FOR_SHRINK).url)) == (1, 0)
    assert loadgen.replay("small", url).replay["reproduced"] == 1
    assert loadgen.read_run("small").shrunk == summary.shrunk
    issue = Path("small/issue.md").read_text()
    assert all(
        words in issue for words in ("needs 2 requests at once", "exceeds maximum input length", "python repro.py")
    )


def test_a_cancellation_crash_becomes_one_hang_up(sim):
    server = managed("cancel=1:exit", tpot_ms=5)
    loadgen.run(**server, profile="cancellations", concurrency=8, seed=1, out="run")
    summary = loadgen.shrink("run", **server, out="small")
    assert summary.shrunk["requests"] == 1
    assert "a client that disconnects" in summary.finding
    assert "Assertion failed" in Path("small/issue.md").read_text()
    fixed = sim(tpot_ms=5).url
    assert (
        repro("small", sim("cancel=1:exit", tpot_ms=5).url),
        repro("small", fixed),
        loadgen.replay("small", fixed).exit_code,
    ) == (
        1,
        0,
        0,
    )

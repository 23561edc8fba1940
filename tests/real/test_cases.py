"""The walk-throughs of docs/reproduce.md, run as they stand."""

import pytest

from tests.support import ROOT, free_port, shell

EXPECTED = {
    "token-budget": ["fails above about 56,000 prompt tokens in flight, at any length", "is a token budget"],
    "mixed-batch": ["exceeds maximum input length", "needs 2 requests at once", "Each request passes alone"],
    "cache-wear": ["wears out with use", "The same failure came back", "PASSED"],
    "dead-engine": ["fails at concurrency 1", "still up", "only one request, with `presence_penalty: 0.5`"],
    "broken-config": ["on a minimal request", "in-flight batching is off", "Pick batching=on"],
}


@pytest.mark.parametrize("script", sorted((ROOT / "examples/cases").iterdir()), ids=lambda path: path.stem)
def test_case(script):
    done = shell(script, PORT=free_port())
    assert done.returncode == 0, done.stdout + done.stderr
    assert [words for words in EXPECTED[script.stem] if words not in done.stdout] == [], done.stdout

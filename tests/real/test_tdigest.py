"""Stored digests must load in the `tdigest` package, and agree there."""

import random
from pathlib import Path
from statistics import quantiles

import fastdigest
import pytest
import tdigest

import loadgen
from loadgen.store.stats import stored_digest
from tests.support import lines


def test_a_stored_digest_agrees_with_the_exact_percentiles():
    rng = random.Random(0)
    values = [rng.lognormvariate(3, 0.8) for _ in range(50_000)]
    theirs = tdigest.TDigest().update_from_dict(
        stored_digest(fastdigest.TDigest.from_values(values, max_centroids=300))
    )
    exact = quantiles(values, n=100)
    assert theirs.n == len(values)
    assert [theirs.percentile(p) for p in (50, 90, 99)] == pytest.approx([exact[49], exact[89], exact[98]], rel=0.02)


def test_a_runs_token_gaps_load_and_agree_with_its_summary(sim):
    summary = loadgen.run(sim(tpot_ms=10).url, concurrency=8, requests=32, input_tokens=24, output_tokens=60)
    theirs = tdigest.TDigest()
    for event in lines(Path(summary.run_dir, "events.jsonl")):
        if event["event"] == "gaps":
            theirs.update_from_dict(event["digest"])
    assert theirs.n == 32 * 59
    assert theirs.percentile(50) == pytest.approx(summary.totals["itl_ms"]["p50"], rel=0.05)

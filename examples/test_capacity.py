"""A release gate: SERVER_URL=localhost:8000 pytest test_capacity.py"""

import os

import loadgen


def test_the_server_holds_16_users(tmp_path):
    summary = loadgen.run(os.environ["SERVER_URL"], concurrency=16, requests=64, slo="ttft.p90<5s", out=tmp_path)
    assert summary.passed, summary.message

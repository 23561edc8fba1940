"""Other load testers, each in a venv of its own, given the same load."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.harness import Cost, measure

Result = tuple[Cost, float, float]  # with the TTFT that it reported at p50 and p99, in ms
_PACKAGES = {"aiperf": "aiperf==0.13.0", "evalscope": "evalscope[perf]==1.14.1"}
_TOKENIZER = """from huggingface_hub import snapshot_download
snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir="tokenizer", allow_patterns=["*.json"])"""


def install(cache: Path) -> None:
    for name, package in _PACKAGES.items():
        if not (cache / name / "bin" / name).exists():
            subprocess.run([sys.executable, "-m", "venv", cache / name], check=True)
            subprocess.run([cache / name / "bin/pip", "install", "-q", package], check=True)
    if not (cache / "tokenizer/tokenizer.json").exists():
        environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        subprocess.run([cache / "aiperf/bin/python", "-c", _TOKENIZER], cwd=cache, env=environment, check=True)


def aiperf(cache: Path, url: str, streams: int, requests: int, tokens: int) -> Result:
    out = Path(mkdtemp(dir="."))
    flags = f"--endpoint-type chat --streaming --isl 128 --osl {tokens} --concurrency {streams}"
    flags += f" --request-count {requests} -m m --url {url} --no-gpu-telemetry --no-server-metrics --ui none"
    paths = "--tokenizer", cache / "tokenizer", "--artifact-dir", out
    cost = measure(cache / "aiperf/bin/aiperf", "profile", *flags.split(), *paths, tree=True)
    ttft = json.loads((out / "profile_export_aiperf.json").read_text())["time_to_first_token"]
    return cost, ttft["p50"], ttft["p99"]


def evalscope(cache: Path, url: str, streams: int, requests: int, tokens: int) -> Result:
    out = Path(mkdtemp(dir="."))
    flags = f"--model m --api openai --url {url}/v1/chat/completions --dataset random --stream --no-timestamp"
    flags += f" --no-test-connection --min-prompt-length 128 --max-prompt-length 128 --max-tokens {tokens}"
    flags += f" --parallel {streams} --number {requests}"
    paths = "--tokenizer-path", cache / "tokenizer", "--outputs-dir", out
    cost = measure(cache / "evalscope/bin/evalscope", "perf", *flags.split(), *paths, tree=True)
    rows = json.loads(next(out.rglob("benchmark_percentile.json")).read_text())
    ttft = {row["Percentiles"]: row["TTFT (ms)"] for row in rows}
    return cost, ttft["50%"], ttft["99%"]


PEERS: dict[str, Callable[[Path, str, int, int, int], Result]] = {
    "aiperf 0.13.0": aiperf,
    "evalscope 1.14.1": evalscope,
}

"""Other load testers, each in a venv of its own, given the same load."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.client import PROMPT_TOKENS, Load, Result
from benchmarks.harness import Ttft, measure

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


def aiperf(cache: Path, url: str, load: Load) -> Result:
    out = Path(mkdtemp(dir="."))
    flags = f"""
        --endpoint-type chat --streaming -m m --url {url}
        --isl {PROMPT_TOKENS} --osl {load.tokens} --concurrency {load.streams} --request-count {load.requests}
        --no-gpu-telemetry --no-server-metrics --ui none
    """
    paths = ["--tokenizer", cache / "tokenizer", "--artifact-dir", out]
    cost = measure(cache / "aiperf/bin/aiperf", "profile", *flags.split(), *paths, tree=True)
    report = json.loads((out / "profile_export_aiperf.json").read_text())
    ttft = report["time_to_first_token"]
    return Result(cost, Ttft(ttft["p50"], ttft["p99"]))


def evalscope(cache: Path, url: str, load: Load) -> Result:
    out = Path(mkdtemp(dir="."))
    flags = f"""
        --model m --api openai --url {url}/v1/chat/completions --dataset random --stream
        --min-prompt-length {PROMPT_TOKENS} --max-prompt-length {PROMPT_TOKENS} --max-tokens {load.tokens}
        --parallel {load.streams} --number {load.requests}
        --no-timestamp --no-test-connection
    """
    paths = ["--tokenizer-path", cache / "tokenizer", "--outputs-dir", out]
    cost = measure(cache / "evalscope/bin/evalscope", "perf", *flags.split(), *paths, tree=True)
    report = next(out.rglob("benchmark_percentile.json"))
    ttft = {row["Percentiles"]: row["TTFT (ms)"] for row in json.loads(report.read_text())}
    return Result(cost, Ttft(ttft["50%"], ttft["99%"]))


PEERS: dict[str, Callable[[Path, str, Load], Result]] = {
    "aiperf 0.13.0": aiperf,
    "evalscope 1.14.1": evalscope,
}

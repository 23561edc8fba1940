"""What programs and stored runs rely on. Everything expected here was written by the released commit 29b3d68.

Later versions may add flags, names and keys. These tests use nothing private, so that no change need touch them.
"""

import json
import os
import re
import shutil
from hashlib import sha256
from pathlib import Path

import pytest

import loadgen
from tests.support import FIXTURES, cli, text_of

STORED = FIXTURES / "format-1"
RELEASED = json.loads((FIXTURES / "released.json").read_text())
WORDING = ("message", "evidence", "next_command")


def flags_of(command):
    shown = cli(*command.split(), "--help", env=os.environ | {"COLUMNS": "250", "NO_COLOR": "1"}).stdout
    # Only the columns before the help text, which mentions other flags.
    columns = re.findall(r"(?m)^│[ *]+((?:--?[\w-]+[ ,]+)+)", shown)
    return sorted(set(" ".join(columns).replace(",", " ").split()))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_there(command):
    assert set(RELEASED["flags"][command]) <= set(flags_of(command))


def test_every_exported_name_is_still_there():
    assert set(RELEASED["names"]) <= set(loadgen.__all__)
    assert all(getattr(loadgen, name) for name in RELEASED["names"])
    assert issubclass(loadgen.Summary, dict)
    assert issubclass(loadgen.UsageError, loadgen.LoadgenError)


def differences(stored, rebuilt, place="summary"):
    if isinstance(stored, dict) and isinstance(rebuilt, dict) and stored:
        for key, value in stored.items():
            yield from differences(value, rebuilt.get(key, "(missing)"), f"{place}.{key}")
    elif isinstance(stored, list) and isinstance(rebuilt, list) and len(stored) == len(rebuilt):
        for number, pair in enumerate(zip(stored, rebuilt, strict=True)):
            yield from differences(*pair, f"{place}[{number}]")
    elif stored != rebuilt:
        yield f"{place}: {stored!r} became {rebuilt!r}"


@pytest.mark.parametrize("name", ["ramp", "triton", "shrink", "soak", "killed", "replay", "slo", "preflight"])
def test_a_stored_run_gives_its_whole_summary_again(name):
    shutil.copytree(STORED / name, name)
    stored = json.loads(Path(name, "summary.json").read_text())
    Path(name, "summary.json").unlink()
    returned = loadgen.read_run(name)
    assert returned == json.loads(Path(name, "summary.json").read_text())
    for key in WORDING:
        assert bool(returned[key]) == bool(stored.pop(key))
    assert len(returned["warnings"]) == len(stored.pop("warnings"))
    assert list(differences(stored, returned)) == []


TRACE = "input_tokens,output_tokens\n40,3\n300,9\n17,2\n"
SHORT = {"output_tokens": "2..9"}
WORKLOADS = {
    "chat": {"profile": "mixed-length"},
    "completions": {"profile": "sampling-mix", "api": "completions", **SHORT},
    "unstreamed": {"profile": "chat", "stream": False, **SHORT},
    "prefixes": {"profile": "shared-prefix", **SHORT},
    "schemas": {"profile": "structured-output"},
    "window": {"profile": "context-edge", "context_window": 512},
    "trace": {"data": "trace.csv"},
    "ensemble": {"api": "triton", "model": "ensemble", "param": {"seed": 3}, **SHORT},
    "bls": {"api": "triton", "model": "tensorrt_llm_bls", "param": {"seed": 3}, **SHORT},
    "llm-api": {"api": "triton", "model": "tensorrt_llm", **SHORT},
    "vllm-backend": {"api": "triton", "model": "vllm_model", "param": {"top_k": 3}, **SHORT},
}


def digest_of_load(server, name):
    Path("trace.csv").write_text(TRACE)
    summary = loadgen.run(server.url, requests=12, seed=7, **WORKLOADS[name])
    load = [row for row in server.seen() if not text_of(row["body"]).endswith("the word yes")]
    sent = [f"{row['path']} {row['raw']}" for row in load[-12:]]
    assert summary["totals"]["outcomes"] == {"ok": 12}
    return sha256("\n".join(sent).encode()).hexdigest()


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_same_seed_sends_the_same_bytes(sim, name):
    assert digest_of_load(sim(ttft_ms=0, tpot_ms=0, prefill_ms=0), name) == RELEASED["bytes"][name]

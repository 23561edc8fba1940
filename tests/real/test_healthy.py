"""A healthy server is never blamed, and what preflight learns of it is true."""

import json
from pathlib import Path

import pytest

import loadgen
from tests.support import cli, records

PROFILES = [line.split()[0] for line in cli("profiles").stdout.splitlines()[1:] if line[:1].isalpha()]


def stored(summary):
    return json.loads(Path(summary.run_dir, "run.json").read_text())


def outcomes_of_profiles(url, **options):
    """For each that did not pass: its message, or its refusal."""
    found = {}
    for name in PROFILES:
        try:
            summary = loadgen.run(url, profile=name, concurrency=2, requests=4, seed=1, **options)
        except loadgen.UsageError as error:
            found[name] = f"refused: {error}"
        else:
            if not summary.passed:
                found[name] = summary.message
    return found


def test_the_profiles_are_found():
    assert {"chat", "context-edge", "structured-output"} <= set(PROFILES)


def test_every_profile_on_llamacpp(tiny):
    found = outcomes_of_profiles(tiny("-c", 4096, "-np", 2))
    assert list(found) == ["images"]
    assert found["images"].startswith("refused: The server does not take the images")


def test_every_profile_on_ollama(ollama):
    found = outcomes_of_profiles(ollama())
    assert list(found) == ["tool-calls"]
    assert found["tool-calls"].startswith("refused: The server does not take the tools")


def test_every_profile_on_triton(triton):
    found = outcomes_of_profiles(triton("ensemble"), model="ensemble", output_tokens="4..12")
    assert list(found) == ["images", "structured-output", "tool-calls"]
    assert all(said.startswith("refused: ") for said in found.values())
    assert "has no `response_format` field" in found["structured-output"]


@pytest.mark.parametrize(("seed", "api"), [(1, "chat"), (3, "chat"), (5, "completions")])
def test_requests_land_on_the_edge_of_llamacpps_window(tiny, seed, api):
    lengths = {"input_tokens": "95%..99%", "output_tokens": 4096}
    summary = loadgen.ramp(tiny("-c", 2048, "-np", 2), max_concurrency=2, rounds=10, seed=seed, api=api, **lengths)
    assert summary.passed
    assert stored(summary)["calibration"]["honours_length"]
    for record in records(summary):
        assert record["input_tokens"] == record["asked_input_tokens"]
        assert record["input_tokens"] + record["asked_output_tokens"] == 1024


def test_a_model_that_answers_in_a_word_shows_that_llamacpp_forces_lengths(llama):
    summary = loadgen.run(llama("-c", 256, "-np", 1), input_tokens="90%..99%", output_tokens=64, requests=3, seed=1)
    assert (summary.verdict, stored(summary)["calibration"]["honours_length"]) == ("passed", True)
    assert {record["input_tokens"] + record["asked_output_tokens"] for record in records(summary)} == {256}


def test_ollamas_window_is_learned_and_a_prompt_that_it_cuts_is_no_pass(ollama):
    url = ollama(name="someone/tiny")
    summary = loadgen.ramp(url, profile="long-context", max_concurrency=2)
    learned = stored(summary)
    assert (summary.verdict, learned["dialect"]["server"], learned["calibration"]["window"]) == (
        "passed",
        "ollama",
        2048,
    )
    assert learned["calibration"]["may_stop_early"]
    assert all(1400 < record["input_tokens"] < 2048 for record in records(summary))
    with pytest.raises(loadgen.UsageError, match="cannot fit the context window of 2,048"):
        loadgen.run(url, input_tokens=3000)
    with pytest.raises(loadgen.UsageError, match="silently cut"):
        loadgen.run(url, input_tokens=3000, output_tokens=8, context_window=8192)

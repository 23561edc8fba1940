import pytest

import loadgen
from tests.real.conftest import SERVERS
from tests.support import records

ONE_SLOT = ("-c", 2048, "-np", 1)  # so that the tools are read once, and then cached
AGENT = {"name": "agent", "input_tokens": 32, "output_tokens": 64, "tools": 1, "tool_choice": "required", "turns": 2}


def test_real_tool_calls_are_counted_checked_and_answered(llama):
    url = llama(*ONE_SLOT, "--chat-template-file", SERVERS / "smol_tools.jinja")
    summary = loadgen.run(url, profile=[AGENT], param={"temperature": 0}, requests=2, seed=1)
    first, second = records(summary)
    assert (summary.verdict, first["tool_calls"], first["warning"]) == ("passed", 1, None)
    assert abs(first["input_tokens"] - first["asked_input_tokens"]) <= 2
    assert first["input_tokens"] + first["output_tokens"] < second["input_tokens"] <= second["asked_input_tokens"]


def test_what_llamacpp_answers_500_to_is_wrong_usage(tiny):
    url = tiny(*ONE_SLOT, "--no-jinja")
    with pytest.raises(loadgen.UsageError, match=r"does not take the images .*mmproj"):
        loadgen.run(url, profile="images")
    with pytest.raises(loadgen.UsageError, match=r"does not take the tools .*--jinja"):
        loadgen.run(url, profile="tool-calls")


def test_tools_that_the_template_drops_get_a_notice(llama):
    summary = loadgen.run(llama(*ONE_SLOT), profile=[AGENT | {"output_tokens": 4}], requests=2)
    assert (summary.verdict, summary.totals["tool_calls"]) == ("passed", 0)
    assert any("counts no tokens for the tools" in warning for warning in summary.warnings)

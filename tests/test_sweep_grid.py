"""A sweep's grid: what it takes, what it refuses, and how its values reach a command."""

import shlex
import subprocess
from pathlib import Path

import pytest

import loadgen
from loadgen.commands.sweep.grid import as_text, read_lists
from loadgen.commands.sweep.plan import stored_settings
from loadgen.config.placeholders import fill
from loadgen.model.sweep import cells_of
from tests.synthetic_sweeps import URL, plan

VALUES = ["a b", "it's", 'say "x"', "$(touch hit) `touch hit` $HOME", "; touch hit #", "a\\", "*", "", "{x}", "a\nb"]


@pytest.mark.parametrize(
    "command",
    [
        "printf '%s|' '['{x}']'",
        "printf '%s|' '[{x}]'",
        """printf '%s|' "[{x}]" """,
        """printf '%s|' "$(printf '%s' '[{x}]')" """,
        """printf '%s|' "$(printf '%s' "[")"{x}']' """,
        """printf '%s|' '['{x}']' # it's {x}""",
        """: '#' "#"; printf '%s|' "[{x}]" """,
        """: "it's" '"' \\' # don't\nprintf '%s|' "[$NOT_SET{x}]" """,
    ],
)
def test_a_value_reaches_the_command_as_text(command):
    script = "\n".join(fill(command, {"x": value}) for value in VALUES)
    said = subprocess.run(script, shell=True, capture_output=True, text=True).stdout
    assert said == "".join(f"[{value}]|" for value in VALUES)
    assert not Path("hit").exists()


def test_other_braces_stay():
    command = """serve ${np} {other} '{"np": {np}}' {a,b} --format '{{.Name}}'"""
    assert fill(command, {"np": "8"}) == command.replace(": {np}", ": 8")


@pytest.mark.parametrize("command", ["echo `echo {x}`", "cat <<E\n{x}\nE", "echo $(({x}))", "echo ${A:-{x}}"])
def test_only_a_plain_value_goes_where_quotes_are_unsure(command):
    assert fill(command, {"x": "8"}) == command.replace("{x}", "8")
    with pytest.raises(loadgen.UsageError, match="VALUE="):
        fill(command, {"x": "$(true)"})


def test_a_configurations_cells_are_together_and_rivals_get_the_same_prompts():
    planned = plan("input-tokens=64,1k", "param.top_k=1,2", "np=1,8", server_cmd="serve -np {np}", param="a=1", seed=5)
    assert [cell.settings.server_cmd for cell in planned.cells] == ["serve -np 1"] * 4 + ["serve -np 8"] * 4
    assert [cell.settings.input_tokens.low for cell in planned.cells] == [64, 1024] * 4
    assert [cell.settings.param for cell in planned.cells[1:3]] == [{"a": 1, "top_k": 1}, {"a": 1, "top_k": 2}]
    assert [cell.settings.seed for cell in planned.cells] == [5, 6, 7, 8] * 2


def test_a_name_may_set_a_flag_and_stand_in_the_command():
    both = plan("model=a,b", server_cmd="serve {model}").cells[1].settings
    assert (both.model, both.server_cmd) == ("b", "serve b")
    alias = plan("model=a,b", server_cmd="serve {model}", model="alias").cells[1].settings
    assert (alias.model, alias.server_cmd) == ("alias", "serve b")


def test_commas_inside_a_value():
    for text, values in {
        'param.stop=["a,]","b"], "c,d"': ('["a,]","b"]', '"c,d"'),
        r"split=1\,1,3": ("1,1", "3"),
    }.items():
        [dimension] = plan(text, server_cmd="serve {split}").grid
        assert dimension.values == values == read_lists(as_text(dimension))[dimension.name]


def test_values_from_python():
    grid = {"input_tokens": [64, (8, 16), {"p99": 90, "median": 9}], "stream": [True, False], "param.stop": [["a"]]}
    planned = plan(grid=grid)
    assert cells_of(planned.grid)[1] == {"stream": "true", "param.stop": '["a"]', "input_tokens": "8..16"}
    last = planned.cells[-1].settings
    assert (last.stream, last.param, last.input_tokens.skewed) == (False, {"stop": ["a"]}, True)


@pytest.mark.parametrize(
    ("grid", "options", "said"),
    [
        ([], {}, "needs a --grid"),
        (["np"], {}, "has no values"),
        (["=1"], {}, "not a name"),
        (["np=1,2"], {"server_cmd": "serve ${np} {nq} # {np}"}, "would change nothing"),
        (["input-token=1,2"], {}, "Did you mean input-tokens"),
        (["input-tokens=8,8"], {}, "'8' twice"),
        (["input-tokens=1k,1024"], {}, "are the same"),
        (["input-tokens=8,"], {}, "empty value"),
        (["input-tokens=8", "input_tokens=9"], {}, "given twice"),
        (["input-tokens=8,lots"], {}, "In the cell input-tokens=lots: --input-tokens"),
        (["profile=chat,nope"], {}, "In the cell profile=nope"),
        (["data=missing.jsonl"], {}, "missing.jsonl"),
        (["input-tokens=8,9"], {"input_tokens": 7}, "cannot be combined with --input-tokens"),
        (["input-tokens=8,9"], {"body": {"prompt": "a"}}, "byte for byte"),
        (["input-tokens=8,9"], {"axis": "input-tokens"}, "what each ramp raises"),
        (["concurrency=1,2"], {"axis": "rate"}, "length axis"),
        (["param.a=1,2"], {"param": "a=3"}, "--param a"),
        (["seed=1,2"], {"max_concurency": 3}, "Did you mean max_concurrency"),
        ({"seed": range(20), "input-tokens": range(1, 21)}, {}, "400 cells"),
        ({"profile": [{"requests": []}]}, {}, "not a path"),
        ({"seed": 3}, {}, "not a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_grid_is_refused_before_anything_is_made(grid, options, said):
    with pytest.raises(loadgen.UsageError, match=said):
        loadgen.sweep(URL, grid=grid, **options)
    assert not list(Path().iterdir())


def test_what_is_stored_keeps_placeholders_and_labels_but_no_secret():
    command = "serve -np {np} --preset {preset} --api-key {k} --remote {far}"
    far = "far=https://u:pw-7Hq2x9Lm@host/a,near"
    planned = plan("np=1,8", "preset=throughput,fast", "k=abc,k9Zq81xPw02", far, "param.api_key=z", server_cmd=command)
    hidden = ("[redacted] 1", "[redacted] 2")
    shown = [("1", "8"), ("throughput", "fast"), hidden, ("[redacted] 1", "near"), hidden[:1]]
    assert [dimension.values for dimension in planned.grid] == shown
    assert stored_settings(planned, Path())["server_cmd"] == command.replace("{k}", "[redacted]")
    assert shlex.split(planned.cells[0].settings.server_cmd)[6] == "abc"


def test_a_backslash_escapes_a_placeholder_only_outside_single_quotes():
    assert fill(r"echo 'models\{n}' \{n} \\{n}", {"n": "1"}) == r"echo 'models\1' \{n} \\1"

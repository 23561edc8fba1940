"""loadgen writes only into a folder that is new, empty or its own run, and removes only what it wrote."""

import shutil
from pathlib import Path

import pytest

import loadgen
from loadgen.store.folder import remove_failures_but
from tests.support import FIXTURES, TINY, cli

STORED = FIXTURES / "format-1"
URL = "127.0.0.1:1"  # nothing is sent
COMMANDS = {
    "run": ["run", URL],
    "ramp": ["ramp", URL],
    "soak": ["soak", URL],
    "hunt": ["hunt", URL],
    "sweep": ["sweep", URL, "--grid", "input-tokens=20,30"],
    "shrink": ["shrink", STORED / "ramp", URL],
    "replay": ["replay", STORED / "ramp/incidents/001", URL],
    "compare": ["compare", STORED / "rate", STORED / "rate"],
    "demo": ["demo"],
}


def contents():
    return {str(path): path.is_file() and path.read_text() for path in Path().rglob("*")}


def write(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_refuses_a_folder_that_holds_anything(command):
    write("mine/repro.py")
    before = contents()
    done = cli(*COMMANDS[command], "--out", "mine")
    assert (done.returncode, contents()) == (2, before)
    assert "mine is not empty: it holds repro.py" in done.stderr


@pytest.mark.parametrize("out", ["build/../mine", "link", "mine/", "."])
def test_another_path_to_that_folder_is_refused_too(out):
    write("mine/x")
    Path("link").symlink_to("mine")
    before = contents()
    with pytest.raises(loadgen.UsageError, match="is not empty"):
        loadgen.run(URL, model="typo", out=out)
    assert contents() == before


@pytest.mark.parametrize("options", [{}, {"grid": "param.seed=1,2"}], ids=["ramp", "sweep"])
@pytest.mark.parametrize("meanwhile", [None, "runs/other/summary.json", "runs/cells/001/notes.txt"])
def test_a_refused_run_removes_its_own_files_and_no_others(mock, options, meanwhile):
    def refuse(call):
        if meanwhile:
            write(meanwhile)
        call.reply(401, {"error": "no key"})

    command = loadgen.sweep if options else loadgen.ramp
    with pytest.raises(loadgen.UsageError, match="credentials"):
        command(mock(refuse, always=True).url, data=["Hi"], out="runs", **options)
    assert [name for name, content in contents().items() if content is not False] == [meanwhile] * bool(meanwhile)
    assert Path("runs").exists() == bool(meanwhile)


def test_an_empty_folder_is_used_and_outlives_a_refusal(mock):
    Path("mine").mkdir()
    with pytest.raises(loadgen.UsageError, match="credentials"):
        loadgen.run(mock(lambda call: call.reply(401, {}), always=True).url, out="mine", **TINY)
    assert contents() == {"mine": False}
    assert loadgen.run(mock().url, requests=1, out="mine", **TINY).passed


def test_a_users_notes_outlive_a_finding_that_is_removed():
    hunt = shutil.copytree(STORED / "hunt", Path("hunt"))
    write("hunt/findings/002/notes.txt")
    remove_failures_but(hunt, ["findings/001"])
    assert sorted(path.name for path in hunt.glob("findings/*")) == ["001", "002"]
    assert [path.name for path in hunt.glob("findings/002/*")] == ["notes.txt"]


def test_junit_replaces_an_earlier_report_and_no_other_file(mock):
    write("data.txt")
    with pytest.raises(loadgen.UsageError, match="no JUnit report"):
        loadgen.run(URL, data="data.txt", junit="data.txt")
    assert contents() == {"data.txt": "mine"}
    assert all(loadgen.run(mock().url, requests=1, junit="junit.xml", **TINY).passed for _ in range(2))

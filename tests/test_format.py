"""The stored format: what is accepted, what is called damaged, and how old runs are upgraded."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import loadgen
from loadgen.model.signature import FailureSignature
from loadgen.store.journal import UnknownEvent, read_events
from loadgen.store.state import load_state
from loadgen.store.upgrade import upgrade_events
from tests.support import FIXTURES, lines
from tests.synthetic_hunts import found

STORED = sorted(path.parent for path in FIXTURES.glob("format-1/*/run.json"))


def copy(name):
    return shutil.copytree(FIXTURES / "format-1" / name, Path(name))


def with_unknown_keys(value):
    if isinstance(value, dict) and {"format", "state", "api", "outcome", "shrunk"} & value.keys():
        return {key: with_unknown_keys(item) for key, item in value.items()} | {"from_the_future": [1]}
    return value


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_every_released_event_is_a_known_one(folder):
    damage = {}
    events = list(read_events(folder, damage))
    assert (len(events), damage) == (len(lines(folder / "events.jsonl")), {})
    assert not any(isinstance(event, UnknownEvent) for event in events)


@pytest.mark.parametrize("name", ["soak", "shrink", "preflight"])
def test_unknown_keys_and_events_change_nothing(name):
    folder = copy(name)
    before = loadgen.read_run(folder)
    events = [*map(with_unknown_keys, lines(folder / "events.jsonl")), {"event": "from_the_future", "t": 0, "a": 1}]
    (folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    (folder / "run.json").write_text(json.dumps(with_unknown_keys(json.loads((folder / "run.json").read_text()))))
    assert loadgen.read_run(folder) == before


def test_unknown_values_are_kept():
    folder = copy("ramp")
    renamed = {"ramp": "climb-on", "chat": "smoke", "down": "asleep", "bisect": "guess", "boundary_found": "done"}
    for path in (folder / "run.json", folder / "events.jsonl"):
        path.write_text(re.sub(r'(?<=")\w+(?=")', lambda word: renamed.get(word[0], word[0]), path.read_text()))
    summary = loadgen.read_run(folder)
    assert (summary.command, summary.api, summary.stop_reason) == ("climb-on", "smoke", "done")
    assert (summary.verdict, summary.failure.server_after, summary.report) == ("failed", "asleep", "ramp/report.html")
    with pytest.raises(loadgen.UsageError, match="does not speak the smoke API"):
        loadgen.replay(folder, "127.0.0.1:1")


def test_a_known_event_that_cannot_be_read_is_called_damaged():
    path = copy("slo") / "events.jsonl"
    number = next(n for n, event in enumerate(lines(path), 1) if event["event"] == "probe")
    path.write_text(path.read_text().replace('"state":"recovered"', '"state":7'))
    assert f"events.jsonl is damaged, first at line {number}" in loadgen.read_run("slo").warnings[-1]


def edit_first_record(folder, **fields):
    first, *rest = lines(folder / "requests.jsonl")
    (folder / "requests.jsonl").write_text("".join(json.dumps(record) + "\n" for record in [first | fields, *rest]))


def test_a_run_from_before_the_checks_lists_them_as_off():
    checks = {check.check: check for check in loadgen.read_run(copy("soak")).checks}
    assert checks["crosstalk"].on
    assert all("did not have it" in checks[name].why for name in ("empty", "schema", "usage"))
    assert load_state(copy("concurrency")).checks_off == {}


def test_a_shrink_that_never_ran_its_script_is_confirmed_by_its_own_attempts():
    assert loadgen.read_run(copy("shrink")).confirmed is True


def test_a_corrupted_answer_with_no_check_was_crosstalk():
    folder = copy("slo")
    edit_first_record(folder, outcome="corrupted", error="the answer holds another request's marker")
    assert loadgen.read_run(folder).failure.check == "crosstalk"


@pytest.mark.parametrize(
    ("name", "when_idle", "expected"),
    [("degenerate", [], ["garbage"]), ("invalid_json", [], ["schema"]), ("degenerate", ["degenerate"], [])],
)
def test_old_warnings_get_the_names_of_their_checks(name, when_idle, expected):
    folder = copy("slo")
    edit_first_record(folder, warning=f"{name}: !!!")
    run = json.loads((folder / "run.json").read_text())
    run["calibration"]["idle_warnings"] = when_idle
    (folder / "run.json").write_text(json.dumps(run))
    assert list(load_state(folder).groups.warnings) == expected


def test_an_old_finding_that_kept_only_the_start_of_its_error_still_matches_it():
    event = found(message="cannot parse the prompt near one")
    start = FailureSignature(family="error", words="cannot parse the prompt near")
    event.stored_finding = replace(event.stored_finding, signature=start)
    [upgraded] = upgrade_events(SimpleNamespace(checks=True), [event])
    assert replace(start, words="cannot parse the prompt near two").matches(upgraded.stored_finding.signature)

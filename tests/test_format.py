"""The stored format: what is accepted, what is called damaged, and what the docs say of it."""

import json
import re
import shutil
from pathlib import Path
from typing import get_args

import pytest

import loadgen
from loadgen.errors import StopReason
from loadgen.model.events import Event
from loadgen.model.failure import Failure
from loadgen.model.hunt import Coverage, HuntFinding, KnownFinding, StoredFinding, Unconfirmed
from loadgen.model.record import Record
from loadgen.model.summary import Summary
from loadgen.store.journal import UnknownEvent, read_events
from tests.support import FIXTURES, ROOT, lines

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


def section(title):
    return (ROOT / "docs/format.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]


def undocumented(names, text):
    return [name for name in names if f"`{name}`" not in text]


def test_the_docs_name_every_field_and_stop_reason():
    assert undocumented(Record.__struct_encode_fields__, section("requests.jsonl")) == []
    assert (
        undocumented([*Summary.__struct_encode_fields__, *Failure.__struct_encode_fields__], section("summary.json"))
        == []
    )
    for kind in (HuntFinding, Unconfirmed, KnownFinding, Coverage, StoredFinding):
        assert undocumented(kind.__struct_encode_fields__, section("A hunt's summary")) == []
    assert undocumented(StopReason, section("Stop reasons")) == []
    for kind in get_args(Event):
        [row] = re.findall(rf"(?m)^\| `{kind.__struct_config__.tag}` \|.*", section("events.jsonl"))
        assert undocumented(set(kind.__struct_encode_fields__) - {"format", "t"}, row) == []

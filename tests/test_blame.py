"""The closing probe: no pass without it, and what it finds takes the blame from tolerated errors."""

import json
from pathlib import Path

import pytest

import loadgen
from loadgen.verdict.trial import judge
from tests.journals import add_trial, new_state, record
from tests.support import TINY, lines


def in_turn(*outcomes):
    return [record(outcome, start_s=float(at), end_s=at + 0.5) for at, outcome in enumerate(outcomes)]


TOLERATED = ["server_error", *["ok"] * 20, "server_error"]


@pytest.mark.parametrize(
    ("ending", "probe", "expected"),
    [
        (["disconnected"], "down", ("probe", 22)),
        (["disconnected", *["unreachable"] * 9], "down", ("errors", 22)),
        (["ok", "disconnected", "ok", "disconnected"], "down", ("errors", 25)),
        (["stalled"], "hung", ("probe", 22)),
        (["rejected"], "erroring", ("probe", 22)),
        ([], "down", ("probe", None)),
        (["server_error"] * 9, "recovered", ("errors", 0)),
    ],
)
def test_the_blame_goes_to_what_the_server_did_not_survive(ending, probe, expected):
    state = new_state(max_error_rate=0.15)
    judgement = judge(add_trial(state, in_turn(*TOLERATED, *ending), probe=probe), state.rules)
    assert (judgement.reason, judgement.record and judgement.record.start_s) == expected


def crashing(call):
    if call.number >= 30:
        call.server.always = True  # the probe too
        call.close_connection = True
    elif call.number % 10 == 3:
        call.reply(500, {"error": "now and then"})
    else:
        call.good()


def test_a_crash_after_tolerated_errors_has_an_incident_of_its_own(mock):
    summary = loadgen.run(mock(crashing).url, requests=32, max_error_rate="20%", **TINY)
    assert (summary.failure.outcome, summary.failure.server_after) == ("disconnected", "down")
    assert [incident["outcome"] for incident in summary.incidents] == ["server_error", "disconnected"]
    incident = json.loads(Path(summary.run_dir, "incidents/002/incident.json").read_text())
    assert [each["outcome"] for each in incident["requests"] if each["role"] == "failed"] == ["disconnected"]
    assert "now and then" not in incident["signatures"]
    assert summary.failure.incident == "incidents/002"
    assert "incidents/002" in summary.next_command


def test_in_a_soak_the_outage_takes_the_blame_from_tolerated_errors(mock):
    summary = loadgen.soak(mock(crashing).url, duration=2, max_error_rate="20%", check_content=False, **TINY)
    assert (summary.failure.outcome, summary.failure.incident) == ("disconnected", "incidents/002")


@pytest.mark.parametrize(
    ("command", "options"), [(loadgen.ramp, {"max_concurrency": 1}), (loadgen.soak, {"requests": 3})]
)
def test_a_resume_makes_the_closing_probe_that_was_interrupted(mock, command, options):
    url = mock().url
    command(url, out="run", **options, **TINY)
    journal = Path("run/events.jsonl")
    events = lines(journal)
    probe = max(place for place, event in enumerate(events) if event["event"] == "probe")
    interrupted = {"event": "end", "t": events[probe]["t"], "stop_reason": "interrupted", "signal": 2}
    journal.write_text("".join(json.dumps(event) + "\n" for event in [*events[:probe], interrupted]))
    assert loadgen.read_run("run").trials[-1]["verdict"] == "interrupted"
    summary = command(url, resume="run")
    assert (summary.exit_code, summary.trials[-1]["server_after"]) == (0, "recovered")

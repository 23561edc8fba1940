"""A ramp names the true cause: on modelled servers with many seeds, then over real sockets."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import loadgen
from loadgen.commands.ramp.trials import ResumedExecutor
from loadgen.model.judgement import parse_slo
from loadgen.model.request import BLOCK
from loadgen.verdict.ramp import judge_trials
from tests.journals import add_trial, new_state, record
from tests.ramp_model import FAULTS, ModelBench, planted
from tests.support import TINY, records

SEEDS = range(8)  # one for each way to fail, to restart and to order the requests


def failing_levels(executor):
    return [result.start.concurrency for result in executor.results if result.failed]


@pytest.mark.parametrize("name", FAULTS)
def test_each_planted_fault_gets_its_own_cause(name):
    cause, _ = FAULTS[name]
    for seed in SEEDS:
        executor = planted(name, seed)
        assert executor.search().depends_on == cause, seed
        levels = failing_levels(executor)
        if cause == "request":
            assert min(levels) == 1
        if cause == "load":
            assert levels.count(min(levels)) >= 2


def test_a_level_that_failed_only_once_is_not_blamed_on_load():
    def fault(executor, _):
        once = len(executor.open) == 6 and 6 not in failing_levels(executor) and 8 in failing_levels(executor)
        return len(executor.open) >= 8 or (once and len(executor.results) == 6)

    executor = ModelBench(fault)
    conclusion = executor.search()
    assert sorted(failing_levels(executor))[:2] == [6, 8]
    assert conclusion.depends_on == "chance"


def test_a_bad_request_does_not_pose_as_a_boundary_between_single_bursts():
    executor = ModelBench(lambda _, request: request.index % BLOCK == 5, kills=True)
    assert executor.search(rounds=1).depends_on == "request"


def test_a_server_too_worn_for_any_long_request_does_not_get_a_request_blamed():
    executor = ModelBench(lambda executor, _: executor.worn.requests > 40, can_restart=False)
    assert executor.search().depends_on == "history"


@pytest.mark.parametrize(
    ("is_slow", "cause"),
    [
        (lambda executor, _: executor.worn.requests > 40, "history"),
        (lambda _, request: request.index % BLOCK == 20, "request"),
        (lambda executor, _: len(executor.open) > 5, "load"),
    ],
)
def test_a_missed_slo_has_a_cause_too(is_slow, cause):
    assert ModelBench(is_slow, slo=parse_slo("ttft.max<100ms")).search().depends_on == cause


def test_a_sharp_limit_costs_only_one_short_trial_more():
    executor = ModelBench(lambda executor, _: len(executor.open) > 100, kills=True)
    assert executor.search().depends_on == "load"
    [resent] = [result for result in executor.results if result.start.phase == "resend"]
    assert resent.end.sent <= 4 * resent.start.concurrency


@pytest.mark.parametrize("name", ["poison 1 in 100", "wear by hang-ups"])
def test_a_resumed_search_needs_no_bodies(name):
    whole = planted(name, 4)
    cause = whole.search().depends_on
    for done in range(1, len(whole.results)):
        later = planted(name, 4)
        later.results = [replace(result, ended=[]) for result in whole.results[:done]]
        later.position = max(seen.request.index % BLOCK + 1 for past in whole.results[:done] for seen in past.ended)
        assert later.search(ResumedExecutor(later, later.results)).depends_on == cause, done


def test_one_bad_row_is_found_alone_and_the_file_keeps_its_order(mock):
    server = mock(lambda call: call.reply(500, b"boom") if b"poison" in call.raw else call.good())
    rows = ["poison" if number == 15 else f"row {number}" for number in range(100)]
    summary = loadgen.ramp(server.url, data=rows, output_tokens=2)
    assert (summary.failure["depends_on"], summary.first_failing_concurrency) == ("request", 1)
    assert summary.highest_passing_concurrency is None
    assert "on one request of the workload" in summary.message
    incident = Path(summary.run_dir, summary.failure["incident"])
    [body] = incident.glob("bodies/*")
    assert json.loads(body.read_text())["messages"][-1]["content"] == "poison"
    assert f"shrink {incident} " in summary.next_command
    resends = {trial["trial"] for trial in summary.trials if trial["phase"] == "resend"}
    places = sorted(record["index"] % BLOCK for record in records(summary) if record["trial"] not in resends)
    assert places == list(range(len(places)))


def test_a_crash_at_the_fifth_hang_up_is_history():
    for seed in SEEDS:
        executor = ModelBench(lambda executor, _: executor.worn.hang_ups >= 5, seed, kills=True)
        assert executor.search().depends_on == "history", seed


def test_low_levels_that_miss_only_a_floor_are_no_failure(sim):
    summary = loadgen.ramp(sim(ttft_ms=200, tpot_ms=0).url, levels="1,32", rounds=1, slo="requests_per_s>6", **TINY)
    assert [trial["slos"][0]["met"] for trial in summary.trials] == [False, True]
    assert (summary.verdict, summary.highest_passing_concurrency) == ("passed", 32)
    assert "first met at concurrency 32" in summary.evidence


def test_a_floor_that_no_level_meets_fails_the_ramp_and_blames_no_level(sim):
    summary = loadgen.ramp(sim(ttft_ms=200, tpot_ms=0).url, levels="1,4", rounds=1, slo="requests_per_s>900", **TINY)
    assert (summary.exit_code, summary.failure["outcome"], summary.failure["depends_on"]) == (1, "slo", None)
    assert (summary.first_failing_concurrency, summary.highest_passing_concurrency) == (None, None)
    assert summary.message == "No level up to concurrency 4 meets requests_per_s>900."
    assert loadgen.read_run(summary.run_dir).message == summary.message


def verdicts(state):
    return [judgement.verdict for judgement in judge_trials(state)]


def test_a_floor_binds_once_a_lower_level_has_met_it():
    state = new_state("ramp", slo=["requests_per_s>3"])
    for level, requests in [(1, 1), (2, 4), (4, 2), (1, 1)]:
        add_trial(state, [record(in_flight=level) for _ in range(requests)], phase="climb", concurrency=level)
    assert verdicts(state) == ["passed", "passed", "failed", "passed"]


def test_a_floor_that_is_not_met_yet_hides_no_other_slo():
    state = new_state("ramp", slo=["requests_per_s>3", "ttft.max<50ms"])
    add_trial(state, [record()], phase="climb", concurrency=1)
    assert verdicts(state) == ["failed"]


@pytest.mark.parametrize(
    ("outcome", "probe", "rules", "verdict"),
    [
        ("cancelled", "recovered", {}, "passed"),
        ("ok", "recovered", {"slo": ["ttft.max<50ms"]}, "passed"),
        ("server_error", "recovered", {"max_error_rate": 0.1}, "passed"),
        ("server_error", "recovered", {"allow": ["server_error"]}, "passed"),
        ("server_error", "recovered", {}, "failed"),
        ("disconnected", "down", {"max_error_rate": 0.1}, "failed"),
    ],
)
def test_a_resent_suspect_fails_only_by_what_one_request_can_show(outcome, probe, rules, verdict):
    state = new_state("ramp", **rules)
    add_trial(state, [record(outcome)], probe=probe, phase="resend", concurrency=2)
    assert verdicts(state) == [verdict]

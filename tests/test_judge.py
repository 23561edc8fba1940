"""Verdicts of trials and of runs, from records made by hand."""

import pytest

from loadgen.model.events import ClientLag, End, Skips
from loadgen.report.reasons import explain
from loadgen.verdict.run import judge_run
from loadgen.verdict.trial import failure_is_certain, judge
from tests.journals import add_trial, new_state, record


def ok(count=1, **fields):
    return [record(**fields) for _ in range(count)]


def judged(records, rules=None, **trial):
    state = new_state(**rules or {})
    return judge(add_trial(state, records, **trial), state.rules)


def lag_sample(lag_ms=0.0, cpu=0.1, seconds=1.0):
    return [ClientLag(trial=1, lag_ms=lag_ms, cpu=cpu, seconds=seconds)]


ERROR = "server_error"
TENTH = {"max_error_rate": 0.1}
SLOW = {"slo": ["ttft.max<50ms"]}
CAPPED = [Skips(trial=1, reason="cap", count=2)]
CASES = {
    "all ok": (ok(3), {}, "passed"),
    "hang-ups beside an ok one": ([*ok(), record("cancelled")], {}, "passed"),
    "one error": ([*ok(99), record(ERROR)], {}, "failed errors"),
    "an outcome of a later version": ([*ok(), record("melted")], {}, "failed errors"),
    "exactly the allowed rate": ([*ok(9), record(ERROR)], {"rules": TENTH}, "passed"),
    "just above it": ([*ok(8), record(ERROR)], {"rules": TENTH}, "failed errors"),
    "hang-ups do not dilute it": (
        [*ok(8), record(ERROR), record("cancelled")],
        {"rules": TENTH},
        "failed errors",
    ),
    "an allowed outcome": ([*ok(), record("throttled")], {"rules": {"allow": ["throttled"]}}, "passed"),
    "an allowed text": ([*ok(), record(ERROR, error="Queue FULL")], {"rules": {"allow": ["queue full"]}}, "passed"),
    "nothing but allowed errors": ([record("throttled")], {"rules": {"allow": ["throttled"]}}, "failed errors"),
    "a dead server after good answers": (ok(), {"probe": "down"}, "failed probe"),
    "a probe that met a quota": (ok(), {"probe": "throttled", "excuse": "quota"}, "inconclusive quota"),
    "a probe with no descriptor": (ok(), {"probe": "erroring", "excuse": "client"}, "inconclusive client_error"),
    "the client's own error": ([*ok(), record("client_error")], {}, "inconclusive client_error"),
    "a failure beside the client's": ([record("client_error"), record(ERROR)], {}, "failed errors"),
    "slow, not broken": ([*ok(), record("timeout", excuse="slow")], {}, "inconclusive slow"),
    "a row that proved too long": ([*ok(), record("rejected", excuse="too_long")], {}, "passed"),
    "interrupted": (ok(), {"stopped": "interrupted"}, "interrupted interrupted"),
    "killed": (ok(), {"ended": False}, "interrupted interrupted"),
    "killed after a failure": ([record(ERROR)], {"ended": False}, "failed errors"),
    "out of time": (ok(), {"stopped": "max_duration"}, "inconclusive max_duration"),
    "cut short above a rate that it could still meet": (
        [*ok(), record(ERROR)],
        {"rules": TENTH, "requests": 100, "stopped": "max_duration"},
        "inconclusive max_duration",
    ),
    "only hang-ups": ([record("cancelled")], {}, "inconclusive no_ok_request"),
    "only recorded hang-ups": ([record("cancelled")], {"phase": "replay"}, "passed"),
    "the same with no probe": ([record("cancelled")], {"phase": "replay", "probe": None}, "inconclusive no_ok_request"),
    "a level that was not reached": (ok(8, in_flight=3), {"concurrency": 4}, "inconclusive level_not_reached"),
    "a load that the cap held back": (ok(), {"more": CAPPED}, "inconclusive in_flight_cap"),
    "a schedule that was not kept": (ok(intended_s=0.0, start_s=0.3), {}, "inconclusive client_saturated"),
    "a late candidate": (ok(intended_s=0.0, start_s=0.3), {"phase": "shrink"}, "passed"),
    "an SLO that is met": (ok(), {"rules": {"slo": ["ttft.max<=100ms"]}}, "passed"),
    "an SLO that is missed": (ok(), {"rules": SLOW}, "failed slo"),
    "by less than the client's lag": (ok(), {"rules": SLOW, "more": lag_sample(40)}, "inconclusive client_saturated"),
    "by more than it": (ok(), {"rules": SLOW, "more": lag_sample(25)}, "failed slo"),
    "an SLO with no samples": (ok(ttft_ms=None), {"rules": SLOW}, "inconclusive slo_unmeasured"),
    "a floor that is missed": (ok(), {"rules": {"slo": ["requests_per_s>2"]}}, "failed slo"),
    "with the core full": (
        ok(),
        {"rules": {"slo": ["requests_per_s>2"]}, "more": lag_sample(cpu=1.0, seconds=5)},
        "inconclusive client_saturated",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_trials_verdict(name):
    records, trial, expected = CASES[name]
    judgement = judged(records, **trial)
    assert f"{judgement.verdict} {judgement.reason}".strip() == expected
    if judgement.verdict == "inconclusive" and "stopped" not in trial:
        assert explain(judgement).hint


def test_the_blame_goes_to_the_first_failure_that_counts():
    records = [record("throttled"), record(ERROR, error="first"), record(ERROR, error="second")]
    assert judged(records, rules={"allow": ["throttled"]}).record.error == "first"


@pytest.mark.parametrize(
    ("errors", "start", "certain"),
    [(10, {"requests": 100}, False), (11, {"requests": 100}, True), (4, {}, False), (12, {}, True)],
)
def test_a_failure_is_certain_once_no_later_request_could_undo_it(errors, start, certain):
    state = new_state(**TENTH)
    trial_stats = add_trial(state, ok(10) + [record(ERROR) for _ in range(errors)], ended=False, **start)
    assert failure_is_certain(trial_stats, state.rules) == certain


def run_of(*trials, end):
    state = new_state()
    for level, records in trials:
        add_trial(state, records, concurrency=level)
    state.end = end
    return judge_run(state)


BUDGET = End(stop_reason="max_duration", message="out of time")
PASS_1 = (1, ok())
FAIL_2 = (2, [record(ERROR, in_flight=2)])


@pytest.mark.parametrize(
    ("trials", "end", "expected"),
    [
        ([PASS_1], End(stop_reason="completed"), ("passed", "completed")),
        ([PASS_1], BUDGET, ("inconclusive", "max_duration")),
        ([PASS_1], None, ("interrupted", "killed")),
        ([], End(stop_reason="completed"), ("inconclusive", "completed")),
        ([(4, ok())], End(stop_reason="completed"), ("inconclusive", "level_not_reached")),
        ([FAIL_2, PASS_1], BUDGET, ("failed", "max_duration")),
        ([FAIL_2], End(stop_reason="interrupted", signal=2), ("failed", "interrupted")),
        ([FAIL_2], End(stop_reason="not_reproduced", message="no"), ("inconclusive", "not_reproduced")),
    ],
)
def test_a_runs_verdict(trials, end, expected):
    verdict = run_of(*trials, end=end)
    assert (verdict.verdict, verdict.stop_reason) == expected


def test_no_level_above_a_failure_counts_as_passing():
    verdict = run_of(PASS_1, (8, [record(ERROR)]), (4, ok(in_flight=4)), FAIL_2, end=None)
    assert (verdict.worst.level, verdict.highest_passing(below=verdict.worst.level)) == (2, 1)

"""Figures that the client's own lag, a buffering proxy or a few samples put in doubt."""

import random
import time

import pytest
from fastdigest import TDigest

import loadgen
from loadgen.commands.compare.summary import LoadedRun, compare_runs
from loadgen.load.measure import is_bunched
from loadgen.model.events import ClientLag, End, TokenGaps
from loadgen.model.request import Request
from loadgen.report.command import CommandReport
from loadgen.report.summary import summarize
from loadgen.store.stats import stored_digest
from tests.journals import add_trial, new_state, record
from tests.support import reader_for


def answers(count=40, users=1, ttft_ms=20.0, tpot_ms=2.0, tokens=11, noise=lambda: 1.0, **fields):
    """A closed loop."""
    records = []
    for _ in range(users):
        start_s = 0.0
        for _ in range(count // users):
            luck = noise()
            timings = {"ttft_ms": ttft_ms * luck, "tpot_ms": tpot_ms * luck}
            timings["latency_ms"] = (ttft_ms + tpot_ms * (tokens - 1)) * luck
            end_s = start_s + timings["latency_ms"] / 1000
            records.append(
                record(start_s=start_s, end_s=end_s, output_tokens=tokens, in_flight=users, **timings, **fields)
            )
            start_s = end_s
    return records


def run_of(records, lags_ms=(), slo=None, gaps_ms=()):
    state = new_state(slo=[slo] if slo else [])
    lag_samples = [ClientLag(trial=1, lag_ms=lag_ms, cpu=0.1, seconds=1.0) for lag_ms in lags_ms]
    gaps = [TokenGaps(trial=1, digest=stored_digest(TDigest.from_values(gaps_ms)))] if gaps_ms else []
    add_trial(state, records, more=lag_samples + gaps, concurrency=records[0].in_flight)
    state.add_event(End(stop_reason="completed"))
    return state


def summary_of(*arguments, **options):
    return summarize(run_of(*arguments, **options), CommandReport())


def compared(before, after):
    return compare_runs([LoadedRun(before, CommandReport()), LoadedRun(after, CommandReport())], 0.2, "compare")


ONCE = [1.0] * 9


@pytest.mark.parametrize(
    ("slo", "shape", "lags_ms", "expected"),
    [
        ("tpot.p99<5ms", {"tpot_ms": 20.0}, [20], "failed"),
        ("tpot.p99<5ms", {"tpot_ms": 20.0}, [200], "inconclusive"),
        ("tpot.p99<5ms", {"tpot_ms": 20.0, "tokens": 2}, [20], "inconclusive"),
        ("requests_per_s>30", {}, [], "failed"),
        ("requests_per_s>30", {}, [1500], "inconclusive"),
        ("requests_per_s>30", {}, [50], "failed"),
        ("output_tokens_per_s>5000", {"count": 400}, [1500, *ONCE], "failed"),
        ("ttft.p50<10ms", {}, [1500, *ONCE], "failed"),
        ("ttft.p50<10ms", {}, [30] * 10, "inconclusive"),
        ("ttft.mean<10ms", {"count": 400}, [30, *ONCE], "failed"),
        ("requests_per_s>30", {"count": 250}, [25] * 10, "inconclusive"),
        # A short lag counts beside a short figure.
        ("ttft.p90<8ms", {"ttft_ms": 16.0}, [14] * 10, "inconclusive"),
        ("ttft.p90<8ms", {"ttft_ms": 16.0}, [5] * 10, "failed"),
        ("ttft.p90<8ms", {"ttft_ms": 16.0}, [14, *ONCE], "failed"),
        ("ttft.p90<78ms", {"ttft_ms": 88.0}, [14] * 10, "inconclusive"),
        ("ttft.p90<200ms", {"ttft_ms": 205.0}, [14] * 10, "failed"),
    ],
)
def test_doubt_is_as_large_as_the_lag(slo, shape, lags_ms, expected):
    assert summary_of(answers(**shape), lags_ms, slo).verdict == expected


IN_FIVES = [0, 0, 0, 0, 100] * 80
ONE_BY_ONE = [5] * 400
A_FEW_MERGED = [0] * 40 + [2] * 360


@pytest.mark.parametrize(
    ("slo", "gaps_ms", "lags_ms", "expected"),
    [
        ("itl.p50<10ms", IN_FIVES, [80] * 10, "inconclusive"),
        ("itl.p50<2ms", IN_FIVES, [16] * 10, "inconclusive"),
        ("itl.p50<10ms", IN_FIVES, [80] * 1000, "inconclusive"),
        ("tpot.p50<10ms", IN_FIVES, [80] * 10, "inconclusive"),
        ("itl.mean<25ms", IN_FIVES, [80] * 10, "inconclusive"),
        ("tpot.mean<2.1ms", A_FEW_MERGED, [40] * 10, "inconclusive"),
        # The lag is too short to hide a miss.
        ("tpot.mean<2.1ms", A_FEW_MERGED, [0.5] * 10, "passed"),
        ("tpot.mean<2.5ms", A_FEW_MERGED, [40] * 10, "passed"),
        ("itl.p50<200ms", IN_FIVES, [80] * 10, "passed"),
        ("tpot.p50<20ms", IN_FIVES, [80] * 10, "passed"),
        ("itl.max<110ms", IN_FIVES, [80] * 10, "passed"),
        # The server itself sends several at a time.
        ("itl.p50<10ms", IN_FIVES, [2] * 10, "passed"),
        ("itl.p50<10ms", IN_FIVES, [500, *ONCE], "passed"),
        ("itl.p50<10ms", IN_FIVES, [80] * 40 + ONCE * 400, "passed"),
        # Nothing was read together.
        ("itl.p50<10ms", ONE_BY_ONE, [80] * 10, "passed"),
        ("tpot.p50<10ms", ONE_BY_ONE, [80] * 10, "passed"),
    ],
)
def test_tokens_that_were_read_together_pass_no_slo_that_they_may_have_missed(slo, gaps_ms, lags_ms, expected):
    assert summary_of(answers(), lags_ms, slo, gaps_ms).verdict == expected


@pytest.mark.parametrize(("slo", "expected"), [("tpot.p99<10ms", "inconclusive"), ("tpot.p50<10ms", "passed")])
def test_a_late_read_may_hide_all_of_a_short_answers_time(slo, expected):
    records = answers(97, tokens=501) + answers(3, tokens=4, tpot_ms=0.0)
    assert summary_of(records, [80] * 10, slo, IN_FIVES).verdict == expected


def test_one_lag_may_explain_the_slowest_request():
    records = answers(400) + answers(1, ttft_ms=220.0)
    assert summary_of(records, [200, *ONCE], "ttft.max<50ms").verdict == "inconclusive"


def test_one_lag_does_not_hide_a_fivefold_slowdown():
    slower = run_of(answers(ttft_ms=100.0, tpot_ms=10.0), lags_ms=[200, *ONCE])
    assert compared(run_of(answers()), slower).verdict == "failed"


def test_a_slowdown_within_the_lag_is_neither_a_regression_nor_a_pass():
    comparison = compared(run_of(answers()), run_of(answers(ttft_ms=100.0), lags_ms=[150] * 5))
    assert (comparison.verdict, comparison.regressions) == ("inconclusive", [])
    assert "held up" in comparison.message


@pytest.mark.parametrize(("users", "count"), [(2, 6), (4, 12)])
def test_a_few_rounds_show_a_fivefold_slowdown_and_nothing_in_noise(users, count):
    rng = random.Random(users)

    def level(slowdown):
        moment = slowdown * rng.uniform(1, 2)  # the machine's, which all requests of a short level share
        return run_of(answers(count, users, noise=lambda: moment * rng.uniform(1, 1.1)))

    assert {compared(level(1), level(1)).verdict for _ in range(20)} == {"passed", "inconclusive"}
    assert {compared(level(1), level(5.5)).verdict for _ in range(20)} == {"failed"}


HELD = {"ttft_ms": 700.0, "tpot_ms": 0.0, "tokens": 32, "bunched": True}


@pytest.mark.parametrize("slo", ["tpot.p99<15ms", "ttft.p99<100ms", "ttft.p99<5s", "itl.max<1s"])
def test_a_buffered_stream_has_no_token_times_to_judge(slo):
    summary = summary_of(answers(**HELD), [25] * 28, slo)
    assert (summary.verdict, summary.stop_reason) == ("inconclusive", "buffered")
    assert "buffered" in summary.message
    assert not summary.trials[0].slos[0].met


@pytest.mark.parametrize(
    ("slo", "expected"), [(None, "passed"), ("latency.p99<1s", "passed"), ("latency.p99<0.5s", "failed")]
)
def test_a_buffered_run_is_judged_on_the_rest_with_a_notice(slo, expected):
    summary = summary_of(answers(**HELD), slo=slo)
    assert summary.verdict == expected
    assert ["buffered" in warning for warning in summary.warnings] == [True]


def test_tokens_that_a_paused_client_found_waiting_were_not_buffered():
    summary = summary_of(answers(4, 4, **HELD), [650], "tpot.p99<15ms")
    assert summary.stop_reason == "client_saturated"
    assert not any("buffered" in warning for warning in summary.warnings)


ARRIVALS = {
    "held to its end": ([1.4] * 64, True),
    "held in blocks": ([0.35 * (1 + token // 16) for token in range(64)], True),
    "streamed": ([0.1 + 0.022 * token for token in range(64)], False),
    "a long prefill, then fast tokens": ([5 + 0.001 * token for token in range(64)], False),
    "a few tokens a step": ([0.1 * (1 + token // 4) for token in range(64)], False),
    "short": ([1.4] * 3, False),
    "instant": ([0.002] * 64, False),
}


@pytest.mark.parametrize("name", ARRIVALS)
def test_which_answers_arrived_together(name):
    stamps, expected = ARRIVALS[name]
    answer = reader_for("chat", Request(index=0)).answer
    for at in stamps:
        answer.add(answer.first, "a", at)
    assert is_bunched(record(latency_ms=stamps[-1] * 1000), answer) == expected


@pytest.mark.parametrize(("token_s", "fixed_s", "expected"), [(0.008, 0.0, "buffered"), (0.0, 0.15, "completed")])
def test_a_wait_that_does_not_grow_with_the_answer_is_not_buffering(mock, token_s, fixed_s, expected):
    def all_at_once(call):
        time.sleep(fixed_s + token_s * (call.body.get("max_tokens") or call.body["max_completion_tokens"]))
        call.good()

    server = mock(all_at_once, always=True)
    summary = loadgen.run(server.url, requests=2, input_tokens=24, output_tokens=64, slo="tpot.p99<5ms")
    assert summary.stop_reason == expected


@pytest.mark.parametrize(
    ("slo", "share", "verdict", "saturated"),
    [
        ("requests_per_s>8", 0.01, "failed", False),
        ("requests_per_s>8", 0.3, "failed", True),
        ("requests_per_s>8", 0.6, "inconclusive", True),
        ("requests_per_s>3", 0.6, "inconclusive", True),
        ("latency.p50<9s", 0.2, "passed", False),
        ("latency.p50<9s", 0.3, "inconclusive", True),
        ("latency.p50<0.5s", 0.3, "failed", True),
    ],
)
def test_users_that_wait_for_the_client_lower_the_rate_and_ease_the_timings(slo, share, verdict, saturated):
    records = [record(start_s=second, end_s=second + 1, latency_ms=1000, in_flight=4) for second in [*range(10)] * 4]
    state = new_state(slo=[slo])
    lag_sample = ClientLag(trial=1, lag_ms=5, cpu=0.5, seconds=1.0, waited_s=4 * share)
    add_trial(state, records, more=[lag_sample] * 10, concurrency=4)
    state.add_event(End(stop_reason="completed"))
    summary = summarize(state, CommandReport())
    assert (summary.verdict, summary.client.saturated) == (verdict, saturated)

"""How a soak is judged: windows and decay, on synthetic journals."""

import pytest

from loadgen.error_text import signature
from loadgen.model.events import ClientLag
from loadgen.model.record import Record
from loadgen.store.timeline import Timeline
from loadgen.verdict.decay import find_decay
from tests.synthetic_runs import NIGHT, compare_runs, soak_state, summarize

WINDOW = NIGHT / 48


def test_healthy_soaks_raise_no_alarm():
    for seed in range(16):
        summary = summarize(soak_state(seed, requests=(150, 300, 600, 2000)[seed % 4], slo=["ttft.p99<5s"]))
        assert (summary["verdict"], summary["decay"]) == ("passed", None), seed


@pytest.mark.parametrize("onset", [0.25, 0.5, 0.8])
@pytest.mark.parametrize("shape", ["step", "slope"])
def test_decay_is_caught_with_its_onset(shape, onset):
    start = onset * NIGHT
    for seed in range(2):
        state = soak_state(
            seed, 6000, lambda t: 1 if t < start else 3 if shape == "step" else 1 + 3 * (t - start) / (NIGHT - start)
        )
        summary = summarize(state)
        assert (summary["verdict"], summary["failure"]["outcome"], summary["decay"]["shape"]) == (
            "failed",
            "decay",
            shape,
        )
        assert summary["decay"]["onset_s"] == pytest.approx(start, abs=2 * WINDOW)


def test_mild_decay_is_reported_and_fails_only_beyond_the_limit():
    def mild(**settings):
        return summarize(soak_state(slowdown=lambda t: 1.6 if t > NIGHT / 2 else 1, **settings))

    assert (mild()["verdict"], mild(max_decay=0.3)["verdict"]) == ("passed", "failed")
    assert mild()["decay"]["change"] == pytest.approx(0.6, abs=0.2)


def test_what_is_not_decay():
    assert summarize(soak_state(slowdown=lambda t: 5 if 0.5 < t / NIGHT < 0.56 else 1))["decay"] is None
    assert summarize(soak_state(prompt=lambda t: 1 + 6 * t / NIGHT))["decay"] is None
    busy = soak_state(slowdown=lambda t: 4 if t > NIGHT / 2 else 1)
    for t in range(NIGHT // 2, NIGHT, 300):
        busy.add_event(ClientLag(t=t, trial=1, lag_ms=900, cpu=1.0, seconds=1))
    assert summarize(busy)["decay"] is None


def test_a_bad_ten_minutes_is_not_averaged_away():
    def bad(t):
        return 12000 < t < 12600

    scattered = soak_state(
        requests=9000, error=lambda t, rng: "x" if rng.random() < 0.005 else None, max_error_rate=0.01
    )
    assert summarize(scattered)["verdict"] == "passed"
    summary = summarize(
        soak_state(
            requests=9000, error=lambda t, rng: "x" if bad(t) and rng.random() < 0.25 else None, max_error_rate=0.01
        )
    )
    assert summary["totals"]["failures"] < 0.01 * summary["totals"]["requests"]
    assert (summary["verdict"], bad(summary["time_to_first_failure_s"])) == ("failed", True)
    summary = summarize(soak_state(requests=20000, slowdown=lambda t: 8 if bad(t) else 1, slo=["tpot.p90<100ms"]))
    assert (summary["trials"][0]["slos"][0]["met"], summary["failure"]["outcome"], summary["failure"]["at_s"]) == (
        True,
        "slo",
        12000,
    )


def test_errors_with_different_ids_are_one_signature_and_the_table_is_bounded():
    alike = ["request cmpl-{} at 10.0.0.{}:80 failed.", "request cmpl-AbCdEf{} at 0x7f{} failed."]
    assert len({signature(text.format(n, n)) for text in alike for n in range(300)}) == 1
    assert signature("out of memory") != signature("out of blocks")
    errors = summarize(soak_state(error=lambda t, rng: "".join(rng.choices("ghijklmnop", k=9))))["errors"]
    assert (len(errors), errors[0]["signature"]) == (101, "(other messages)")


def test_two_nights_differ_only_beyond_noise_and_tolerance():
    before = soak_state(0)
    assert all(compare_runs(before, soak_state(seed), 0.1)["verdict"] == "passed" for seed in range(1, 5))
    slower = soak_state(1, slowdown=lambda t: 1.3)
    assert (compare_runs(before, slower, 0.1)["exit_code"], compare_runs(before, slower, 0.5)["exit_code"]) == (1, 0)
    assert compare_runs(slower, before, 0.1)["verdict"] == "passed"


def test_a_failed_night_does_not_pass_against_one_with_no_verdict():
    cut_short = soak_state()
    cut_short.end = cut_short.trials[1].end = None
    failing = soak_state(error=lambda t, rng: "out of memory" if rng.random() < 0.01 else None)
    assert compare_runs(cut_short, failing, 0.1)["exit_code"] == 3


def test_the_settling_of_an_opening_burst_is_not_decay():
    windows = Timeline(1.0, 48, fixed=True)
    for n in range(480):  # the whole soak lasts only three times as long as a request
        record = Record(index=n, start_s=0, end_s=n / 10, outcome="ok", ttft_ms=50, tpot_ms=5 + n / 20, latency_ms=16e3)
        windows.add(record, False, False)
    assert find_decay(windows, [], 1.0, closed=True) is None

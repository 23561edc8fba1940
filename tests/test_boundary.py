"""The ramp's search, on a fake bench."""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.commands.ramp.levels import Ladder, doubling
from loadgen.commands.ramp.search import find_boundary
from loadgen.commands.ramp.trials import ResumedExecutor
from loadgen.model.executor import Undecided
from loadgen.model.judgement import Judgement
from tests.fake_executor import FakeExecutor, occurrence

PREFLIGHT_WEAR = 5


def server(fails):
    """`fails(level, wear)` is asked for each request."""

    def behave(executor, trial, source):
        failed = False
        while not failed and executor.sent < trial.requests:
            executor.count()
            failed = fails(trial.concurrency, executor.wear)
        executor.count(max(0, trial.concurrency - executor.sent))  # the rest of the opening burst had left too
        return occurrence() if failed else None

    return FakeExecutor(behave, wear=PREFLIGHT_WEAR)


def search(fails, levels=None, **ladder):
    executor = server(fails)
    executor.forecasts = []
    ladder = Ladder(levels or doubling(256), **ladder)
    conclusion = anyio.run(find_boundary, executor, None, ladder, executor.forecasts.append)
    return (
        (conclusion.stop_reason, conclusion.depends_on),
        min(levels_of(executor, failed=True), default=None),
        executor,
    )


def levels_of(executor, failed):
    return [result.start.concurrency for result in executor.results if result.failed == failed]


def test_doubling_ends_on_the_top():
    assert (doubling(1), doubling(8), doubling(12)) == ([1], [1, 2, 4, 8], [1, 2, 4, 8, 12])


@given(st.integers(1, 255), st.sampled_from([None, [8, 64, 256], [256]]))
def test_a_limit_is_found_exactly_and_both_sides_are_confirmed(limit, levels):
    conclusion, lowest, executor = search(lambda level, _: level > limit, levels)
    assert (conclusion, lowest) == (("boundary_found", "load"), limit + 1)
    assert levels_of(executor, failed=True).count(limit + 1) >= 2
    assert (executor.trials[-1].concurrency, executor.results[-1].failed) == (limit, False)
    assert executor.trials[-1].requests >= max(24, 3 * (limit + 1))
    climbed = next(n for n, result in enumerate(executor.results, 1) if result.failed)
    assert len(executor.results) - climbed <= executor.forecasts[0].trials


@given(st.integers(1, 255), st.integers(1, 32))
def test_the_bracket_is_no_wider_than_the_resolution(limit, resolution):
    _, lowest, executor = search(lambda level, _: level > limit, resolution=resolution)
    assert 0 < lowest - max(levels_of(executor, failed=False)) <= resolution


def test_a_healthy_server_is_only_climbed():
    conclusion, lowest, executor = search(lambda *_: False)
    assert (conclusion, lowest, len(executor.results)) == (("max_concurrency", None), None, 9)


def test_failing_alone_is_the_requests_doing():
    assert search(lambda *_: True, [8, 64])[:2] == (("boundary_found", "request"), 1)


@given(st.integers(12, 1500))
def test_wear_never_fakes_a_boundary(lasts):
    assert search(lambda _, wear: wear > lasts)[0] == ("history", "history")


def test_one_round_is_one_burst_at_every_level():
    _, _, executor = search(lambda level, _: level > 5, rounds=1)
    assert all(trial.requests == trial.concurrency for trial in executor.trials if not trial.phase.resent)


def test_a_trial_with_no_verdict_ends_the_search():
    executor = FakeExecutor(lambda _, trial, __: Judgement("inconclusive", "quota") if trial.concurrency == 4 else None)
    with pytest.raises(Undecided, match="quota"):
        anyio.run(find_boundary, executor, None, Ladder(doubling(64)), print)
    assert len(executor.trials) == 3


@given(st.integers(0, 12))
def test_a_resumed_search_runs_only_the_trials_that_were_left(done):
    conclusion, _, whole = search(lambda level, _: level > 22)
    later = server(lambda level, _: level > 22)
    resumed = anyio.run(find_boundary, ResumedExecutor(later, whole.results[:done]), None, Ladder(doubling(256)), id)
    assert (resumed[:2], later.trials) == (conclusion, whole.trials[done:])


def test_suspects_of_people_who_pause_are_not_sent_as_a_crowd():
    _, _, executor = search(lambda level, wear: level > 40, thinks=True)
    assert {trial.concurrency for trial in executor.trials if trial.phase.resent} == {1}

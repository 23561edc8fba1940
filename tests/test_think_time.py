"""Users who pause, mostly over a fake server in virtual time."""

from array import array
from itertools import pairwise

import pytest
from msgspec.structs import replace
from pytest import approx

import loadgen
from loadgen.commands.soak.view import SoakReport
from loadgen.config.values import think_time_of
from loadgen.load.engine import Engine
from loadgen.model.trial import CANDIDATE, CLIMB, PLAYBACK, RERUN, RESEND, ThinkTime
from loadgen.report.summary import summarize
from loadgen.workload.recorded import Rebuilt, Stretch
from tests.journals import add_trial, new_state, record
from tests.support import TINY
from tests.test_engine import TICK, Endless, Reply, Rows, ask, make_job, run


def thinking(low, high=None, seed=0):
    return replace(make_job(), think=ThinkTime(low, high or low), seed=seed)


def test_a_user_pauses_between_requests_and_turns_and_not_after_the_last():
    done = run(Endless(turns=2), job=thinking(5), concurrency=1, requests=3)
    assert done.turns == [(0, 0), (0, 1), (1, 0)]
    assert done.send_times == approx([0, 6, 12])
    assert done.ended_at == approx(13)


@pytest.mark.parametrize(("users", "low", "high"), [(1, 4, 4), (3, 4, 4), (60, 4, 4), (60, 1, 7), (60, 0, 8)])
def test_three_rounds_give_the_rate_of_littles_law(users, low, high):
    done = run(script=lambda _: Reply(answer_s=0.5), job=thinking(low, high), concurrency=users, requests=3 * users)
    trial_stats = add_trial(new_state(), done.records, concurrency=users, thinks=True, think_s=4.0)
    assert len(done.records) / trial_stats.seconds == approx(users / 4.5, rel=0.08)
    assert done.peak <= max(1, users / 3)


def test_workers_share_out_the_same_arrivals():
    def arrivals(**share):
        return run(job=thinking(8), concurrency=6, requests=6, **share).send_times

    assert sorted(arrivals(part=0, parts=2) + arrivals(part=1, parts=2)) == approx(arrivals())


def test_pauses_follow_from_the_seed():
    first, again, other = (run(job=thinking(1, 5, seed), concurrency=1, requests=6).send_times for seed in (1, 1, 2))
    assert first == again != other
    assert all(2 <= later - earlier <= 6 for earlier, later in pairwise(first))


@pytest.mark.parametrize(
    ("source", "trial", "end"),
    [
        (Endless(), {"duration": 3}, 3),
        (Endless(turns=2), {"duration": 3}, 3),
        (Endless(), {"at": {2: Engine.stop}}, 2),
        (Endless(turns=2), {"at": {2: Engine.abort}}, 2),
        (Endless(turns=2), {"requests": 1}, 1),
        (Rows(ask(0)), {}, 1),
    ],
)
def test_no_pause_holds_up_the_end(source, trial, end):
    done = run(source, job=thinking(100), concurrency=4, **trial)
    assert (done.ended_at, done.turns) == (approx(end, abs=TICK), [(0, 0)])


def test_a_ramps_last_conversation_is_finished():
    done = run(Endless(turns=2), job=thinking(5), concurrency=1, requests=1, whole_conversations=True)
    assert done.send_times == approx([0, 6])


def test_an_open_loop_pauses_between_turns_only_and_ends_on_time():
    done = run(Endless(turns=2), job=thinking(2.5), rate=1, arrivals="constant", duration=5)
    assert done.send_times == approx([0, 1, 2, 3, 3.5, 4, 4.5], abs=0.002)
    assert done.ended_at == approx(5.5, abs=0.002)


def test_a_files_own_delay_replaces_the_pause():
    assert run(Rows(ask(0, turns=2, think_s=2)), job=thinking(5), concurrency=1).send_times == approx([0, 3])


@pytest.mark.parametrize(("retry_after", "second"), [(b"2", 6), (b"9", 10)])
def test_a_refused_user_waits_for_the_longer_of_the_two(retry_after, second):
    refusal = Reply(status=429, retry_after=retry_after)
    assert run(script=lambda _: refusal, job=thinking(5), concurrency=1, requests=2).send_times == approx([0, second])


def test_only_a_fair_load_pauses():
    phases = (CLIMB, RESEND, RERUN, PLAYBACK, CANDIDATE)
    assert [phase for phase in phases if thinking(1).think_in(phase)] == [CLIMB]
    assert [think_time_of(text) for text in (None, "0s", "0s..2s")] == [None, None, (0, 2)]


def test_a_replay_keeps_the_pauses_between_turns():
    job = thinking(1, 5, seed=3)
    stretch = Stretch(0, 1, True, array("d", [0.0]), array("H", [2]))
    replayed = run(Rebuilt(Endless(turns=3), [stretch], 0, job.think, job.seed))
    assert replayed.send_times == approx(run(Endless(turns=3), job=job, concurrency=1, requests=3).send_times)


def test_the_pause_before_a_hang_is_not_downtime():
    state = new_state("soak", duration=100)
    hung = record("timeout", start_s=90.0, end_s=100.0, silent_s=10.0)
    add_trial(state, [record(), hung], phase="soak", concurrency=1, thinks=True, think_s=89.0)
    assert summarize(state, SoakReport()).availability == approx(0.9)


def test_a_connection_that_the_server_closed_during_a_pause_is_no_failure(mock):
    server = mock()
    server.idle_timeout = 0.1
    summary = loadgen.run(server.url, requests=4, think_time="90ms..130ms", **TINY)
    assert (summary.verdict, summary.totals.outcomes) == ("passed", {"ok": 4})

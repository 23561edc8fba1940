"""The engine over a fake server, in virtual time."""

import asyncio
import re
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, count, islice
from types import SimpleNamespace

import httpx
import pytest
from pytest import approx

from loadgen.load.engine import Engine
from loadgen.model.answers import ClientLagSample, Ended, Sent
from loadgen.model.endpoint import Dialect, Endpoint, Job, Target, Timeouts
from loadgen.model.request import NextTurn, Request, Skipped
from loadgen.model.trial import SINGLE, Trial
from tests.support import delta, sse
from tests.virtual_time import run_in_virtual_time

TICK = 0.021  # the engine looks at its clock every 20 ms
NEVER = 10_000


def make_job(**timeouts):
    target = Target(base="http://server")
    return Job(target=target, endpoint=Endpoint(dialect=Dialect(api="chat")), timeouts=Timeouts(**timeouts))


def ask(index, turns=1, think_s=0.0, **fields):
    messages = [{"role": "user", "content": f"request-{index}"}]
    follow_ups = [NextTurn("and then?", 3, 4, think_s)] * (turns - 1)
    return Request(index=index, messages=messages, input_tokens=3, output_tokens=4, follow_ups=follow_ups, **fields)


class Endless:
    def __init__(self, **fields):
        self.fields = fields

    def requests(self, first, part, parts):
        return (ask(index, **self.fields) for index in count(first + part, parts))


class Rows:
    def __init__(self, *rows):
        self.rows = rows

    def requests(self, first, part, parts):
        return islice(self.rows, part, None, parts)


@dataclass
class Reply:
    connect_s: float = 0.0
    answer_s: float = 1.0
    status: int = 200
    retry_after: bytes | None = None
    refused: bool = False
    stalls: bool = False


class FakeHttp:
    """Gives each request the reply that `script` has for its index."""

    def __init__(self, script):
        self.script = script
        self.built_in_pass = Counter()
        self.sent_in_pass = Counter()
        self.closed = False
        self.transport = SimpleNamespace(has_kernel_clock=False)

    async def send(self, path, body, listener, dialect, delay_read):
        loop = asyncio.get_running_loop()
        reply = self.script(int(re.search(rb"request-(\d+)", body)[1]))
        self.built_in_pass[loop.passes] += 1
        await asyncio.sleep(reply.connect_s)
        if reply.refused:
            raise httpx.ConnectError("refused")
        await listener.ready()
        self.sent_in_pass[loop.passes] += 1
        listener.on_sent(loop.time(), False, False)
        await asyncio.sleep(reply.answer_s)
        listener.on_head(reply.status, {b"retry-after": reply.retry_after} if reply.retry_after else {})
        if reply.status != 200:
            listener.on_body(b'{"error": "no"}', loop.time())
            return
        listener.on_body(sse(delta(content="a")), loop.time())
        if reply.stalls:
            await asyncio.sleep(NEVER)
        listener.on_body(sse(delta("stop")), loop.time())

    def catch_up(self):
        """It puts off no read."""

    def close_idle(self):
        self.closed = True


@dataclass
class Run:
    events: list
    http: FakeHttp
    ended_at: float

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def records(self):
        return [event.record for event in self.all(Ended)]

    @property
    def outcomes(self):
        return Counter(record.outcome for record in self.records)

    @property
    def indexes(self):
        return sorted(event.request.index for event in self.all(Sent))

    @property
    def turns(self):
        return sorted((event.request.index, event.request.turn) for event in self.all(Sent))

    @property
    def send_times(self):
        return [event.at for event in self.all(Sent)]

    @property
    def peak(self):
        return max(accumulate(isinstance(event, Sent) - isinstance(event, Ended) for event in self.events))

    def in_flight(self, at):
        return sum(record.start_s <= at < record.end_s for record in self.records)


def run(source=None, script=lambda index: Reply(), *, at=None, start=None, job=None, **trial):
    """Run one trial. `at` maps a time to something to do to the engine then."""
    events = []
    http = FakeHttp(script)

    async def main():
        loop = asyncio.get_running_loop()
        engine = Engine(job or make_job(), http, source or Endless(), Trial(phase=SINGLE, **trial), events.append)
        for seconds, action in (at or {}).items():
            loop.call_at(seconds, action, engine)
        await engine.run(start)
        return loop.time()

    return Run(events, http, run_in_virtual_time(main))


def test_the_level_is_held_and_never_exceeded():
    done = run(script=lambda index: Reply(answer_s=0.1 + index % 7 / 10), concurrency=5, duration=5)
    assert done.peak == 5
    assert {done.in_flight(0.013 + n / 10) for n in range(49)} == {5}
    assert max(done.send_times) <= 5 + TICK
    assert set(done.outcomes) == {"ok"}
    assert done.http.closed


def test_the_burst_waits_for_its_slowest_connection_and_leaves_together():
    done = run(script=lambda index: Reply(connect_s=index / 10), concurrency=6, requests=6)
    assert done.send_times == approx([0.5] * 6)
    assert list(done.http.sent_in_pass.values()) == [6]


def test_the_burst_does_not_wait_for_a_connection_that_failed():
    done = run(script=lambda index: Reply(refused=index == 1), concurrency=3, requests=3)
    assert done.outcomes == {"ok": 2, "unreachable": 1}


@pytest.mark.parametrize(("tokens", "batches"), [(0, [64, 64, 2]), (2000, [32, 32, 32, 32, 2])])
def test_a_large_burst_lets_reads_in_and_more_often_with_long_prompts(tokens, batches):
    rows = [ask(index) for index in range(130)]
    for row in rows:
        row.input_tokens = tokens
    done = run(Rows(*rows), concurrency=130)
    assert list(done.http.sent_in_pass.values()) == batches


def test_the_burst_and_the_duration_wait_for_the_start():
    async def start():
        await asyncio.sleep(3)
        return 3.0

    done = run(start=start, concurrency=2, duration=1.5)
    assert done.send_times == approx([3, 3, 4, 4])


@pytest.mark.parametrize("load", [{"concurrency": 4}, {"concurrency": 50}, {"rate": 20}], ids=str)
def test_exactly_the_requests_asked_for_are_sent(load):
    assert run(requests=11, first_index=100, **load).indexes == list(range(100, 111))


def test_the_workers_shares_add_up_to_the_level_and_the_count():
    shares = [run(concurrency=8, requests=23, part=part, parts=3) for part in range(3)]
    assert [share.peak for share in shares] == [3, 3, 2]
    assert sorted(index for share in shares for index in share.indexes) == list(range(23))


def test_the_workers_shares_add_up_to_one_schedule():
    def due(part, parts):
        done = run(rate=20, duration=2, part=part, parts=parts)
        return {record.index: record.intended_s for record in done.records}

    whole = due(0, 1)
    assert len(whole) > 20
    assert due(0, 3) | due(1, 3) | due(2, 3) == whole


def test_an_open_loop_keeps_its_times_however_slow_the_server():
    done = run(script=lambda index: Reply(connect_s=0.2, answer_s=5), rate=10, arrivals="constant", duration=2)
    due = [0.2 + n / 10 for n in range(20)]  # the clock starts once the first requests have connected
    assert done.send_times == approx(due, abs=0.001)
    assert [record.intended_s for record in done.records] == approx(due)


def test_each_turn_counts_as_a_request():
    done = run(Endless(turns=3), concurrency=1, requests=5)
    assert done.turns == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)]


def test_whole_conversations_count_once():
    done = run(Endless(turns=3), concurrency=1, requests=2, whole_conversations=True)
    assert done.turns == [(index, turn) for index in range(2) for turn in range(3)]


def test_a_later_turn_waits_for_the_user_and_carries_the_answer():
    done = run(Rows(ask(0, turns=2, think_s=2)), concurrency=1)
    assert done.send_times == approx([0, 3])
    assert b'{"role":"assistant","content":"a"}' in done.all(Sent)[1].request.body


def test_a_failed_turn_ends_its_conversation():
    done = run(Endless(turns=3), lambda index: Reply(status=500), concurrency=1, requests=2)
    assert done.turns == [(0, 0), (1, 0)]


LOADS = pytest.mark.parametrize("load", [{"concurrency": 3}, {"rate": 5, "arrivals": "constant"}], ids=str)


@LOADS
def test_stop_sends_no_more_and_lets_open_requests_finish(load):
    done = run(at={0.5: Engine.stop}, **load)
    assert done.indexes == [0, 1, 2]
    assert done.outcomes == {"ok": 3}


@LOADS
def test_abort_cancels_open_requests(load):
    done = run(at={0.5: Engine.abort}, **load)
    assert done.outcomes == {"cancelled": 3}
    assert [record.end_s for record in done.records] == approx([0.5] * 3)


def test_a_stop_before_the_burst_sends_nothing():
    done = run(script=lambda index: Reply(connect_s=index), at={0.5: Engine.stop}, concurrency=3)
    assert done.indexes == []
    assert done.records == []


def test_a_stop_does_not_wait_for_a_user_who_is_thinking():
    done = run(Endless(turns=2, think_s=60), at={2: Engine.stop}, concurrency=1)
    assert done.turns == [(0, 0)]
    assert done.ended_at == approx(2)


@pytest.mark.parametrize("load", [{"concurrency": 2}, {"rate": 2, "arrivals": "constant"}], ids=str)
def test_the_grace_lets_quick_answers_finish_and_cuts_off_slow_ones(load):
    done = run(script=lambda index: Reply(answer_s=(2, 50)[index]), duration=1, grace=2, **load)
    assert done.outcomes == {"ok": 1, "cancelled": 1}
    assert done.ended_at == approx(3, abs=TICK)


def test_with_no_grace_the_last_answer_is_awaited():
    done = run(script=lambda index: Reply(answer_s=20), concurrency=1, duration=1)
    assert done.outcomes == {"ok": 1}


@pytest.mark.parametrize(("stalls", "outcomes"), [(True, {"stalled": 1, "cancelled": 1}), (False, {"ok": 2})])
def test_a_stopping_trial_gives_up_on_its_queue_only_once_the_server_has_hung(stalls, outcomes):
    replies = [Reply(stalls=stalls), Reply(answer_s=30)]
    done = run(script=replies.__getitem__, at={0.5: Engine.stop}, job=make_job(stall=2), concurrency=2)
    assert done.outcomes == outcomes


def test_arrivals_beyond_the_cap_are_skipped_and_not_delayed():
    done = run(script=lambda index: Reply(answer_s=0.45), rate=10, arrivals="constant", requests=10, max_in_flight=2)
    assert done.indexes == [0, 1, 5, 6]
    assert done.all(Skipped) == [Skipped("cap")] * 6
    assert done.outcomes == {"ok": 4}


def test_the_workers_share_the_cap():
    assert [run(rate=100, requests=30, max_in_flight=5, part=part, parts=2).peak for part in range(2)] == [3, 2]


def test_a_replay_waits_at_its_ceiling_and_keeps_the_later_gaps():
    rows = [ask(index, at=at, ceiling=2) for index, at in enumerate([0, 0, 0.1, 0.6])]
    done = run(Rows(*rows))
    assert done.peak == 2
    assert done.send_times == approx([0, 0, 1, 1.5], abs=0.003)
    assert done.all(Skipped) == []


@LOADS
def test_skipped_rows_are_reported_and_do_not_count(load):
    bad = Skipped("bad_row", "line 1")
    done = run(Rows(bad, ask(0), bad, ask(1), ask(2), bad), requests=2, **load)
    assert done.indexes == [0, 1]
    assert done.all(Skipped) == [bad, bad]


@LOADS
@pytest.mark.parametrize("rows", [0, 2, 5])
def test_a_drained_source_ends_the_trial(load, rows):
    done = run(Rows(*map(ask, range(rows))), duration=100, **load)
    assert done.indexes == list(range(rows))
    assert done.ended_at < 2.1


@pytest.mark.parametrize(
    ("reply", "wait"),
    [
        (Reply(status=429, retry_after=b"7"), 7),
        (Reply(status=429), 0.1),
        (Reply(connect_s=1, refused=True), 0.1),
        (Reply(status=500, retry_after=b"7"), 0),
    ],
    ids=["retry-after", "throttled", "unreachable", "server-error"],
)
def test_a_refused_user_backs_off(reply, wait):
    done = run(script=[reply, Reply()].__getitem__, concurrency=1, requests=2)
    assert done.send_times[-1] == approx(1 + wait)


def told_to_wait(index):
    return Reply(status=429, retry_after=b"60")


def test_retry_after_is_not_awaited_with_nothing_left_to_send():
    assert run(script=told_to_wait, concurrency=1, requests=1).ended_at == approx(1)
    assert run(Rows(ask(0)), told_to_wait, concurrency=2).ended_at == approx(1)
    assert run(script=told_to_wait, concurrency=1, duration=2).ended_at == approx(2, abs=TICK)


def test_retry_after_does_not_slow_a_schedule():
    done = run(script=told_to_wait, rate=0.5, arrivals="constant", requests=3)
    assert done.send_times == approx([0, 2, 4], abs=0.001)
    assert done.ended_at == approx(5, abs=0.001)


def test_pulses_cover_the_trial_and_show_when_the_client_was_held_up():
    def hold_up(engine):
        asyncio.get_running_loop().block(0.3)

    done = run(script=lambda index: Reply(answer_s=2.5), at={1.5: hold_up}, concurrency=1, requests=1)
    lag_samples = done.all(ClientLagSample)
    assert [lag_sample.lag_ms for lag_sample in lag_samples] == approx([0, 300, 0], abs=TICK * 1000)
    assert sum(lag_sample.seconds for lag_sample in lag_samples) == approx(2.5, abs=0.001)


@pytest.mark.parametrize(("part", "parts"), [(0, 1), (0, 7), (3, 7), (1, 14)])
def test_every_worker_catches_up_in_small_batches(part, parts):
    """One request a pass never catches up, and all in one pass holds up reads."""
    done = run(Endless(at=0.0), requests=28 * parts, part=part, parts=parts)
    assert max(done.http.built_in_pass.values()) == 7

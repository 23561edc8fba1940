"""Requests that wait for those before them, name their own protocol, or are read slowly."""

import asyncio
import json
import socket

import anyio
import pytest
from msgspec.structs import replace
from pytest import approx

from loadgen.commands.shrink.command import _requests_of
from loadgen.commands.shrink.search import repeated, suspects_in
from loadgen.errors import UsageError
from loadgen.load.exchange import Exchange, Sender
from loadgen.model.answers import Seen
from loadgen.model.endpoint import Dialect, Target
from loadgen.model.failure import Failure, Occurrence, SnapshotEntry
from loadgen.model.request import PLAIN, in_order, waves_of
from loadgen.model.run import Run
from loadgen.net.client import Http
from loadgen.protocols.bodies import encode, greedy, route_of
from loadgen.reduce.bodies import FIELD, OTHER_API, BodyEditor, is_burst, shape
from loadgen.reduce.case import edited, requests_in, without_places
from loadgen.report.failures import describe_incident
from loadgen.store.flight import Snapshot
from loadgen.store.incidents import read_incident, write_incident
from loadgen.workload.recorded import Retimed, Script
from tests.support import delta, sse
from tests.test_engine import Reply, Rows, ask, make_job, run

JOB = make_job()
TWO_WAVES = (ask(0), ask(1, at=0.5), ask(2, waits=True), ask(3, at=0.25))


def times(requests):
    return [[request.at for request in wave] for wave in waves_of(requests)]


def test_a_wave_is_connected_and_timed_only_once_all_before_it_have_ended():
    done = run(Rows(*TWO_WAVES), lambda index: Reply(connect_s=0.1 if index == 2 else 0))
    assert done.send_times == approx([0, 0.5, 1.6, 1.85], abs=0.01)
    assert done.outcomes == {"ok": 4}


def test_no_wave_opens_after_a_stop_or_past_the_duration():
    assert run(Rows(*TWO_WAVES), at={1.2: lambda engine: engine.stop()}).indexes == [0, 1]
    assert run(Rows(*TWO_WAVES), duration=1.2).indexes == [0, 1]


def test_a_wave_follows_one_that_could_not_connect():
    done = run(Rows(*TWO_WAVES), lambda index: Reply(refused=index < 3))
    assert done.outcomes == {"unreachable": 3, "ok": 1}


def test_shrink_takes_a_recording_in_its_waves_and_trusts_no_filler_to_be_replaceable():
    recorded = Script(tuple(replace(request, kind=PLAIN) for request in TWO_WAVES))
    case = _requests_of(recorded, JOB, Occurrence(Failure(outcome="server_error")))
    assert times(case) == [[0, 0.5], [0, 0.25]]
    assert PLAIN not in {request.kind for request in case}


def test_waves_outlast_retiming_and_every_cut():
    assert times(Retimed(Script(TWO_WAVES), 2, 10, None, None).requests(0)) == [[0, 0.25], [0, 0.125]]
    assert times(in_order([ask(0, at=1), ask(1), ask(2, at=3, waits=True), ask(3, at=2)])) == [[0, 1], [2, 3]]
    editor = BodyEditor(JOB.endpoint, 0)
    case = editor.tidy(waves_of(TWO_WAVES))
    together = edited(case, editor.without_delay)

    def times_sent(waves):
        return times(requests_in(editor.tidy(waves)))

    assert times_sent(without_places(case, [2])) == [[0, 0.5], [0.25]]
    assert times_sent(without_places(case, [0])) == [[0], [0, 0.25]]
    assert times_sent(together) == [[0, 0], [0, 0]]
    assert times_sent(repeated(case, 2)) == times(TWO_WAVES) * 2
    assert not is_burst(together)
    assert is_burst(editor.tidy(without_places(together, [0, 1])))


def test_an_incident_keeps_waves_protocols_and_pauses(tmp_path):
    odd = replace(TWO_WAVES[3], api="completions", read_pause_s=0.5, estimated=True)
    case = [encode(request, JOB.dialect) for request in (*TWO_WAVES[:3], odd)]
    roles = ["lead_up", "lead_up", "overlap", "failed"]
    snapshot = Snapshot([SnapshotEntry(Seen(request, 7.0 + request.index), roles[request.index]) for request in case])
    incident = describe_incident(
        Run(command="hunt", settings={}), JOB, snapshot, Failure(outcome="server_error"), [], None
    )
    write_incident(tmp_path, incident, [request.body for request in case], [], [])
    incident, read = read_incident(tmp_path)
    assert list(map(shape, read)) == list(map(shape, case))
    assert (read[3].estimated, incident.holds_user_prompts) == (True, False)
    assert suspects_in(incident, list(read)) == (list(read), read[3], list(read[2:]))
    incident.requests[0].api = "triton"
    write_incident(tmp_path, incident, [request.body for request in case], [], [])
    with pytest.raises(UsageError, match="mixes the triton API"):
        read_incident(tmp_path)


def test_a_request_is_spelt_and_routed_for_its_own_protocol():
    dialect = Dialect(api="chat", limit_field="max_completion_tokens")
    request = encode(ask(0, api="completions"), dialect)
    assert route_of(request, dialect) == "/v1/completions"
    fields = json.loads(greedy(request, dialect, logprobs=True).body)
    assert fields == {"prompt": "request-0", "max_tokens": 4, "stream": True, "temperature": 0, "logprobs": 5}


def test_edits_leave_a_request_valid():
    editor = BodyEditor(JOB.endpoint, 0)
    params = {"logprobs": True, "top_logprobs": 2, "tools": [], "tool_choice": "auto"}
    request = encode(ask(0, params=params), JOB.dialect)
    assert editor.options(editor.without(request, {(FIELD, "logprobs")})).keys() == {"tools", "tool_choice"}
    assert editor.options(editor.without(request, {(FIELD, "tools")})).keys() == {"logprobs", "top_logprobs"}
    filler = editor.filler(encode(ask(0, api="completions"), JOB.dialect), 8, 0)
    moved = editor.without(filler, {OTHER_API})
    assert moved.api is None
    assert json.loads(moved.body)["messages"][0]["content"] == json.loads(filler.body)["prompt"]
    assert "prompt" not in json.loads(moved.body)


@pytest.mark.parametrize("stock", [False, True])
def test_a_slow_reader_holds_the_server_back_and_does_not_blame_it(stock):
    pause_s = 0.15
    held_s = []

    async def serve(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        await reader.readuntil(b"}")
        began = anyio.current_time()
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + sse(delta(content="a")))
        writer.write((b":" + b"x" * 1000 + b"\n\n") * 2000 + sse(delta("stop")))
        await writer.drain()
        held_s.append(anyio.current_time() - began)
        writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            target = Target(base=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            sender = Sender(replace(JOB, target=target), Http(target, stock), lambda event: None)
            return await Exchange(sender, encode(ask(0, read_pause_s=pause_s), JOB.dialect)).run()

    record = anyio.run(main).record
    assert (record.outcome, record.tpot_ms) == ("ok", None)
    assert held_s[0] >= 0.9 * pause_s


def test_a_slow_readers_pause_is_no_stall_but_silence_after_it_is():
    done = run(Rows(ask(0, read_pause_s=5)), lambda index: Reply(stalls=True), job=make_job(stall=1))
    (record,) = done.records
    assert record.outcome == "stalled"
    assert record.end_s > 1 + 5 + 1
    assert record.onset_s == approx(1 + 5, abs=0.01)

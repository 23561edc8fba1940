"""One page for each state that a report can be in. Each function fills a folder, which then holds report.html.

Most write a journal by hand, which is quick and gives exact figures. The rest need a server.
"""

import random
import threading
from contextlib import closing, contextmanager

from loadgen.model import events
from loadgen.model.failure import Aftermath
from loadgen.model.request import CANARY, CANARY_TURN
from loadgen.store.folder import write_json
from loadgen.store.journal import Journal
from loadgen.store.state import RunState
from tests.journals import add_trial, new_state, record
from tests.support import TINY_FLAGS, TOGETHER, Mock, Sim, cli, delta, sse
from tests.synthetic_hunts import COMPLETED, EPISODES, SURVEY, found, rechecked, stored_hunt, suspected
from tests.synthetic_runs import soak_state
from tests.test_reports import HOSTILE

SLO = "latency.p50<1s"
LONG_WORD = "unbroken" * 40  # it must wrap, or the page would scroll sideways


class StoredState(RunState):
    """Also writes what it is given to a journal."""

    def __init__(self, run, folder):
        super().__init__(run, folder)
        folder.mkdir()
        write_json(folder / "run.json", run)
        self.journal = Journal(folder)

    def add_event(self, event):
        super().add_event(event)
        self.journal.event(event)

    def add_record(self, each):
        super().add_record(each)
        self.journal.record(each)


@contextmanager
def stored(folder, command, stop_reason="completed", **settings):
    state = StoredState(new_state(command, **settings).run, folder)
    with closing(state.journal):
        yield state
        state.add_event(events.End(t=state.now_s, stop_reason=stop_reason))


def run_cli(*words):
    done = cli(*words)
    assert done.returncode in (0, 1, 3), done.stderr


def answered(start_s, latency_ms, users, **fields):
    usual = {"ttft_ms": latency_ms / 2, "tpot_ms": latency_ms / 20, "input_tokens": 100, "output_tokens": 11}
    times = {"start_s": start_s, "end_s": start_s + latency_ms / 1000, "latency_ms": latency_ms}
    return record(in_flight=users, **usual | times | fields)


def add_level(state, users, latency_ms, rounds=25, failures=0, phase="climb"):
    """Add a trial in which each user sends so many requests. A short canary goes with each round."""
    start_s = state.now_s + 1
    starts = [start_s + number * latency_ms / 1000 for number in range(rounds)]
    records = [answered(at, latency_ms, users) for at in starts for _ in range(users)]
    for each in records[len(records) - failures :]:
        each.outcome, each.status, each.error = "server_error", 500, "out of memory"
    if not failures:
        canary = {"kind": CANARY, "turn": CANARY_TURN, "input_tokens": 5, "output_tokens": 2}
        records += [answered(at, 10, users, **canary) for at in starts[::8]]
    add_trial(state, records, phase=phase, concurrency=users)


def ramp_with_errors(folder):
    """14% of the requests fail at concurrency 8. Concurrency 4 is run twice, at different speeds."""
    with stored(folder, "ramp", "boundary_found") as state:
        for users in (1, 2, 4):
            add_level(state, users, 100 * users, rounds=10)
        add_level(state, 8, 800, failures=28)
        add_level(state, 4, 440, phase="confirm")
    run_cli("report", folder)


def ramp_with_slo(folder, highest=4):
    with stored(folder, "ramp", "boundary_found", slo=[SLO]) as state:
        for users in (1, 2, 4, 8, 16):
            add_level(state, users, 300 + 10 * users if users <= highest else 5000)
            if users > highest:
                break
    run_cli("report", folder)


def three_compared_runs(folder):
    runs = {"baseline": 4, "larger": 8, "smaller": 2}
    for name, highest in runs.items():
        ramp_with_slo(folder.parent / name, highest)
    run_cli("compare", *(folder.parent / name for name in runs), "--out", folder)


def load_with_growing_memory(folder):
    rng = random.Random(0)
    with stored(folder, "run", concurrency=4) as state:
        records = [answered(step / 10, rng.gauss(400, 2), 4) for step in range(1200)]
        scrapes = [events.Scrape(t=t, values={"memory_bytes": 2**30 + t * 2**20, "running": 4}) for t in range(120)]
        add_trial(state, records, more=scrapes, concurrency=4)
    run_cli("report", folder)


def soak_with_outages(folder):
    """The server is down for a minute, twice."""
    down = Aftermath(state="down", outcome="unreachable", message="refused", log_tail=[f"FATAL: {LONG_WORD}"])
    with stored(folder, "soak", duration=1200, concurrency=4, slo=[SLO]) as state:
        records = [answered(t, 900, 4) for t in range(1200) if not (300 <= t < 360 or 800 <= t < 860)]
        outages = []
        for t in (300, 800):
            records.append(record("disconnected", start_s=t, end_s=t + 0.1, in_flight=4))
            outages += [
                events.OutageStart(t=t + 1, start_s=t, cause="down", outcome="disconnected", probe=down),
                events.Restart(t=t + 2),
                events.OutageEnd(t=t + 60),
            ]
        records.sort(key=lambda each: each.end_s)
        add_trial(state, records, more=outages, phase="soak", concurrency=4, duration=1200)
    run_cli("report", folder)


def long_soak(folder):
    """A whole night has one slow request and one error."""
    errors = iter(["once"])
    soak_state(
        requests=50_000,
        slowdown=lambda t: 100 if 9000 < t < 9001 else 1,
        error=lambda t, _: next(errors, None) if t > 20_000 else None,
        folder=folder,
    )
    run_cli("report", folder)


def hunt(folder):
    """It has new, unconfirmed and known findings, and ends just after a count of its requests."""
    stored_hunt(
        folder,
        rechecked(1, "shows"),
        rechecked(2, "mended"),
        rechecked(3, "untried"),
        SURVEY,
        found(1),
        events.Restart(t=12),
        found(2, title=HOSTILE, message=LONG_WORD, features=["seed"], found_s=21.0),
        suspected(1, found_s=25.0),
        EPISODES,
        events.Hunted(t=59.99, outcomes={"ok": 100}),
        events.Hunted(t=60, outcomes={"ok": 8}),
        COMPLETED,
    )
    run_cli("report", folder)


def ramp_with_wrong_answers(folder):
    """Once four requests are in flight, all four answers turn to garbage after their third word."""
    changed = threading.Condition()
    in_flight = []

    def answer(call):
        with changed:
            in_flight.append(call)
            call.is_wrong = False
            if len(in_flight) == 4:
                for each in in_flight:
                    each.is_wrong = True
                changed.notify_all()
            changed.wait_for(lambda: call.is_wrong, timeout=0.3)
            in_flight.remove(call)
        if not call.is_wrong:
            return call.good()
        words = [" w0", " w1", " w2", *[" la"] * 13]
        call.stream(sse(*(delta(content=word) for word in words), delta("length"), b"[DONE]"))

    with closing(Mock(answer)) as server:
        lengths = ("--input-tokens", 24, "--output-tokens", 16)
        run_cli("ramp", server.url, "--levels", "3,4", "--rounds", 1, *lengths, "--out", folder)


def sweep_over_configurations(folder):
    """The server holds 620 tokens, so every cell finds a limit."""
    with closing(Sim(folder.with_suffix(".jsonl"), ["tokens=620:error"], TOGETHER)) as server:
        grid = ("--grid", "api=chat,completions", "--grid", "input-tokens=100,300")
        run_cli("sweep", server.url, *grid, "--output-tokens", 2, "--rounds", 1, "--out", folder)


def run_with_hostile_text(folder):
    """No request succeeds, and the server's model name and error both hold a script."""
    with closing(Mock(lambda call: call.reply(500, {"error": HOSTILE}))) as server:
        server.pages["/v1/models"] = {"data": [{"id": HOSTILE}]}
        run_cli("run", server.url, "-c", 2, "-n", 6, *TINY_FLAGS, "--out", folder)


ALL = (
    ramp_with_errors,
    ramp_with_slo,
    three_compared_runs,
    load_with_growing_memory,
    soak_with_outages,
    long_soak,
    hunt,
    ramp_with_wrong_answers,
    sweep_over_configurations,
    run_with_hostile_text,
)

"""Journals made without a server, for what would take hours to run."""

import random
from pathlib import Path

from loadgen.api.summary import as_dict
from loadgen.commands.compare import summary as comparison
from loadgen.commands.compare.summary import LoadedRun
from loadgen.commands.soak.view import SoakReport
from loadgen.model import events
from loadgen.model.record import Record
from loadgen.model.request import BLOCK
from loadgen.model.run import Run
from loadgen.report import files, summary
from loadgen.store.folder import write_json
from loadgen.store.journal import Journal
from loadgen.store.state import RunState

NIGHT = 8 * 3600


def soak_state(
    seed=0, requests=3000, slowdown=lambda t: 1, error=lambda t, rng: None, prompt=lambda t: 1, folder=None, **settings
):
    """A varied closed loop, with noise for each request and a slow wobble over all of them."""
    rng = random.Random(seed)
    settings = {"url": "server", "duration": NIGHT, "concurrency": 8} | settings
    run = Run(command="soak", started="2026-01-01T00:00:00", settings=settings)
    state, writer = RunState(run, Path(folder or ".")), None
    if folder:
        state.folder.mkdir()
        write_json(state.folder / "run.json", run)
        writer = Journal(state.folder)

    def log(event):
        state.add_event(event)
        if writer:
            writer.event(event)

    log(events.TrialStart(trial=1, phase="soak", first_index=BLOCK, concurrency=8, duration=NIGHT))
    t, index, wobble = 0.0, 0, 0.0
    while t < NIGHT:
        wobble = 0.99 * wobble + rng.gauss(0, 0.006)
        slow = slowdown(t) * (1 + wobble) * (3 if t < 300 else 1)  # a cold start
        tokens_in, tokens_out = (
            round(prompt(t) * rng.lognormvariate(6.9, 0.6)),
            1 + round(rng.lognormvariate(4.9, 0.66)),
        )
        ttft, tpot = (slow * (30 + tokens_in / 10) * rng.lognormvariate(0, 0.3), slow * 20 * rng.lognormvariate(0, 0.1))
        latency, message = ttft + tpot * tokens_out, error(t, rng)
        record = Record(
            trial=1, index=BLOCK + index, start_s=max(0.0, t - latency / 1000), end_s=t, in_flight=8,
            outcome="server_error" if message else "ok", error=message, ttft_ms=ttft, tpot_ms=tpot,
            latency_ms=latency, input_tokens=tokens_in, output_tokens=tokens_out, prompt_tokens_in_flight=8 * tokens_in,
        )  # fmt: skip
        state.add_record(record)
        if writer:
            writer.record(record)
        t, index = t + NIGHT / requests * latency / 3500, index + 1
    log(events.TrialEnd(t=NIGHT, trial=1))
    log(events.Probe(t=NIGHT, trial=1, state="recovered"))
    log(events.End(t=NIGHT, stop_reason="completed"))
    if writer:
        writer.close()
    return state


def summarize(state):
    return as_dict(summary.summarize(state, SoakReport()))


def write_reports(state):
    return as_dict(files.write_reports(state, SoakReport()))


def compare_runs(before, after, tolerance):
    sides = [LoadedRun(state, SoakReport()) for state in (before, after)]
    return as_dict(comparison.compare_runs(sides, tolerance, "compare"))

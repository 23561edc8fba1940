"""Journals made without a server, for what would take hours to run."""

import random
from pathlib import Path

from loadgen.model import BLOCK, Record
from loadgen.results import journal
from loadgen.results.fold import Fold

NIGHT = 8 * 3600


def soak_fold(
    seed=0, requests=3000, slowdown=lambda t: 1, error=lambda t, rng: None, prompt=lambda t: 1, folder=None, **settings
):
    """A varied closed loop, with noise for each request and a slow wobble over all of them."""
    rng = random.Random(seed)
    settings = {"url": "server", "duration": NIGHT, "concurrency": 8} | settings
    run = {"format": 1, "command": "soak", "started": "2026-01-01T00:00:00", "settings": settings, "given": []}
    fold, writer = Fold(run, Path(folder or ".")), None
    if folder:
        fold.folder.mkdir()
        journal.write_json(fold.folder / journal.RUN, run)
        writer = journal.Journal(fold.folder)

    def log(name, t, **fields):
        fold.add_event(event := {"format": 1, "event": name, "t": t, **fields})
        if writer:
            writer.event(event)

    log("trial_start", 0, trial=1, phase="soak", first_index=BLOCK, concurrency=8, requests=None, duration=NIGHT)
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
        fold.add_record(record)
        if writer:
            writer.record(record)
        t, index = t + NIGHT / requests * latency / 3500, index + 1
    log("trial_end", NIGHT, trial=1, stopped=None)
    log("probe", NIGHT, trial=1, state="recovered")
    log("end", NIGHT, stop_reason="completed")
    if writer:
        writer.close()
    return fold

"""A sweep's summary from made-up limits, with no ramp behind it."""

from functools import cache
from pathlib import Path

from msgspec.structs import replace

from loadgen.commands.ramp.command import RAMP
from loadgen.commands.sweep.plan import plan_sweep, stored_settings
from loadgen.commands.sweep.summary import summarize_sweep
from loadgen.model.events import End
from loadgen.model.run import Run
from loadgen.model.summary import Capacity
from loadgen.model.sweep import StoredSweep, cells_of
from loadgen.report.summary import summarize
from loadgen.store.state import load_state
from tests.support import FIXTURES

URL = "127.0.0.1:1"  # nothing is sent


def plan(*grid, **options):
    return plan_sweep(RAMP, URL, {"grid": list(grid), **options})


@cache
def _stored_ramp():
    return summarize(load_state(FIXTURES / "format-1/ramp"), RAMP.command_report)


def ramp(passes, fails="next", prompt=100, answer=10, tokens_per_s=50.0, band=None, depends_on="load", **changes):
    if fails == "next":
        fails = (passes or 0) + 1
    stored = _stored_ramp()
    capacity = Capacity(
        level=passes,
        trial=1,
        users=passes,
        requests=100,
        requests_per_s=5.0,
        output_tokens_per_s=tokens_per_s,
        input_tokens=prompt,
        output_tokens=answer,
        slos=[],
        breaks_next=fails and "disconnected",
        band=band,
    )
    found = {
        "verdict": "failed" if fails else "passed",
        "highest_passing_level": passes,
        "first_failing_level": fails,
        "capacity": capacity if passes else None,
        "failure": replace(stored.failure, depends_on=depends_on) if fails else None,
    }
    return replace(stored, **found | changes)


def swept(grid, ramp_of, end="completed", **options):
    """`ramp_of` takes a cell's values in the order in which they change, numbers as numbers."""
    planned = plan(*grid, **options)
    settings = stored_settings(planned, Path("sweep"))
    run = Run(command="sweep", settings=settings, given=planned.settings.given(*settings))
    stored = StoredSweep(run=run, grid=planned.grid, end=End(stop_reason=end))
    ramps = {
        number: ramp_of(*(int(value) if value.isdigit() else value for value in values.values()))
        for number, values in enumerate(cells_of(planned.grid), 1)
    }
    return stored, summarize_sweep(Path("sweep"), stored, {number: each for number, each in ramps.items() if each})

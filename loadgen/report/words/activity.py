"""What is said while a run goes on."""

from pathlib import Path

from loadgen.errors import Inconclusive
from loadgen.model.endpoint import Endpoint
from loadgen.model.request import Request
from loadgen.report.words.reasons import WORKERS_HINT
from loadgen.text import one_line
from loadgen.units import plural, show_duration

LOOKING = "looking for the server"
CONTROLLING = "sending a minimal request"
SAMPLING = "checking the workload"
HIRING = "starting the workers"
PROBING = "probing the server"
RESTARTING = "restarting the server"
RUNNING_SCRIPT = "running repro.py"
FINISHING = "finishing"
CORE_FULL = f"loadgen is using a whole core, so timings may be unreliable. {WORKERS_HINT}"
STARTING_AFRESH = "Earlier trials wore the server and misled the search. Starting again, on a fresh one each time."

_SAID = 80
_RESULTS = {"same": "fails", "other": "fails differently", "passed": "passes"}


def waiting(said: str) -> str:
    return f"waiting for the server ({one_line(said, _SAID)})"


def waiting_for_recovery(seconds: float) -> str:
    return f"waiting up to {show_duration(seconds)} for the server"


def testing(endpoint: Endpoint) -> str:
    dialect = endpoint.dialect
    server = " ".join(filter(None, (dialect.server, dialect.version))) or "the server"
    traits = [dialect.api, "streaming" if dialect.stream else "not streaming"]
    if endpoint.calibration.window_known:
        traits.append(f"window {endpoint.calibration.window:,}")
    return f"Testing {dialect.model or 'the default model'} on {server} ({', '.join(traits)})."


def narrowing(trials: int, restarts: int, seconds: float, restarts_timed: bool) -> str:
    unknown = " plus the restarts" if restarts and not restarts_timed else ""
    return (
        f"Narrowing it down: about {plural(trials, 'more trial')} and {plural(restarts, 'restart')}, "
        f"roughly {show_duration(max(1, round(seconds)))}{unknown}."
    )


def outage(start_s: float, cause: str) -> str:
    return f"Outage at {show_duration(start_s)}: the server is {cause}."


def back(now_s: float) -> str:
    return f"The server is back at {show_duration(now_s)}."


def candidate(trial: int, case: tuple[Request, ...], result: str, smallest: int) -> str:
    prompts = sum(request.input_tokens for request in case)
    answers = sum(request.answer_tokens for request in case)
    how = ", one at a time" if case[0].ceiling == 1 else ""
    best = f"; smallest so far: {smallest}" if smallest else ""
    return (
        f"trial {trial}: {plural(len(case), 'request')} ({prompts:,} in, {answers:,} out{how}) {_RESULTS[result]}{best}"
    )


def demo_opening(budget: int, prompt: int) -> str:
    return (
        f"The simulator aborts above {budget:,} prompt tokens in flight. loadgen has not been told that.\n\n"
        f"1. Find the level: loadgen ramp, with prompts of {prompt:,} tokens\n"
    )


DEMO_SECOND_STEP = "\n2. Find the smallest case: loadgen shrink\n"
DEMO_THIRD_STEP = "\n3. Find bugs untold: loadgen hunt, with eight of its features, on a server with three bugs\n"


def demo_closing(simulators: dict[Path, str]) -> str:
    lines = [f"  {folder}/repro.py:\n    loadgen {simulator}" for folder, simulator in simulators.items()]
    return "\n".join(["\nEach repro.py has an issue.md beside it. To run one, start its simulator again.", *lines])


def demo_failed(folder: Path) -> Inconclusive:
    return Inconclusive("The demo did not find its planted crash.", f"Please report it, with {folder}.")

"""Folds and recorders that are fed by hand."""

from itertools import count
from pathlib import Path

from loadgen.masking import Redactor
from loadgen.model import events
from loadgen.model.answers import Ended
from loadgen.model.record import Record
from loadgen.model.run import Run
from loadgen.store.journal import Journal
from loadgen.store.state import Recorder, RunState

_indexes = count()


def new_state(command="run", **settings):
    run = Run(command=command, started="2026-01-01T00:00:00", settings={"url": "server"} | settings, given=[*settings])
    return RunState(run, Path())


def new_recorder(cleanup, **settings):
    recorder = Recorder(Journal(Path()), new_state(**settings), Redactor(), print, print)
    cleanup.callback(recorder.close)
    return recorder


def feed(recorder, event, trial=1):
    """As a trial with no suspects does."""
    if isinstance(event, Ended):
        recorder.flight.end(event)
        recorder.keep(event)
    else:
        recorder.take(event, trial)


def record(outcome="ok", **fields):
    usual = {"trial": 1, "index": next(_indexes), "start_s": 0.0, "end_s": 1.0, "in_flight": 1}
    if outcome == "ok":
        usual |= {"ttft_ms": 100.0, "latency_ms": 1000.0, "output_tokens": 10}
    elif outcome != "cancelled":
        usual["error"] = f"it was {outcome}"
    return Record(outcome=outcome, **usual | fields)


def add_trial(state, records, stopped=None, probe="recovered", excuse=None, ended=True, more=(), **start):
    """A whole trial, as the next of the fold."""
    number = len(state.trials) + 1
    state.add_event(events.TrialStart(trial=number, first_index=0, **{"phase": "run"} | start))
    for each in records:
        each.trial = number
        state.add_record(each)
    for event in more:
        state.add_event(event)
    if ended:
        state.add_event(events.TrialEnd(trial=number, stopped=stopped))
    if ended and probe:
        state.add_event(events.Probe(trial=number, state=probe, excuse=excuse))
    return state.trials[number]

"""`loadgen replay`"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from loadgen.config import options
from loadgen.config.options import Settings, as_flag
from loadgen.errors import StopReason, UsageError
from loadgen.model.events import Concluded, Conclusions
from loadgen.model.failure import Failure
from loadgen.model.request import Source
from loadgen.model.summary import Summary
from loadgen.model.trial import PLAYBACK
from loadgen.reduce.oracle import attempts
from loadgen.report.command import CommandReport
from loadgen.server.contact import IfBroken
from loadgen.session.executor import ServerExecutor
from loadgen.session.recording import Recording, is_recording, join, judged_as_before, read_recording
from loadgen.session.session import Command, Experiment, Session
from loadgen.session.start import asked_trial, from_scratch, single
from loadgen.session.workloads import data_workload
from loadgen.units import plural
from loadgen.workload.data.notices import unclear_times

ROWS_OUT_OF_ORDER = "Some rows are out of time order; each is sent right after the one before it."


# The story of requests that were sent again.


class ReplayReport(CommandReport):
    tests_each_trial = True

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        counts = summary.replay
        if not counts:  # a trace, which has no failure of its own to bring back
            return super().failed(summary, failure, what)
        if counts.reproduced:
            return f"The same failure came back in {counts.reproduced} of {plural(counts.attempts, 'attempt')}: {what}."
        return f"The server failed, in a new way: {what}."


# `loadgen replay`


_MOST_BACKWARDS = 1 / 3  # a log has a few rows out of order. With more, it was sorted some other way.


def _prepare(settings: Settings) -> Experiment:
    source = settings.source
    if not isinstance(source, str) or not is_recording(path := Path(source).expanduser()):
        return _prepare_trace(settings)
    if fixed := settings.given(*options.names_in((options.RequestOptions, options.ScaleOptions))):
        raise only_for_traces(fixed[0])
    recording = read_recording(path)
    return Experiment(judged_as_before(settings, recording), partial(_play_recording, recording))


def _prepare_trace(settings: Settings) -> Experiment:
    if settings.attempts > 1:
        raise attempts_of_trace()
    trace = data_workload(settings, settings.source or "")
    head = trace.head
    if not head.timed:
        raise no_timestamps(trace.file.name)
    if doubt := unclear_times(trace.file.reading.timing):
        raise doubt
    if head.backwards > max(1, head.rows * _MOST_BACKWARDS):
        raise out_of_order(trace.file.name)
    if head.backwards:
        trace = replace(trace, notices=(*trace.notices, ROWS_OUT_OF_ORDER))
    trace = replace(trace, once=True, speed=settings.speed, max_gap=settings.max_gap)
    return from_scratch(settings, trace, _play_trace, IfBroken.RESTART)


async def _play_trace(session: Session, executor: ServerExecutor, source: Source) -> StopReason:
    return await single(executor, asked_trial(session.settings, PLAYBACK), source)


async def _play_recording(recording: Recording, session: Session) -> StopReason:
    job, source = await join(session, recording, IfBroken.RESTART)
    trial = asked_trial(session.settings, PLAYBACK)
    # A whole run is replayed for what history does to a server, so each attempt starts from none.
    trial.fresh = not recording.incident
    async for counts in attempts(
        ServerExecutor(session, job), trial, source, recording.wanted, session.settings.attempts
    ):
        session.recorder.log(Concluded(values=Conclusions(replay=counts)))
    return StopReason.COMPLETED


REPLAY = Command(
    name="replay",
    help="Send an incident, a run or a trace again, on its own timing.",
    options=(
        options.TargetOptions,
        options.ReplayOptions,
        options.RequestOptions,
        options.ExtentOptions,
        options.ScaleOptions,
        *options.EVERYWHERE,
    ),
    prepare=_prepare,
    command_report=ReplayReport(),
    takes_source=True,
)


def only_for_traces(option: str) -> UsageError:
    return UsageError(f"{as_flag(option)} is for traces. An incident or a run is sent exactly as it was.")


def attempts_of_trace() -> UsageError:
    return UsageError("--attempts is for an incident or a run.", "Replay the trace once, then replay that run.")


def no_timestamps(name: object) -> UsageError:
    return UsageError(f"{name} has no timestamps to follow.", f"Send it with: loadgen run URL --data {name} -c 8")


def out_of_order(name: object) -> UsageError:
    return UsageError(f"The rows of {name} are not in time order.", "Sort them by timestamp, oldest first.")

"""`loadgen replay`"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from loadgen.errors import StopReason
from loadgen.model.events import Concluded, Conclusions
from loadgen.model.request import Source
from loadgen.model.trial import PLAYBACK
from loadgen.report.stories.replay import ReplayStory
from loadgen.report.words import data_files, notices, refusals
from loadgen.runner.bench import ServerBench
from loadgen.runner.command import Command, Experiment
from loadgen.runner.loading import asked_trial, from_scratch, single
from loadgen.runner.recording import Recording, is_recording, join, judged_as_before, read_recording
from loadgen.runner.session import Session
from loadgen.runner.workloads import data_workload
from loadgen.search.reproduce import attempts
from loadgen.server.contact import IfBroken
from loadgen.settings import options
from loadgen.settings.options import Settings

_MOST_BACKWARDS = 1 / 3  # a log has a few rows out of order. With more, it was sorted some other way.


def _prepare(settings: Settings) -> Experiment:
    source = settings.source
    if not isinstance(source, str) or not is_recording(path := Path(source).expanduser()):
        return _prepare_trace(settings)
    if fixed := settings.given(*options.names_in((options.RequestOptions, options.ScaleOptions))):
        raise refusals.only_for_traces(fixed[0])
    recording = read_recording(path)
    return Experiment(judged_as_before(settings, recording), partial(_play_recording, recording))


def _prepare_trace(settings: Settings) -> Experiment:
    if settings.attempts > 1:
        raise refusals.attempts_of_trace()
    trace = data_workload(settings, settings.source or "")
    head = trace.head
    if not head.timed:
        raise refusals.no_timestamps(trace.file.name)
    if doubt := data_files.unclear_times(trace.file.reading.timing):
        raise doubt
    if head.backwards > max(1, head.rows * _MOST_BACKWARDS):
        raise refusals.out_of_order(trace.file.name)
    if head.backwards:
        trace = replace(trace, notices=(*trace.notices, notices.ROWS_OUT_OF_ORDER))
    trace = replace(trace, once=True, speed=settings.speed, max_gap=settings.max_gap)
    return from_scratch(settings, trace, _play_trace, IfBroken.RESTART)


async def _play_trace(session: Session, bench: ServerBench, source: Source) -> StopReason:
    return await single(bench, asked_trial(session.settings, PLAYBACK), source)


async def _play_recording(recording: Recording, session: Session) -> StopReason:
    job, source = await join(session, recording, IfBroken.RESTART)
    trial = asked_trial(session.settings, PLAYBACK)
    # A whole run is replayed for what history does to a server, so each attempt starts from none.
    trial.fresh = not recording.incident
    async for counts in attempts(ServerBench(session, job), trial, source, recording.wanted, session.settings.attempts):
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
    story=ReplayStory(),
    takes_source=True,
)

"""`loadgen shrink`"""

from functools import partial
from pathlib import Path

from msgspec.structs import replace

from loadgen.commands.shrink.describe import script_missed
from loadgen.commands.shrink.view import ShrinkReport
from loadgen.commands.shrink.writer import ShrinkWriter
from loadgen.config import options
from loadgen.config.options import Settings
from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.model.endpoint import Job
from loadgen.model.events import Concluded, Conclusions
from loadgen.model.failure import Occurrence
from loadgen.model.request import CANARY, PLAIN, Request, Source, in_order
from loadgen.model.summary import ShrunkCounts
from loadgen.protocols.bodies import encode, user_texts
from loadgen.reduce.case import Case, Editor, Suspects, suspects_in, tidy
from loadgen.reduce.quotes import unquoted
from loadgen.reduce.reducer import FIRST_TRIES, shrink
from loadgen.repro.case import content_check
from loadgen.server.contact import IfBroken
from loadgen.session.executor import ServerExecutor
from loadgen.session.recording import Recording, join, judged_as_before, read_recording
from loadgen.session.session import Command, Experiment, Session
from loadgen.workload.recorded import every_turn, only_requests

_MOST_REQUESTS = 20_000  # all of their bodies are held in memory
_GREEDY = ("temperature",)
_OF_THE_WHOLE_LOAD = ("max_error_rate", "slo")  # one request that fails the same way is a reproduction


def _prepare(settings: Settings) -> Experiment:
    if not isinstance(settings.source, str):
        raise not_a_path()
    path = Path(settings.source).expanduser()
    recording = read_recording(path, prefer_incident=True)
    if not recording.wanted:
        raise nothing_to_shrink(path)
    if recording.wanted.failure.family == "slo":
        raise slo_cannot_shrink()
    if recording.count > _MOST_REQUESTS:
        raise too_many_to_shrink(recording.count, _MOST_REQUESTS)
    settings = judged_as_before(settings, recording, without=_OF_THE_WHOLE_LOAD)
    # The result is meant to be shared, so no journal or log of the search may quote the user's prompts.
    private = {text for request in only_requests(recording.source, 0) for text in user_texts(request)}
    return Experiment(settings.but(private_texts=tuple(private)), partial(_shrink, recording, recording.wanted))


async def _shrink(recording: Recording, wanted: Occurrence, session: Session) -> StopReason:
    wanted = unquoted(wanted, session.recorder.redact.in_error)
    _log_nothing_shown(session, recording.count, attempts=0)
    job, source = await join(session, recording, IfBroken.RECOVER)
    case = _case_of(source, job, wanted)
    if len(case) > _MOST_REQUESTS:
        raise too_many_to_shrink(len(case), _MOST_REQUESTS)
    incident = recording.incident
    writer = ShrinkWriter(session, job, case)
    # With sampling, the script could take a model's bad luck for the server's fault.
    keep = _GREEDY if content_check(wanted.failure) else ()
    try:
        result = await shrink(
            ServerExecutor(session, job, most_trials=session.settings.max_trials),
            wanted,
            suspects_in(incident, case) if incident else Suspects(case),
            Editor(job.endpoint, job.seed, keep),
            writer,
            fresh=not incident,
        )
    except Inconclusive as stop:
        if stop.reason == StopReason.MAX_TRIALS:  # the script is no trial, so the best case so far can have its turn
            await writer.confirm()
        raise
    if not result.best:
        _log_nothing_shown(session, len(case), FIRST_TRIES)
    if not result.confirmed:
        raise not_reproduced(result.other.failure.message if result.other else None, bool(incident))
    ran = await writer.confirm()
    if ran and not ran.reproduced:
        raise script_missed(ran.said)
    return StopReason.SHRUNK


def _case_of(source: Source, job: Job, wanted: Occurrence) -> Case:
    turns = (turn for first in only_requests(source, 0) for turn in every_turn(first, job.calibration))
    case = []
    for place, request in enumerate(in_order(turns)):
        case.append(replace(encode(request, job.dialect), index=place, kind=_kind_of(request, wanted)))
    return tidy(case)


def _kind_of(request: Request, wanted: Occurrence) -> str:
    if request.kind == PLAIN:  # a hunt's filler may share an opening, so only a trial shows that any other will do
        return "default"
    if request.kind == CANARY and wanted.failure.check != "drift":  # then it is a request like any other
        return "default"
    return request.kind


def _log_nothing_shown(session: Session, requests: int, attempts: int) -> None:
    counts = ShrunkCounts(requests=requests, attempts=attempts, reproduced=0)
    session.recorder.log(Concluded(values=Conclusions(shrunk=counts, confirmed=False)))


SHRINK = Command(
    name="shrink",
    help="Cut an incident down to the fewest, smallest requests that still fail.",
    options=(options.TargetOptions, options.ShrinkOptions, *options.EVERYWHERE),
    prepare=_prepare,
    command_report=ShrinkReport(),
    takes_source=True,
)


def not_a_path() -> UsageError:
    return UsageError("shrink takes the path of a run or an incident.", "For a summary, give its run_dir.")


def nothing_to_shrink(path: Path) -> UsageError:
    return UsageError(f"{path} holds no failure to shrink.", "Give a run that failed, or an incident.")


def slo_cannot_shrink() -> UsageError:
    return UsageError("An SLO miss belongs to the whole load, so it cannot be shrunk.", "Use `loadgen replay`.")


def too_many_to_shrink(count: int, most: int) -> UsageError:
    hint = "Shrink one of its incidents, or send it whole with `loadgen replay`."
    return UsageError(f"shrink takes up to {most:,} requests; this run has {count:,}.", hint)


def not_reproduced(other_error: str | None, from_incident: bool) -> Inconclusive:
    message = "Could not reproduce the failure."
    if other_error:
        message += f" The server failed in a different way: {other_error}"
    hint = "It may be fixed, or rare. `loadgen replay --attempts 100` tries longer."
    if from_incident:
        hint += " If it depends on history, replay the whole run."
    return Inconclusive(message, hint, StopReason.NOT_REPRODUCED)

"""`loadgen ramp`"""

from msgspec.structs import replace

from loadgen.errors import StopReason
from loadgen.model.axis import CONCURRENCY
from loadgen.model.events import Concluded, Conclusions
from loadgen.model.request import Source
from loadgen.report.stories.ramp import RampStory
from loadgen.runner.bench import ServerBench
from loadgen.runner.command import Command, Experiment
from loadgen.runner.ladders import ladder_for
from loadgen.runner.loading import from_scratch
from loadgen.runner.resume import resumed
from loadgen.runner.session import Session
from loadgen.runner.sounding import sound_out
from loadgen.runner.workloads import asked_workload
from loadgen.search.bench import Recalling
from loadgen.search.boundary import Forecast, find_boundary
from loadgen.settings import options
from loadgen.settings.axes import check_axis
from loadgen.settings.options import Settings


def _prepare(settings: Settings) -> Experiment:
    if settings.resume:
        return resumed(RAMP.name, settings, _ramp)
    check_axis(settings)
    return from_scratch(settings, asked_workload(settings), _ramp)


async def _ramp(session: Session, bench: ServerBench, source: Source) -> StopReason:
    recalling = Recalling(bench, bench.earlier_results())

    def announce(forecast: Forecast) -> None:
        if recalling.caught_up:
            bench.announce(forecast)

    ladder = ladder_for(session.settings, session.recorder.fold, source)
    conclusion = await find_boundary(recalling, source, ladder, announce)
    found = Conclusions(depends_on=conclusion.depends_on)
    if conclusion.failure:
        found.failure = replace(conclusion.failure, depends_on=conclusion.depends_on)
    session.recorder.log(Concluded(values=found))
    if ladder.axis is CONCURRENCY:
        await sound_out(session, bench, source)
    return conclusion.stop_reason


RAMP = Command(
    name="ramp",
    help="Raise concurrency, the rate or a length until the server fails, then find the exact level.",
    options=(
        *options.SENDING,
        options.RampOptions,
        options.ThinkOptions,
        options.ScaleOptions,
        options.ResumeOptions,
        *options.EVERYWHERE,
    ),
    prepare=_prepare,
    story=RampStory(),
)

"""`loadgen ramp`"""

from msgspec.structs import replace

from loadgen.errors import StopReason
from loadgen.model.events import Concluded, Conclusions
from loadgen.model.request import Source
from loadgen.report.stories.ramp import RampStory
from loadgen.runner.bench import ServerBench
from loadgen.runner.command import Command, Experiment
from loadgen.runner.loading import from_scratch
from loadgen.runner.resume import resumed
from loadgen.runner.session import Session
from loadgen.runner.sounding import sound_out
from loadgen.runner.workloads import asked_workload
from loadgen.search.bench import Recalling
from loadgen.search.boundary import Forecast, doubling, find_boundary
from loadgen.search.trials import Ladder
from loadgen.settings import options
from loadgen.settings.options import Settings


def _prepare(settings: Settings) -> Experiment:
    if settings.resume:
        return resumed(RAMP.name, settings, _ramp)
    return from_scratch(settings, asked_workload(settings), _ramp)


async def _ramp(session: Session, bench: ServerBench, source: Source) -> StopReason:
    recalling = Recalling(bench, bench.earlier_results())

    def announce(forecast: Forecast) -> None:
        if recalling.caught_up:
            bench.announce(forecast)

    conclusion = await find_boundary(recalling, source, _ladder(session.settings), announce)
    found = Conclusions(depends_on=conclusion.depends_on)
    if conclusion.failure:
        found.failure = replace(conclusion.failure, depends_on=conclusion.depends_on)
    session.recorder.log(Concluded(values=found))
    await sound_out(session, bench, source)
    return conclusion.stop_reason


def _ladder(settings: Settings) -> Ladder:
    top = settings.max_concurrency
    levels = settings.levels or doubling(top)
    if settings.given("max_concurrency"):
        levels = [level for level in levels if level <= top] or [top]
    return Ladder(
        list(map(int, levels)),
        settings.rounds,
        settings.level_duration,
        int(settings.resolution or 1),
        settings.max_error_rate > 0,
    )


RAMP = Command(
    name="ramp",
    help="Raise concurrency until the server fails, then find the exact level.",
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

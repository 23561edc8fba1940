"""`loadgen soak`"""

from loadgen.report.stories.soak import SoakStory
from loadgen.runner.command import Command, Experiment
from loadgen.runner.endurance import endure
from loadgen.runner.loading import from_scratch, with_extent
from loadgen.runner.resume import resumed
from loadgen.runner.workloads import asked_workload
from loadgen.settings import options
from loadgen.settings.options import Settings

_USUAL_DURATION_S = 3600.0


def _prepare(settings: Settings) -> Experiment:
    if settings.resume:
        return resumed(SOAK.name, settings, endure, endures=True)
    if not (settings.duration or settings.requests):
        settings = settings.but(duration=_USUAL_DURATION_S)
    workload = with_extent(settings, asked_workload(settings))
    return from_scratch(settings, workload, endure, endures=True)


SOAK = Command(
    name="soak",
    help="Hold a load for hours (one by default), and watch for failures and decay.",
    options=(*options.SENDING, *options.PACING, options.SoakOptions, options.ResumeOptions, *options.EVERYWHERE),
    prepare=_prepare,
    story=SoakStory(),
    checks_content=True,
)

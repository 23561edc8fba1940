"""`loadgen hunt`"""

from functools import partial

from loadgen.report.stories.hunt import HuntStory
from loadgen.report.words import hunting
from loadgen.runner.command import Command, Experiment
from loadgen.runner.hunt.conduct import hunt
from loadgen.runner.hunt.known import known_for
from loadgen.runner.hunt.start import wanted_features, workload_of
from loadgen.runner.resume import taken_up
from loadgen.runner.workloads import knowing_bodies, masked_fields, require_keys, stored_workload
from loadgen.server.agree import quest_for
from loadgen.settings import options
from loadgen.settings.options import Settings

_USUAL_DURATION_S = 3600.0
_OF_A_WHOLE_LOAD = ("max_error_rate", "slo")


def _prepare(settings: Settings) -> Experiment:
    if unfit := settings.given(*_OF_A_WHOLE_LOAD):
        raise hunting.judges_no_rates(unfit[0])
    fold = None
    if settings.resume:
        settings, fold = taken_up(HUNT.name, settings)
    settings = settings.but(
        duration=settings.duration or _USUAL_DURATION_S,
        max_concurrency=settings.max_concurrency if settings.given("max_concurrency") else options.HUNT_CONCURRENCY,
    )
    wanted_features(settings)
    has_workload = fold and fold.run.workload
    workload = stored_workload(settings, fold.run, fold.folder) if fold and has_workload else workload_of(settings)
    if fold and masked_fields(workload):
        workload = require_keys(workload_of(settings))
    quest_for(settings, workload)  # refuses what cannot agree, before anything is made
    return Experiment(knowing_bodies(settings, workload), partial(hunt, workload, known_for(settings, fold)))


HUNT = Command(
    name="hunt",
    help="Look for load bugs untold, for an hour by default, and write a reproducer for each.",
    options=(
        options.TargetOptions,
        options.HuntOptions,
        options.HuntWorkloadOptions,
        options.RequestOptions,
        options.ResumeOptions,
        options.BudgetOptions,
        options.HuntJudgingOptions,
        options.ServerOptions,
        options.OutputOptions,
    ),
    prepare=_prepare,
    story=HuntStory(),
    checks_content=True,
)

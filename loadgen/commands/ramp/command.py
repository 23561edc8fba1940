"""`loadgen ramp`"""

import math
from contextlib import suppress

from msgspec.structs import replace

from loadgen.commands.ramp.search import find_boundary
from loadgen.commands.ramp.trials import Ladder, ResumedExecutor, doubling, from_hint
from loadgen.commands.ramp.view import RampReport
from loadgen.config import options
from loadgen.config.options import Settings, as_flag
from loadgen.config.values import Span, parse_range
from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.model.events import Concluded, Conclusions
from loadgen.model.request import CONTROL, RULER, Source
from loadgen.model.trial import AXES, CONCURRENCY, INPUT_TOKENS, OUTPUT_TOKENS, RATE, Axis, Forecast, Phase, Trial
from loadgen.session.executor import ServerExecutor
from loadgen.session.session import Command, Experiment, Session
from loadgen.session.start import from_scratch, resumed
from loadgen.session.workloads import asked_workload, bodies_have_lengths
from loadgen.store.state import RunState
from loadgen.store.stats import figure
from loadgen.verdict.patterns import lacks_upstream, may_be_rate_limited
from loadgen.verdict.run import judge_run
from loadgen.verdict.slos import enough_requests
from loadgen.workload import prompts
from loadgen.workload.lengths import longest_prompt, usable_window
from loadgen.workload.synthetic import Synthetic

# Which options go with which axis of a ramp.


_SETS_ITS_LENGTHS = "Use a profile, or no workload, since loadgen must write the prompts."
_ON_A_LENGTH = {
    "max_concurrency": "Hold the concurrency with -c, and bound the length with --range.",
    "arrivals": "That is for --axis rate.",
    "curl": _SETS_ITS_LENGTHS,
    "body": _SETS_ITS_LENGTHS,
    "data": _SETS_ITS_LENGTHS,
}
_THE_RAMP_SETS_IT = "The ramp sets it. Bound it with --range LOW..HIGH."
_UNFIT: dict[Axis, dict[str, str]] = {
    CONCURRENCY: {"concurrency": _THE_RAMP_SETS_IT, "arrivals": "That is for --axis rate."},
    RATE: {
        "concurrency": "A rate has no fixed concurrency.",
        "max_concurrency": "Bound the rate with --range LOW..HIGH.",
        "rounds": "Hold each rate for a set time with --level-duration.",
    },
    INPUT_TOKENS: {"input_tokens": _THE_RAMP_SETS_IT, **_ON_A_LENGTH},
    OUTPUT_TOKENS: {"output_tokens": _THE_RAMP_SETS_IT, **_ON_A_LENGTH},
}


def check_axis(settings: Settings) -> None:
    axis = AXES[settings.axis]
    for option in settings.given(*_UNFIT[axis]):
        raise UsageError(f"{as_flag(option)} cannot be combined with --axis {axis.name}.", _UNFIT[axis][option])


# A ramp's ladder, from its options and from what preflight found.


_RATE_SHARE = 0.05  # the usual resolution
_HIGHEST_RATE = 1000.0  # about what one process can send
_RATES_BELOW = 16  # times: how far a ramp goes down when its first rate fails
_FIRST_PROMPT = 128
_FIRST_ANSWER = 32
_UNTOLD_WINDOW = 1 << 20  # as long as any model's


def ladder_for(settings: Settings, state: RunState, source: Source) -> Ladder:
    axis = AXES[settings.axis]
    latency_s = _idle_latency_s(state)
    embeds = bool(state.run.dialect and state.run.dialect.batch_size)
    first, span = _usual_span(settings, axis, source, latency_s, embeds)
    if settings.range:
        span = parse_range(settings.range, axis)
        first = span.low
    levels = _levels(settings, axis, min(first, span.high), span)
    resolution, share = _resolution(settings, axis)
    return Ladder(
        levels=levels,
        rounds=settings.rounds,
        level_duration=settings.level_duration,
        resolution=resolution,
        tolerates_errors=settings.max_error_rate > 0,
        axis=axis,
        least=min(span.low, levels[0]),
        share=share,
        hinted=bool(settings.start),
        enough=enough_requests(state.rules.slos),
        users=settings.concurrency or 1,
        thinks=bool(settings.think_time),
        arrivals=arrivals_of(settings),
        idle_latency_s=latency_s,
    )


def arrivals_of(settings: Settings) -> str:
    """Bunched arrivals change a percentile. They do not change what a server can keep up with, and only blur it."""
    if settings.given("arrivals"):
        return settings.arrivals
    return "poisson" if settings.slo else "constant"


def _levels(settings: Settings, axis: Axis, first: float, span: Span) -> list[float]:
    if settings.levels and settings.given("max_concurrency"):
        return [level for level in settings.levels if level <= span.high] or [span.high]
    if settings.levels:
        return settings.levels
    if settings.start:
        return from_hint(max(span.low, settings.start), span.high, axis)
    return doubling(span.high, first)


def _usual_span(settings: Settings, axis: Axis, source: Source, latency_s: float, embeds: bool) -> tuple[float, Span]:
    """The level to start at, and those to stay within."""
    if axis is CONCURRENCY:
        return 1, Span(1, settings.max_concurrency)
    if axis is RATE:
        one_at_a_time = 2.0 ** math.floor(math.log2(1 / max(latency_s, 1 / _HIGHEST_RATE)))
        return one_at_a_time, Span(one_at_a_time / _RATES_BELOW, _HIGHEST_RATE)
    assert isinstance(source, Synthetic)
    calibration = source.calibration
    kinds = [kind for kind in source.profile.written if kind.weight]
    if not kinds:
        raise bodies_have_lengths()
    window = usable_window(calibration) if calibration.window_known else _UNTOLD_WINDOW
    attached = max(source.most_attached(kind).most for kind in kinds)
    if axis is INPUT_TOKENS:
        room = window if embeds else window - max(kind.output_tokens.longest(calibration.window) for kind in kinds)
        room = min(room, longest_prompt(calibration)) if calibration.max_prompt else room
        shortest = prompts.tokens_for(prompts.MIN_WORDS, calibration)
        return max(shortest, _FIRST_PROMPT), Span(shortest, max(shortest, room - attached))
    room = window - max(kind.input_tokens.longest(calibration.window) for kind in kinds)
    return _FIRST_ANSWER, Span(1, max(1, room - attached))


def _resolution(settings: Settings, axis: Axis) -> tuple[float, float]:
    """In levels, and as a share of the level."""
    finest = 1 if axis.whole else 0
    asked = settings.resolution
    if isinstance(asked, str):
        return finest, float(asked.removesuffix("%")) / 100
    if asked:
        return asked, 0.0
    return finest, 0.0 if axis.whole else _RATE_SHARE


def _idle_latency_s(state: RunState) -> float:
    """Of the workload's longest request."""
    records = [record for record in state.preflight_records if record.outcome == "ok"]
    samples = [record for record in records if record.kind not in (CONTROL, RULER)] or records
    return max((record.latency_ms or 0 for record in samples), default=0) / 1000


# A ramp stops at its first error, which cannot show a rate limit or a dead pool. This lets the errors run on.


_SOUNDING = Phase("sound", captured=False)
_SECONDS = 4.0  # a limit that is counted by the second runs out at least three times
_ROUNDS = 6  # for each user, where answers are slow
_LONGEST_S = 30.0
_FEWEST_USERS = 8  # each waits after a refusal, so fewer would leave some of the allowance unused


async def measure_errors(session: Session, executor: ServerExecutor, source: Source) -> None:
    state = session.recorder.state
    worst = judge_run(state).worst
    record = worst.judgement.record if worst else None
    if not (worst and record and (may_be_rate_limited(record) or lacks_upstream(record))):
        return
    probe = worst.trial_stats.probe
    if session.supervisor.state in ("down", "hung") or (probe and probe.server_exit):
        return
    settings = session.settings
    allowed = int(max(settings.levels)) if settings.levels else settings.max_concurrency
    users = max(worst.level, min(max(2 * worst.level, _FEWEST_USERS), allowed, settings.max_concurrency))
    latency_s = (figure(state.totals().latency, "p50") or 0) / 1000
    seconds = min(max(_SECONDS, _ROUNDS * latency_s), _LONGEST_S)
    with suppress(Inconclusive):  # the ramp has its answer, whatever stops this
        await executor.run(Trial(phase=_SOUNDING, concurrency=users, duration=seconds), source, lambda *_: False)


# `loadgen ramp`


def _prepare(settings: Settings) -> Experiment:
    if settings.resume:
        return resumed(RAMP.name, settings, _ramp)
    check_axis(settings)
    return from_scratch(settings, asked_workload(settings), _ramp)


async def _ramp(session: Session, executor: ServerExecutor, source: Source) -> StopReason:
    recalling = ResumedExecutor(executor, executor.earlier_results())

    def announce(forecast: Forecast) -> None:
        if recalling.caught_up:
            executor.announce(forecast)

    ladder = ladder_for(session.settings, session.recorder.state, source)
    conclusion = await find_boundary(recalling, source, ladder, announce)
    found = Conclusions(depends_on=conclusion.depends_on)
    if conclusion.failure:
        found.failure = replace(conclusion.failure, depends_on=conclusion.depends_on)
    session.recorder.log(Concluded(values=found))
    if ladder.axis is CONCURRENCY:
        await measure_errors(session, executor, source)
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
    command_report=RampReport(),
)

"""A ramp's ladder, from its options and from what preflight found."""

import math

from loadgen.model.axis import AXES, CONCURRENCY, INPUT_TOKENS, RATE, Axis
from loadgen.model.request import CONTROL, RULER, Source
from loadgen.report.words import refusals
from loadgen.search.ladder import Ladder, doubling, from_hint
from loadgen.settings.options import Settings
from loadgen.settings.spans import Span, parse_range
from loadgen.store.fold import Fold
from loadgen.verdict.samples import enough_requests
from loadgen.workload import prompts
from loadgen.workload.synthetic import Synthetic
from loadgen.workload.window import longest_prompt, usable_window

_RATE_SHARE = 0.05  # the usual resolution
_HIGHEST_RATE = 1000.0  # about what one process can send
_RATES_BELOW = 16  # times: how far a ramp goes down when its first rate fails
_FIRST_PROMPT = 128
_FIRST_ANSWER = 32
_UNTOLD_WINDOW = 1 << 20  # as long as any model's


def ladder_for(settings: Settings, fold: Fold, source: Source) -> Ladder:
    axis = AXES[settings.axis]
    latency_s = _idle_latency_s(fold)
    embeds = bool(fold.run.dialect and fold.run.dialect.batch_size)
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
        enough=enough_requests(fold.rules.slos),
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
        raise refusals.bodies_have_lengths()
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


def _idle_latency_s(fold: Fold) -> float:
    """Of the workload's longest request."""
    records = [record for record in fold.preflight_records if record.outcome == "ok"]
    samples = [record for record in records if record.kind not in (CONTROL, RULER)] or records
    return max((record.latency_ms or 0 for record in samples), default=0) / 1000

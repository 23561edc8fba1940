"""A ramp's capacity, in words."""

from loadgen.model.summary import Capacity, SloResult, Summary
from loadgen.report.cells import ENOUGH, milliseconds, number
from loadgen.report.levels import axis_of
from loadgen.report.words.reasons import WHAT
from loadgen.units import plural


def delivered(summary: Summary, capacity: Capacity) -> str:
    axis = axis_of(summary)
    load = [axis.say(capacity.level)] if axis.length else []
    if capacity.users:
        load.append(plural(capacity.users, "user"))
    load.append(f"{number(capacity.requests_per_s)} requests/s")
    at_least = "" if summary.first_failing_level else "at least "
    if not capacity.output_tokens:
        read = number((capacity.requests_per_s or 0) * capacity.input_tokens)
        each = number(round(capacity.input_tokens))
        return f"{at_least}{', '.join(load)} and {read} input tokens/s, with {each} in each"
    shape = f"{number(round(capacity.input_tokens))} tokens in and {number(round(capacity.output_tokens))} out"
    return f"{at_least}{', '.join(load)} and {number(capacity.output_tokens_per_s)} tokens/s, with {shape}"


def slo_name(slo: SloResult) -> str:
    return f"{slo.metric.removesuffix('_ms')}.{slo.statistic}" if slo.statistic else slo.metric


def slo_figure(slo: SloResult) -> str:
    """As short as a table's cell."""
    if not slo.statistic:
        return f"{slo_name(slo)} {number(slo.value)}"
    mark = "*" if 0 < slo.samples < ENOUGH.get(slo.statistic, 0) else ""
    return f"{slo_name(slo)} {milliseconds(slo.value)}{mark}"


def slo_standing(slo: SloResult) -> str:
    value = milliseconds(slo.value) if slo.statistic else number(slo.value)
    if not slo.samples:
        return f"{slo.slo} is {value}"
    samples = plural(slo.samples, "sample")
    if slo.low is not None and slo.high is not None:
        return f"{slo.slo} is {value} (95% interval {milliseconds(slo.low)} to {milliseconds(slo.high)}, {samples})"
    return f"{slo.slo} is {value} ({samples}{'' if slo.statistic == 'max' else ', too few for an interval'})"


def breaks_next(summary: Summary, capacity: Capacity) -> str:
    level = summary.first_failing_level
    if not (level and capacity.breaks_next):
        return ""
    at = f"at {axis_of(summary).say(level)}"
    if any(slo.slo == capacity.breaks_next for slo in capacity.slos):
        return f"{capacity.breaks_next}, {at}"
    return f"no SLO: {at} {WHAT.get(capacity.breaks_next, 'it failed')}" if capacity.slos else ""


def band(summary: Summary, capacity: Capacity) -> str:
    if not capacity.band:
        return ""
    axis = axis_of(summary)
    low, high = capacity.band
    if low == high:
        return f"{axis.say(low)} is within the noise of its samples"
    return f"from {axis.number(low)} to {axis.say(high).removeprefix('concurrency ')} the result is within the noise"

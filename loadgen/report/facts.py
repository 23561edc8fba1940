"""What stands under the verdict, in every format."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.failure import Failure
from loadgen.model.summary import Capacity, DeadPool, ErrorGroup, Outage, SloResult, Summary, Totals
from loadgen.protocols.faults import says_unsupported
from loadgen.report.cells import ENOUGH, metrics_text, milliseconds, not_ok, number, percentile, read_per_s
from loadgen.report.command import CommandReport, axis_of, named, shown_by
from loadgen.report.hunt import failure_is_listed, pairs, some_of
from loadgen.report.reasons import AFTER, OUTCOME_TEXTS, allow_hint, show_change
from loadgen.text import one_line
from loadgen.units import plural, show_duration

# A ramp's capacity, in words.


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
    return f"no SLO: {at} {OUTCOME_TEXTS.get(capacity.breaks_next, 'it failed')}" if capacity.slos else ""


def band(summary: Summary, capacity: Capacity) -> str:
    if not capacity.band:
        return ""
    axis = axis_of(summary)
    low, high = capacity.band
    if low == high:
        return f"{axis.say(low)} is within the noise of its samples"
    return f"from {axis.number(low)} to {axis.say(high).removeprefix('concurrency ')} the result is within the noise"


# What stands under the verdict, in every format.


_WIDTH = 600
_OUTAGES_LISTED = 4
_PAIRS_LISTED = 4
_ERRORS_LISTED = 4
_WHY_WIDTH = 200
_NO_LIMIT = (StopReason.HISTORY, StopReason.NOT_REPEATED)


class Fact(NamedTuple):
    label: str
    text: str


def facts(summary: Summary, command_report: CommandReport, width: int = _WIDTH) -> list[Fact]:
    """Text from the server is cut to `width`."""
    found = [*_capacity(summary), *_pattern(summary), *_failure(summary, command_report), *_over_time(summary)]
    if command_report.measures and not command_report.by_level:
        found += _measurements(summary.totals)
    if command_report.measures:
        found.append(Fact("Tool calls", _tool_calls(summary)))
    if not summary.failure:
        found += under_one_label(
            "Probe errors", _errors([each for each in summary.probe_errors if not _is_refused(each)])
        )
    found = [Fact(label, one_line(text, width)) for label, text in found]
    found.append(Fact("Evidence", one_line(summary.evidence, _WIDTH)))
    if summary.doubt and summary.failure:
        found.append(Fact("Stopped", one_line(f"{summary.doubt.message} {summary.doubt.hint}", width)))
    elif summary.doubt:
        found.append(Fact("To do", one_line(summary.doubt.hint, width)))
    return [fact for fact in found if fact.text]


def coverage_facts(summary: Summary, why_width: int = _WHY_WIDTH) -> list[Fact]:
    """What a hunt tried, and what it could not. Empty for any other command, and before the survey."""
    coverage = summary.coverage
    if not coverage or not (coverage.features or coverage.unsupported):
        return []
    untried = [" + ".join(pair) for pair in coverage.untried_pairs]
    avoided = ", ".join(coverage.avoided)
    unplanned = {outcome: count for outcome, count in summary.totals.outcomes.items() if outcome != "cancelled"}
    unsupported = _by_reason(coverage.why_unsupported, why_width)
    unchecked = _by_reason({state.check: state.why for state in summary.checks if state.why}, why_width)
    found = [
        Fact("Covered", f"{plural(len(coverage.features), 'feature')}; {pairs(coverage)}"),
        Fact("Not tried", some_of(untried, _PAIRS_LISTED)),
        Fact("Steered", avoided and f"round {avoided}, wholly or in part"),
        Fact("Skipped", ", ".join(coverage.skipped)),
        *under_one_label("Unsupported", unsupported),
        *under_one_label("Not checked", unchecked),
        Fact("Not ok", not_ok(unplanned)),
        *under_one_label("Refused", _errors([group for group in summary.errors if _is_refused(group)], why_width)),
    ]
    return [Fact(label, one_line(text, _WIDTH)) for label, text in found if text]


def _is_refused(group: ErrorGroup) -> bool:
    return not group.counted and (group.outcome in ("rejected", "throttled") or says_unsupported(group.example or ""))


def _errors(groups: list[ErrorGroup], width: int = _WHY_WIDTH) -> list[str]:
    lines = [f"{group.count:,} × {one_line(group.example or group.outcome, width)}" for group in groups]
    if len(lines) > _ERRORS_LISTED + 1:
        lines[_ERRORS_LISTED:] = [f"and {len(lines) - _ERRORS_LISTED} other messages, under Errors in the report"]
    return lines


def _by_reason(reasons: dict[str, str], width: int) -> list[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for name, why in reasons.items():
        names[one_line(why, width)].append(name)
    return [f"{', '.join(alike)}: {why}" for why, alike in names.items()]


def under_one_label(label: str, lines: list[str]) -> list[Fact]:
    return [Fact("" if place else label, line) for place, line in enumerate(lines)]


def _capacity(summary: Summary) -> Iterator[Fact]:
    """A level is no capacity where something other than the level decides."""
    found = summary.capacity
    failure = summary.failure
    if not found or summary.stop_reason in _NO_LIMIT or (failure and failure.depends_on == "pool"):
        return
    if summary.stop_reason == StopReason.BOUNDARY_UNSTABLE and not (failure and failure.depends_on):
        return
    yield Fact("Capacity", delivered(summary, found))
    yield from under_one_label("There", [slo_standing(slo) for slo in found.slos])
    yield Fact("Breaks next", breaks_next(summary, found))
    yield Fact("Band", band(summary, found))


def _pattern(summary: Summary) -> Iterator[Fact]:
    if pattern := summary.pattern:
        yield Fact("Pattern", f"{named(pattern)}: {shown_by(pattern)}")


def _failure(summary: Summary, command_report: CommandReport) -> Iterator[Fact]:
    failure = summary.failure
    if not failure or failure_is_listed(summary):
        return
    status = f", HTTP {failure.status}" if failure.status else ""
    yield Fact("Error", f"{failure.message} ({failure.outcome}{status})")
    yield Fact("Answer", failure.excerpt or "")
    if failure.reason == "control" and failure.excerpt is not None and failure.check:
        yield Fact("To do", f"A dozen ordinary prompts got no better answer. {allow_hint(failure.check)}")
    yield Fact("Headers", "; ".join(f"{name}: {value}" for name, value in (failure.headers or {}).items()))
    if failure.server_said and failure.reason != "startup":  # there, the error has quoted it
        yield Fact("Server log", failure.server_said)
    if failure.in_flight:
        tokens = failure.prompt_tokens_in_flight
        yield Fact("In flight", f"{plural(failure.in_flight, 'request')}, {tokens:,} prompt tokens")
    if command_report.measures:
        yield Fact("Failed first", _first_to_fail(summary, failure))
    yield Fact("Just before", metrics_text(failure.metrics))
    if not isinstance(summary.pattern, DeadPool):  # there, a single probe passes or fails by luck
        yield Fact("Afterwards", _afterwards(failure))


def _first_to_fail(summary: Summary, failure: Failure) -> str:
    """When the server goes, everything in flight fails, and which was first says nothing."""
    singled_out = failure.server_after == "recovered" or failure.in_flight == 1
    if singled_out and (len(summary.kinds) > 1 or failure.varied):
        return " ".join(filter(None, (failure.kind, failure.varied)))
    return ""


def _afterwards(failure: Failure) -> str:
    if failure.server_after not in AFTER:
        return ""
    if failure.server_after != "recovered" and 200 in (failure.health or {}).values():
        return f"{AFTER[failure.server_after]}, although its health route said 200"
    return AFTER[failure.server_after]


def _over_time(summary: Summary) -> Iterator[Fact]:
    yield Fact("Outages", _outages(summary.outages))
    if decay := summary.decay:
        change = show_change(decay.metric, decay.baseline, decay.latest)
        yield Fact("Decay", f"{change}, as a {decay.shape} from {show_duration(decay.onset_s)}")
    if knee := summary.knee_concurrency:
        yield Fact("Knee", f"concurrency {knee:,}: more load buys little more throughput")


def _outages(outages: list[Outage]) -> str:
    listed = [
        f"{outage.cause} at {show_duration(outage.start_s)} for {show_duration(outage.length_s)}"
        for outage in outages[:_OUTAGES_LISTED]
    ]
    if len(outages) > _OUTAGES_LISTED:
        listed.append(f"and {len(outages) - _OUTAGES_LISTED} more")
    return "; ".join(listed)


def _tool_calls(summary: Summary) -> str:
    """Of the kinds that had tools. None at all is worth seeing: the server's parser was then never tried."""
    return "; ".join(
        f"{kind.tool_calls or 'none'} in {plural(kind.ok, 'answer')} ({name})"
        for name, kind in summary.kinds.items()
        if kind.tool_calls is not None
    )


def _measurements(totals: Totals) -> Iterator[Fact]:
    if totals.ok:
        timings = {"TTFT": totals.ttft_ms, "TPOT": totals.tpot_ms, "latency": totals.latency_ms}
        shown = [
            f"{label} {percentile(totals, figures, 'p50')} / {percentile(totals, figures, 'p99')}"
            for label, figures in timings.items()
            if figures
        ]
        yield Fact("p50 / p99", ", ".join(shown))
        rates = [f"{number(totals.output_tokens_per_s)} tokens/s", f"{number(totals.requests_per_s)} requests/s"]
        if not totals.output_tokens:
            rates[0] = f"{number(read_per_s(totals))} input tokens/s"
        if totals.goodput_per_s is not None:
            rates.append(f"{number(totals.goodput_per_s)} within the SLOs")
        yield Fact("Throughput", ", ".join(rates))
    yield Fact("Not ok", not_ok(totals.outcomes))

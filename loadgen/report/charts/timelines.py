"""Charts against time, for a load and for a hunt. All the charts of a page share one time axis."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, dropwhile, pairwise
from statistics import fmean, median
from typing import NamedTuple

from loadgen.model.hunt import HuntFailure
from loadgen.model.summary import Summary
from loadgen.report.cells import MEGABYTE, METRICS
from loadgen.report.charts.parts import (
    DEFINITIONS,
    REQUEST_RATE,
    TIMINGS,
    TOKEN_RATE,
    Chart,
    Measure,
    Plot,
    in_legend_once,
    joined,
    label,
    line,
    outcome_counts,
    shaded_band,
    slo_rules,
    style_of,
    vertical_rule,
    with_unit,
)
from loadgen.report.charts.trends import in_reading_order, is_flat, trend
from loadgen.store.state import RunState
from loadgen.store.stats import figure
from loadgen.store.timeline import Bucket, paired

_CHART_PIXELS = 160
_MOST_POINTS = 240  # a few pixels each
# A point with one request in it shows only noise, so sparse buckets are merged, down to this many.
_FEWEST_POINTS = 40
_FEWEST_REQUESTS = 6
_NARROWEST_OUTAGE = 1 / 300  # of the run, so that a short outage in a long night still shows
_MOST_SHAPES = 300  # more would be a solid block, and slow to draw
_MOST_RESUMES = 50
_MOST_LABELS = 6

# A hunt's chart of findings and restarts.
_MOST_RESTARTS = 1000  # more would be a solid line
_MOST_FINDING_ROWS = 16  # later findings begin again at the bottom
_ROW_PIXELS = 13
_FRAME_PIXELS = 95  # for the legend and the axis

_IN_FLIGHT = Measure("in_flight", "Requests in flight", DEFINITIONS["in flight"], "requests")
_PROMPT_TOKENS = Measure("prompt_tokens", "Prompt tokens in flight", DEFINITIONS["in flight"], "tokens")
_LAG = Measure("lag", "loadgen's event-loop lag, ms", DEFINITIONS["lag"], "ms")


class _TimeAxis(NamedTuple):
    """The time axis of a page, in a unit that suits the length of the run."""

    end_s: float

    @property
    def unit(self) -> tuple[int, str]:
        """Its length in seconds, and its symbol."""
        if self.end_s > 2 * 3600:
            return 3600, "h"
        return (60, "min") if self.end_s > 5 * 60 else (1, "s")

    def at(self, seconds: float) -> float:
        """Convert seconds to the axis's unit."""
        return round(seconds / self.unit[0], 6)

    def layout(self) -> Plot:
        axis = {"range": [0, self.at(self.end_s)], "ticksuffix": f" {self.unit[1]}", "hoverformat": ".3~r"}
        return {"xaxis": axis, "height": _CHART_PIXELS, "margin": {"b": 28}, "meta": {"zoomGroup": "time"}}


class _Intervals(NamedTuple):
    """A run cut into intervals of equal length, with one point of a chart for each."""

    buckets: list[Bucket]
    width_s: float

    @property
    def end_s(self) -> float:
        return len(self.buckets) * self.width_s

    def middles(self, axis: _TimeAxis) -> list[float]:
        return [axis.at((place + 0.5) * self.width_s) for place in range(len(self.buckets))]


class _Curve(NamedTuple):
    """One line of one run."""

    measure: Measure
    statistic: str  # p50 or max, where the measure has two lines
    y: list[float | None]

    def steady_values(self) -> list[float]:
        """Return the values that say whether it is flat. The load's own start and end are no change."""
        values = [value for value in self.y if value is not None]
        if self.measure in (TOKEN_RATE, REQUEST_RATE, _IN_FLIGHT, _PROMPT_TOKENS):
            values = list(dropwhile(lambda value: not value, values))
            return values[1:-1] or values
        return values


def timeline_charts(runs: dict[str, RunState], summary: Summary | None) -> list[Chart]:
    """Return the charts of one load, or of several that are compared. A single run has the name "".

    Errors come first, then the figures that changed most. With a summary, outages, restarts and decay are marked.
    """
    intervals = {name: _intervals(state) for name, state in runs.items()}
    axis = _TimeAxis(max(max(state.now_s, intervals[name].end_s) for name, state in runs.items()))
    with_lag = summary is not None and summary.client.saturated
    charts = [(chart, math.inf) for name in runs if (chart := _errors_chart(name, intervals[name], axis))]
    traces: dict[Measure, list[Plot]] = {}
    curves: dict[Measure, list[_Curve]] = {}
    for place, (name, state) in enumerate(runs.items()):
        for curve in _curves(intervals[name], state.now_s, with_lag):
            trace = _trace(curve, name, place, intervals[name].middles(axis))
            if len(runs) > 2 and curve.measure in TIMINGS:
                trace = in_legend_once(trace, name, curve.statistic == "p50")
            traces.setdefault(curve.measure, []).append(trace)
            curves.setdefault(curve.measure, []).append(curve)
    for measure in traces:
        title = f"{measure.title} (dotted: max)" if len(runs) > 2 and measure in TIMINGS else measure.title
        chart = Chart(f"time-{measure.id}", title, measure.definition, traces[measure], axis.layout())
        charts.append(_with_trend(chart, curves[measure]))
    if not summary:
        return in_reading_order(charts)
    (state,) = runs.values()
    ordered = in_reading_order([_with_limits(chart, change, state, summary) for chart, change in charts])
    for place, chart in enumerate(ordered):
        chart.layout["shapes"] += _event_shapes(state, summary, axis, chart, labelled=place == 0)
    return ordered


def _intervals(state: RunState) -> _Intervals:
    buckets = state.timeline.buckets
    width_s = state.timeline.width
    while len(buckets) > _MOST_POINTS or (len(buckets) > _FEWEST_POINTS and _is_sparse(buckets)):
        buckets = paired(buckets)
        width_s *= 2
    return _Intervals(buckets, width_s)


def _is_sparse(buckets: list[Bucket]) -> bool:
    counts = [bucket.requests for bucket in buckets if bucket.requests]
    return not counts or median(counts) < _FEWEST_REQUESTS


def _errors_chart(run: str, intervals: _Intervals, axis: _TimeAxis) -> Chart | None:
    bars = outcome_counts(intervals.middles(axis), intervals.buckets, axis.at(intervals.width_s))
    if not bars:
        return None
    title = joined(", ", "Requests that were not ok", run)
    layout = axis.layout() | {"barmode": "stack", "showlegend": True}
    return Chart(joined("-", "time-errors", run), title, DEFINITIONS["not ok"], bars, layout)


def _curves(intervals: _Intervals, end_s: float, with_lag: bool) -> list[_Curve]:
    """Return every curve of one run that has a value above zero."""
    buckets = intervals.buckets
    curves = [
        _Curve(measure, statistic, [figure(bucket.digests[measure.id], statistic) for bucket in buckets])
        for measure in TIMINGS
        for statistic in ("p50", "max")
    ]
    # The run may end early in its last interval.
    lengths = [min(intervals.width_s, end_s - place * intervals.width_s) for place in range(len(buckets))]
    if any(bucket.output_tokens for bucket in buckets):
        curves.append(_Curve(TOKEN_RATE, "", _rates([bucket.output_tokens for bucket in buckets], lengths)))
    else:
        curves.append(_Curve(REQUEST_RATE, "", _rates([bucket.ok for bucket in buckets], lengths)))
    curves.append(_Curve(_IN_FLIGHT, "", [bucket.peak_in_flight or None for bucket in buckets]))
    curves.append(_Curve(_PROMPT_TOKENS, "", [bucket.peak_prompt_tokens or None for bucket in buckets]))
    curves += _server_curves(buckets)
    if with_lag:
        curves.append(_Curve(_LAG, "", [bucket.peak_lag_ms for bucket in buckets]))
    return [curve for curve in curves if any(curve.y)]


def _rates(counts: Sequence[int], lengths: Sequence[float]) -> list[float | None]:
    """Return the count per second for each interval, given their lengths in seconds.

    Requests end in bursts, so a very short interval would show a false spike or dip. It is pooled with a neighbour.
    """
    shortest = fmean(lengths) / 2 if lengths else 0
    pools: list[list[int]] = []
    for place, length in enumerate(lengths):
        if pools and min(length, sum(lengths[earlier] for earlier in pools[-1])) < shortest:
            pools[-1].append(place)
        else:
            pools.append([place])
    rates: list[float | None] = []
    for pool in pools:
        seconds = sum(lengths[place] for place in pool)
        rates += [sum(counts[place] for place in pool) / seconds if seconds > 0 else None] * len(pool)
    return rates


def _server_curves(buckets: list[Bucket]) -> Iterator[_Curve]:
    for name, title in METRICS.items():
        scale, unit = _scale_and_unit(name)
        definition = "The highest value that the server reported in each interval."
        measure = Measure(name, joined(", ", f"Server: {title}", unit), definition, unit)
        y = [bucket.metrics[name] * scale if name in bucket.metrics else None for bucket in buckets]
        yield _Curve(measure, "", y)


def _scale_and_unit(metric: str) -> tuple[float, str]:
    if metric.endswith("_bytes"):
        return 1 / MEGABYTE, "MB"
    if metric.endswith("_usage"):
        return 100, "%"
    return 1, ""


def _trace(curve: _Curve, run: str, place: int, x: list[float]) -> Plot:
    colour, _, dash = style_of(place)
    if curve.statistic == "max":
        dash = "dot"
    # The server's metrics may be read less often than once in an interval.
    trace = line(joined(" ", run, curve.statistic), x, curve.y, colour, dash, connectgaps=curve.measure.id in METRICS)
    return with_unit(trace, curve.measure.unit)


def _with_trend(chart: Chart, curves: list[_Curve]) -> tuple[Chart, float]:
    """Return the chart, marked as flat if it is, and its trend.

    Compared runs are laid end to end, so a difference between them counts as a change.
    """
    by_statistic: dict[str, list[float]] = {}
    for curve in curves:
        by_statistic.setdefault(curve.statistic, []).extend(curve.steady_values())
    flat = all(map(is_flat, by_statistic.values()))
    return chart._replace(flat=flat), trend(by_statistic[curves[0].statistic])


def _with_limits(chart: Chart, change: float, state: RunState, summary: Summary) -> tuple[Chart, float]:
    """Draw the SLOs on a chart. A figure that is judged by an SLO, or that has decayed, is never folded away."""
    metric = chart.id.removeprefix("time-")
    rules = slo_rules(state.rules.slos, metric)
    chart = chart._replace(layout=chart.layout | {"shapes": rules}, flat=chart.flat and not rules)
    if summary.decay and summary.decay.metric == metric:
        return chart._replace(flat=False), math.inf
    return chart, change


def _event_shapes(state: RunState, summary: Summary, axis: _TimeAxis, chart: Chart, labelled: bool) -> list[Plot]:
    """Return the marks for outages, restarts, resumes and the start of decay."""
    shapes = []
    for outage in summary.outages[:_MOST_SHAPES]:
        end_s = outage.start_s + max(outage.length_s, state.now_s * _NARROWEST_OUTAGE)
        shapes.append(shaded_band(axis.at(outage.start_s), axis.at(end_s), ""))
    marks = [(at_s, "restart") for at_s in state.restarts[:_MOST_SHAPES]]
    marks += [(gap.start_s, "resumed") for gap in state.gaps[:_MOST_RESUMES]]
    labelled = labelled and len(marks) <= _MOST_LABELS
    shapes += [vertical_rule(axis.at(at_s), text if labelled else "", "@muted", "dot") for at_s, text in marks]
    if decay := summary.decay:
        text = "decay begins" if chart.id == f"time-{decay.metric}" else ""
        shapes.append(vertical_rule(axis.at(decay.onset_s), text, "@warn"))
    return shapes


def hunt_charts(state: RunState) -> list[Chart]:
    """Return the charts of a hunt: its findings, then the figures that changed most, and the flat ones last."""
    axis = _TimeAxis(state.now_s)
    resumes = [vertical_rule(axis.at(gap.start_s), "", "@muted", "dot") for gap in state.gaps[:_MOST_RESUMES]]
    layout = axis.layout() | {"shapes": resumes, "showlegend": False}
    charts = []
    if findings := _findings_chart(state, axis, layout):
        charts.append((findings, math.inf))
    if not state.hunt.points:
        return in_reading_order(charts)
    for measure, trace in _hunt_progress(state, axis):
        if any(trace["y"]):
            charts.append((_hunt_chart(measure, trace, layout), 0.0))
    intervals = _Intervals(state.timeline.buckets, state.timeline.width)
    for curve in _server_curves(intervals.buckets):
        if any(curve.y):
            trace = line("", intervals.middles(axis), curve.y, "@one", connectgaps=True, mode="lines")
            charts.append(_with_trend(_hunt_chart(curve.measure, trace, layout), [curve]))
    return in_reading_order(charts)


def _hunt_chart(measure: Measure, trace: Plot, layout: Plot) -> Chart:
    return Chart(f"hunt-{measure.id}", measure.title, measure.definition, [with_unit(trace, measure.unit)], layout)


def _hunt_progress(state: RunState, axis: _TimeAxis) -> Iterator[tuple[Measure, Plot]]:
    points = state.hunt.points  # each holds what happened since the one before it
    times = [0.0, *(point.t for point in points)]
    x = [axis.at(at_s) for at_s in times]

    counts = [sum(point.outcomes.values()) for point in points]
    rates = _rates(counts, [end_s - start_s for start_s, end_s in pairwise(times)])
    steps = line("", x, [rates[0], *rates], "@one", mode="lines")
    steps["line"]["shape"] = "vh"
    yield Measure("requests", "Requests a second", DEFINITIONS["requests"], "requests/s"), steps

    definition = "Pairs of request features that the server supports, and that have been sent together."
    pairs = line("", x, [0, *_pairs_so_far(state)], "@good", mode="lines")
    yield Measure("pairs", "Feature pairs tried", definition, "pairs"), pairs

    unit = axis.unit[1]
    spent = line("", x, [0, *accumulate(axis.at(point.investigating_s) for point in points)], "@two", mode="lines")
    title = f"Time spent confirming and shrinking failures, {unit}"
    yield Measure("investigating", title, "The total since the hunt began.", unit), spent


def _pairs_so_far(state: RunState) -> Iterator[int]:
    features = state.hunt.survey.features if state.hunt.survey else []
    untried = set(combinations(sorted(set(features)), 2))  # each in alphabetical order, as the journal has them
    total = len(untried)
    for point in state.hunt.points:
        untried.difference_update(point.pairs)
        yield total - len(untried)


def _findings_chart(state: RunState, axis: _TimeAxis, layout: Plot) -> Chart | None:
    """Restarts are in the bottom row, and unconfirmed failures above them.

    Each finding has a row of its own, because most come early and close together.
    """
    unconfirmed = [event.unconfirmed for event in state.hunt.unconfirmed.values()]
    findings = [event.finding for event in state.hunt.findings.values()]
    traces: list[Plot] = []
    if restarts := state.restarts[:_MOST_RESTARTS]:
        markers = _markers("restart", restarts, axis, "@muted", "line-ns-open")
        traces.append(markers | {"y": [0] * len(restarts), "hoverinfo": "x+name"})
    if unconfirmed:
        markers = _failure_markers("unconfirmed", unconfirmed, axis, "@warn", "circle-open")
        traces.append(markers | {"y": [len(traces)] * len(unconfirmed)})
    if findings:
        markers = _failure_markers("finding", findings, axis, "@bad", "diamond")
        heights = [len(traces) + place % _MOST_FINDING_ROWS for place in range(len(findings))]
        traces.append(markers | {"y": heights, "mode": "markers+text"})
    if not traces:
        return None
    rows = max(traces[-1]["y"]) + 1
    layout = layout | {
        "height": _FRAME_PIXELS + rows * _ROW_PIXELS,
        "yaxis": {"visible": False, "range": [-1, rows]},
        "hovermode": "closest",
        "showlegend": True,
    }
    return Chart(
        "hunt-marks", "Findings and restarts", "Each finding is marked when it first happened.", traces, layout
    )


def _failure_markers(name: str, failures: Sequence[HuntFailure], axis: _TimeAxis, colour: str, symbol: str) -> Plot:
    return _markers(name, [failure.found_s for failure in failures], axis, colour, symbol) | {
        "text": [str(failure.id) for failure in failures],
        "textposition": "middle right",
        "hovertext": [label(f"{failure.id}. {failure.title}") for failure in failures],
        "hoverinfo": "text",
    }


def _markers(name: str, times: list[float], axis: _TimeAxis, colour: str, symbol: str) -> Plot:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [axis.at(at_s) for at_s in times],
        "marker": {"color": colour, "symbol": symbol, "size": 9},
        "cliponaxis": False,
    }

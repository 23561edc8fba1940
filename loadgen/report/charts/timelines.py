"""Figures against time, on one shared axis."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from loadgen.model.hunt import Sighted
from loadgen.model.summary import Summary
from loadgen.report.cells import MEGABYTE, METRICS
from loadgen.report.charts.parts import (
    DEFINITIONS,
    REQUESTS,
    THROUGHPUT,
    TIMINGS,
    Chart,
    Panel,
    Plot,
    Style,
    band,
    in_legend_once,
    joined,
    label,
    line,
    outcome_bars,
    slo_rules,
    style_of,
    upright,
)
from loadgen.report.hunt import supported_pairs
from loadgen.store.state import RunState
from loadgen.store.stats import figure
from loadgen.store.timeline import Bucket, paired

# Figures against time, on one shared axis.


_MAX_DASH = "dot"
_MOST_POINTS = 240  # a few pixels each
# A bucket with one request in it shows only noise, so sparse ones are merged, down to this many.
_FEWEST_POINTS = 40
_FEWEST_REQUESTS = 6
_NARROWEST_BAND = 1 / 300  # of the run, so that a short outage in a long night still shows
_MOST_SHAPES = 300  # more would be a solid block, and slow to draw
_MOST_RESUMES = 50
_MOST_LABELS = 6


class Unit(NamedTuple):
    seconds: int
    name: str
    beyond_s: int  # the length of run from which it is used


_UNITS = (Unit(3600, "hours", 7200), Unit(60, "minutes", 300), Unit(1, "seconds", -1))


class _Curve(NamedTuple):
    panel: Panel
    name: str
    y: list[float | None]


def timeline_charts(runs: dict[str, RunState], summary: Summary | None) -> list[Chart]:
    """`summary` adds one run's outages, restarts and decay."""
    end_s = max(state.now_s for state in runs.values())
    unit = unit_for(end_s)
    with_lag = summary is not None and summary.client.saturated
    panels: dict[Panel, list[Plot]] = {}
    for place, (name, state) in enumerate(runs.items()):
        for panel, trace in _traces(name, state, style_of(place), unit, with_lag):
            if len(runs) > 2 and panel in TIMINGS:
                trace = in_legend_once(trace, name, trace["line"]["dash"] != _MAX_DASH)
            panels.setdefault(panel, []).append(trace)
    charts: list[Chart] = []
    for panel, traces in panels.items():
        layout: Plot = {"xaxis": time_axis(end_s, unit), "barmode": "stack"}
        if summary:
            layout["shapes"] = _shapes(next(iter(runs.values())), summary, unit, panel, not charts)
        if panel.id.startswith("errors"):
            layout["showlegend"] = True
        title = f"{panel.title} (dotted: max)" if len(runs) > 2 and panel in TIMINGS else panel.title
        charts.append(Chart(f"time-{panel.id}", title, panel.definition, traces, layout))
    return charts


def unit_for(end_s: float) -> Unit:
    return next(unit for unit in _UNITS if end_s > unit.beyond_s)


def time_axis(end_s: float, unit: Unit) -> Plot:
    return {"range": [0, end_s / unit.seconds], "title": {"text": unit.name}}


def resume_marks(state: RunState, unit: Unit) -> list[Plot]:
    return [upright(gap.start_s / unit.seconds, "", "@muted", "dot") for gap in state.gaps[:_MOST_RESUMES]]


def server_traces(state: RunState, unit: Unit) -> Iterator[tuple[Panel, Plot]]:
    buckets = state.timeline.buckets
    x = _middles(len(buckets), state.timeline.width, unit)
    for panel, name, y in _server_curves(buckets):
        yield panel, line(name, x, y, "@one", connectgaps=True, mode="lines")


def _middles(count: int, width: float, unit: Unit) -> list[float]:
    return [round((place + 1 / 2) * width / unit.seconds, 4) for place in range(count)]


def _traces(run: str, state: RunState, style: Style, unit: Unit, with_lag: bool) -> Iterator[tuple[Panel, Plot]]:
    colour, _, dash = style
    buckets, width = _buckets(state)
    x = _middles(len(buckets), width, unit)
    errors = Panel(joined("-", "errors", run), joined(", ", "Requests that were not ok", run), DEFINITIONS["not ok"])
    for bar in outcome_bars(x, buckets, with_ok=False, width=width / unit.seconds):
        yield errors, bar
    curves = [*_load_curves(buckets, width), *_server_curves(buckets)]
    if with_lag:
        lag = Panel("lag", "loadgen's event-loop lag, ms", DEFINITIONS["lag"])
        curves.append(_Curve(lag, "", [bucket.peak_lag_ms for bucket in buckets]))
    for panel, name, y in curves:
        if any(y):
            stroke = _MAX_DASH if name == "max" else dash
            yield panel, line(joined(" ", run, name), x, y, colour, stroke, connectgaps=panel.id in METRICS)


def _buckets(state: RunState) -> tuple[list[Bucket], float]:
    buckets = state.timeline.buckets
    width = state.timeline.width
    while len(buckets) > _MOST_POINTS or (len(buckets) > _FEWEST_POINTS and _is_sparse(buckets)):
        buckets = paired(buckets)
        width *= 2
    return buckets, width


def _is_sparse(buckets: list[Bucket]) -> bool:
    counts = [bucket.requests for bucket in buckets if bucket.requests]
    return not counts or median(counts) < _FEWEST_REQUESTS


def _load_curves(buckets: list[Bucket], width: float) -> Iterator[_Curve]:
    for panel in TIMINGS:
        for name in ("p50", "max"):
            yield _Curve(panel, name, [figure(bucket.digests[panel.id], name) for bucket in buckets])
    if any(bucket.output_tokens for bucket in buckets):
        yield _Curve(THROUGHPUT, "", [bucket.output_tokens / width for bucket in buckets])
    else:
        yield _Curve(REQUESTS, "", [bucket.ok / width for bucket in buckets])
    requests = Panel("in_flight", "Requests in flight", DEFINITIONS["in flight"])
    yield _Curve(requests, "", [bucket.peak_in_flight or None for bucket in buckets])
    tokens = Panel("prompt_tokens", "Prompt tokens in flight", DEFINITIONS["in flight"])
    yield _Curve(tokens, "", [bucket.peak_prompt_tokens or None for bucket in buckets])


def _server_curves(buckets: list[Bucket]) -> Iterator[_Curve]:
    for name, title in METRICS.items():
        scale, unit = _scale(name)
        panel = Panel(name, f"Server: {title}{unit}", "The highest value that the server showed in each interval.")
        yield _Curve(panel, "", [b.metrics[name] * scale if name in b.metrics else None for b in buckets])


def _scale(metric: str) -> tuple[float, str]:
    if metric.endswith("_bytes"):
        return 1 / MEGABYTE, ", MB"
    if metric.endswith("_usage"):
        return 100, ", %"
    return 1, ""


def _shapes(state: RunState, summary: Summary, unit: Unit, panel: Panel, is_top: bool) -> list[Plot]:
    shapes = []
    for outage in summary.outages[:_MOST_SHAPES]:
        end_s = outage.start_s + max(outage.length_s, state.now_s * _NARROWEST_BAND)
        shapes.append(band(outage.start_s / unit.seconds, end_s / unit.seconds, ""))
    marks = [(at_s, "restart") for at_s in state.restarts[:_MOST_SHAPES]]
    marks += [(gap.start_s, "resumed") for gap in state.gaps[:_MOST_RESUMES]]
    labelled = is_top and len(marks) <= _MOST_LABELS
    shapes += [upright(at_s / unit.seconds, text if labelled else "", "@muted", "dot") for at_s, text in marks]
    if decay := summary.decay:
        shapes.append(
            upright(decay.onset_s / unit.seconds, "decay begins" if panel.id == decay.metric else "", "@warn")
        )
    return shapes + slo_rules(state.rules.slos, panel.id)


# A hunt against time: what it met, how hard it sent, and how far it had come.


_MARKS = Panel("marks", "Findings and restarts", "Each finding stands where it first showed.")
_REQUESTS = Panel("requests", "Requests a second", "Requests that ended, however they did.")
_PAIRS = Panel("pairs", "Feature pairs tried", "Pairs of supported features that have met in an episode.")
_MOST_RESTARTS = 1000  # more would be a solid line
_MOST_ROWS = 16  # of findings. Later ones begin again at the bottom.
_MARK_SIZE = 9
_ROW_HEIGHT = 13
_FRAME_HEIGHT = 105  # pixels, for the legend and the axis


def hunt_charts(state: RunState) -> list[Chart]:
    unit = unit_for(state.now_s)
    layout = {"xaxis": time_axis(state.now_s, unit), "shapes": resume_marks(state, unit), "showlegend": False}
    charts = []
    if marks := _marks(state, unit):
        charts.append(_chart(_MARKS, marks, layout | _marks_layout(marks)))
    if state.hunt.points:
        curves = [*_progress(state, unit), *server_traces(state, unit)]
        charts += [_chart(panel, [trace], layout) for panel, trace in curves if any(trace["y"])]
    return charts


def _chart(panel: Panel, traces: list[Plot], layout: Plot) -> Chart:
    return Chart(f"hunt-{panel.id}", panel.title, panel.definition, traces, layout)


def _progress(state: RunState, unit: Unit) -> Iterator[tuple[Panel, Plot]]:
    """Each point holds what happened since the one before it."""
    points = state.hunt.points
    times = [0.0, *(point.t for point in points)]
    x = [round(at_s / unit.seconds, 4) for at_s in times]
    rates = [
        sum(point.outcomes.values()) / (end_s - start_s) if end_s > start_s else None
        for point, (start_s, end_s) in zip(points, pairwise(times), strict=True)
    ]
    steps = line("", x, [rates[0], *rates], "@one", mode="lines")
    steps["line"]["shape"] = "vh"
    yield _REQUESTS, steps
    yield _PAIRS, line("", x, [0, *_pairs_so_far(state)], "@good", mode="lines")
    spent = accumulate(point.investigating_s / unit.seconds for point in points)
    panel = Panel("investigating", f"Time spent confirming and shrinking, {unit.name}", "In all, since the start.")
    yield panel, line("", x, [0, *spent], "@two", mode="lines")


def _pairs_so_far(state: RunState) -> Iterator[int]:
    untried = supported_pairs(state.hunt)
    total = len(untried)
    for point in state.hunt.points:
        untried.difference_update(point.pairs)
        yield total - len(untried)


def _marks(state: RunState, unit: Unit) -> list[Plot]:
    """From the bottom: restarts, unconfirmed failures, and a row for each finding, since most come early and close."""
    hunt = state.hunt
    suspects = [suspected.unconfirmed for suspected in hunt.unconfirmed.values()]
    findings = [found.finding for found in hunt.findings.values()]
    marks: list[Plot] = []
    if restarts := state.restarts[:_MOST_RESTARTS]:
        row = _row("restart", restarts, unit, "@muted", "line-ns-open")
        marks.append(row | {"y": [0] * len(restarts), "hoverinfo": "x+name"})
    if suspects:
        row = _sightings("unconfirmed", suspects, unit, "@warn", "circle-open")
        marks.append(row | {"y": [len(marks)] * len(suspects)})
    if findings:
        row = _sightings("finding", findings, unit, "@bad", "diamond")
        heights = [len(marks) + place % _MOST_ROWS for place in range(len(findings))]
        marks.append(row | {"y": heights, "mode": "markers+text"})
    return marks


def _marks_layout(marks: list[Plot]) -> Plot:
    rows = max(marks[-1]["y"]) + 1
    return {
        "height": _FRAME_HEIGHT + rows * _ROW_HEIGHT,
        "yaxis": {"visible": False, "range": [-1, rows]},
        "hovermode": "closest",
        "showlegend": True,
    }


def _sightings(name: str, sighted: Sequence[Sighted], unit: Unit, colour: str, symbol: str) -> Plot:
    return _row(name, [each.found_s for each in sighted], unit, colour, symbol) | {
        "text": [str(each.id) for each in sighted],
        "textposition": "middle right",
        "hovertext": [label(f"{each.id}. {each.title}") for each in sighted],
        "hoverinfo": "text",
    }


def _row(name: str, times: list[float], unit: Unit, colour: str, symbol: str) -> Plot:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [round(at_s / unit.seconds, 4) for at_s in times],
        "marker": {"color": colour, "symbol": symbol, "size": _MARK_SIZE},
        "cliponaxis": False,
    }

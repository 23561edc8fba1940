"""Charts of a hunt against time: its findings, how much it sent, and how far its coverage came."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, pairwise

from loadgen.model.hunt import HuntFailure
from loadgen.report.charts.parts import DEFINITIONS, Chart, Measure, Plot, label, line, with_unit
from loadgen.report.charts.timelines import TimeAxis, in_reading_order, per_second, resume_marks, server_charts
from loadgen.store.state import RunState

_MOST_RESTARTS = 1000  # more would be a solid line
_MOST_FINDING_ROWS = 16  # later findings begin again at the bottom
_ROW_PIXELS = 13
_FRAME_PIXELS = 95  # for the legend and the axis


def hunt_charts(state: RunState) -> list[Chart]:
    """Return the findings first, then the figures that changed most, and the flat ones last."""
    axis = TimeAxis(state.now_s)
    charts = []
    if findings := _findings_chart(state, axis):
        charts.append((findings, math.inf))
    if state.hunt.points:
        for measure, trace in _progress(state, axis):
            if any(trace["y"]):
                data = [with_unit(trace, measure.unit)]
                charts.append(
                    (Chart(f"hunt-{measure.id}", measure.title, measure.definition, data, axis.layout()), 0.0)
                )
        charts += server_charts(state, axis)
    for chart, _ in charts:
        chart.layout["shapes"] = resume_marks(state, axis)
    return in_reading_order(charts)


def _progress(state: RunState, axis: TimeAxis) -> Iterator[tuple[Measure, Plot]]:
    points = state.hunt.points  # each holds what happened since the one before it
    times = [0.0, *(point.t for point in points)]
    x = [axis.at(at_s) for at_s in times]

    counts = [sum(point.outcomes.values()) for point in points]
    rates = per_second(counts, [end_s - start_s for start_s, end_s in pairwise(times)])
    steps = line("", x, [rates[0], *rates], "@one", mode="lines")
    steps["line"]["shape"] = "vh"
    yield Measure("requests", "Requests a second", DEFINITIONS["requests"], "requests/s"), steps

    definition = "Pairs of request features that the server supports, and that have been sent together."
    pairs = line("", x, [0, *_pairs_so_far(state)], "@three", mode="lines")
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


def _findings_chart(state: RunState, axis: TimeAxis) -> Chart | None:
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
    layout = axis.layout() | {
        "height": _FRAME_PIXELS + rows * _ROW_PIXELS,
        "yaxis": {"visible": False, "range": [-1, rows]},
        "hovermode": "closest",
        "showlegend": True,
    }
    return Chart(
        "hunt-marks", "Findings and restarts", "Each finding is marked when it first happened.", traces, layout
    )


def _failure_markers(name: str, failures: Sequence[HuntFailure], axis: TimeAxis, colour: str, symbol: str) -> Plot:
    return _markers(name, [failure.found_s for failure in failures], axis, colour, symbol) | {
        "text": [str(failure.id) for failure in failures],
        "textposition": "middle right",
        "hovertext": [label(f"{failure.id}. {failure.title}") for failure in failures],
        "hoverinfo": "text",
    }


def _markers(name: str, times: list[float], axis: TimeAxis, colour: str, symbol: str) -> Plot:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [axis.at(at_s) for at_s in times],
        "marker": {"color": colour, "symbol": symbol, "size": 9},
        "cliponaxis": False,
    }

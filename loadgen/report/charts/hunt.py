"""A hunt against time: what it met, how hard it sent, and how far it had come."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from loadgen.model.hunt import Sighted
from loadgen.report.charts.parts import Chart, Panel, Plot, label, line
from loadgen.report.charts.timelines import Unit, resume_marks, server_traces, time_axis, unit_for
from loadgen.report.coverage import supported_pairs
from loadgen.store.fold import Fold

_MARKS = Panel("marks", "Findings and restarts", "Each finding stands where it first showed.")
_REQUESTS = Panel("requests", "Requests a second", "Requests that ended, however they did.")
_PAIRS = Panel("pairs", "Feature pairs tried", "Pairs of supported features that have met in an episode.")
_MOST_RESTARTS = 1000  # more would be a solid line
_MOST_ROWS = 16  # of findings. Later ones begin again at the bottom.
_MARK_SIZE = 9
_ROW_HEIGHT = 13
_FRAME_HEIGHT = 105  # pixels, for the legend and the axis


def hunt_charts(fold: Fold) -> list[Chart]:
    unit = unit_for(fold.now_s)
    layout = {"xaxis": time_axis(fold.now_s, unit), "shapes": resume_marks(fold, unit), "showlegend": False}
    charts = []
    if marks := _marks(fold, unit):
        charts.append(_chart(_MARKS, marks, layout | _marks_layout(marks)))
    if fold.hunt.points:
        curves = [*_progress(fold, unit), *server_traces(fold, unit)]
        charts += [_chart(panel, [trace], layout) for panel, trace in curves if any(trace["y"])]
    return charts


def _chart(panel: Panel, traces: list[Plot], layout: Plot) -> Chart:
    return Chart(f"hunt-{panel.id}", panel.title, panel.definition, traces, layout)


def _progress(fold: Fold, unit: Unit) -> Iterator[tuple[Panel, Plot]]:
    """Each point holds what happened since the one before it."""
    points = fold.hunt.points
    times = [0.0, *(point.t for point in points)]
    x = [round(at_s / unit.seconds, 4) for at_s in times]
    rates = [
        sum(point.outcomes.values()) / (end_s - start_s) if end_s > start_s else None
        for point, (start_s, end_s) in zip(points, pairwise(times), strict=True)
    ]
    steps = line("", x, [rates[0], *rates], "@one", mode="lines")
    steps["line"]["shape"] = "vh"
    yield _REQUESTS, steps
    yield _PAIRS, line("", x, [0, *_pairs_so_far(fold)], "@good", mode="lines")
    spent = accumulate(point.investigating_s / unit.seconds for point in points)
    panel = Panel("investigating", f"Time spent confirming and shrinking, {unit.name}", "In all, since the start.")
    yield panel, line("", x, [0, *spent], "@two", mode="lines")


def _pairs_so_far(fold: Fold) -> Iterator[int]:
    untried = supported_pairs(fold.hunt)
    total = len(untried)
    for point in fold.hunt.points:
        untried.difference_update(point.pairs)
        yield total - len(untried)


def _marks(fold: Fold, unit: Unit) -> list[Plot]:
    """From the bottom: restarts, unconfirmed failures, and a row for each finding, since most come early and close."""
    hunt = fold.hunt
    suspects = [suspected.unconfirmed for suspected in hunt.unconfirmed.values()]
    findings = [found.finding for found in hunt.findings.values()]
    marks: list[Plot] = []
    if restarts := fold.restarts[:_MOST_RESTARTS]:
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

"""The requests around a failure."""

from typing import NamedTuple

from loadgen.model.failure import Incident, IncidentRequest
from loadgen.report.charts.parts import Chart, Plot, label

_ROWS = 48  # as many as fit a screen
_ROW_PIXELS = 15
_FRAME_PIXELS = 130
_FEWEST_ROWS = 6
_ABOVE_FIRST_ROW = 0.6
_BELOW_LAST_ROW = 0.4
_FAILED = {"symbol": "x", "color": "@bad"}
_CANCELLED = {"symbol": "square-open", "color": "@ink"}
_FINE = {"symbol": "circle-open", "color": "@one"}
_HATCHED = {"color": "@muted", "pattern": {"shape": "/", "size": 5, "fillmode": "overlay"}}


class _Bar(NamedTuple):
    """One request's life, in milliseconds."""

    start: float
    waiting: float
    generating: float
    end: float


def incident_charts(incident: Incident) -> tuple[list[Chart], int]:
    """The waterfall and the map of lengths, and how many requests the waterfall leaves out."""
    pool = [request for request in incident.requests if request.role != "lead_up"] or incident.requests
    chosen = sorted(pool, key=_innocence)[:_ROWS]
    chosen.sort(key=lambda request: request.offset_s)
    charts = [_waterfall(chosen, incident.failure.offset_s or 0), _lengths(incident.requests)]
    return charts, len(pool) - len(chosen)


def _innocence(request: IncidentRequest) -> tuple[bool, bool, int]:
    """The first to fail, then the largest: those are the suspects."""
    return request.role != "failed", not _failed(request), -request.input_tokens


def _failed(request: IncidentRequest) -> bool:
    return request.outcome not in (None, "ok", "cancelled")


def _points(name: str, x: list[float], y: list[float], marker: Plot) -> Plot:
    return {"type": "scatter", "mode": "markers", "name": label(name), "x": x, "y": y, "marker": marker | {"size": 9}}


def _row_label(request: IncidentRequest) -> str:
    mark = "✓" if request.outcome == "ok" else "–"
    if _failed(request):
        mark = "✗"
    return f"{request.input_tokens:,} → {request.output_tokens or '?'} {mark}"


def _bar(request: IncidentRequest, origin_s: float, failed_at_s: float) -> _Bar:
    start = round((request.offset_s - origin_s) * 1000, 1)
    life = request.latency_ms or max(0.0, (failed_at_s - request.offset_s) * 1000)
    waiting = min(life, request.ttft_ms or life)
    return _Bar(start, waiting, life - waiting, start + life)


def _waterfall(requests: list[IncidentRequest], failed_at_s: float) -> Chart:
    bars = [_bar(request, requests[0].offset_s, failed_at_s) for request in requests]
    common = {
        "type": "bar",
        "orientation": "h",
        "y": list(range(len(bars))),
        "hovertemplate": "%{x:,.0f} ms, %{customdata}",
        "customdata": [label(f"{request.kind}: {request.outcome or 'still in flight'}") for request in requests],
    }
    waiting = {"base": [bar.start for bar in bars], "x": [bar.waiting for bar in bars]}
    generating = {"base": [bar.start + bar.waiting for bar in bars], "x": [bar.generating for bar in bars]}
    data = [
        common | waiting | {"name": "waiting", "marker": _HATCHED},
        common | generating | {"name": "generating", "marker": {"color": "@one"}},
        *_endings(requests, bars),
    ]
    definition = "Each bar is one request: waiting for its first token, then generating. Unstreamed, it only waits."
    return Chart("waterfall", "Requests in flight (prompt → max tokens)", definition, data, _rows_layout(requests))


def _endings(requests: list[IncidentRequest], bars: list[_Bar]) -> list[Plot]:
    traces = []
    for outcome in sorted({request.outcome or "ok" for request in requests} - {"ok"}):
        rows = [row for row, request in enumerate(requests) if request.outcome == outcome]
        marker = _CANCELLED if outcome == "cancelled" else _FAILED
        traces.append(_points(outcome, [bars[row].end for row in rows], list(rows), marker))
    return traces


def _rows_layout(requests: list[IncidentRequest]) -> Plot:
    return {
        "barmode": "overlay",
        "height": _FRAME_PIXELS + _ROW_PIXELS * max(len(requests), _FEWEST_ROWS),
        "xaxis": {"title": {"text": "ms"}},
        "yaxis": {
            "tickvals": list(range(len(requests))),
            "ticktext": [_row_label(request) for request in requests],
            "range": [len(requests) - _BELOW_LAST_ROW, -_ABOVE_FIRST_ROW],
            "showgrid": False,
            "tickfont": {"size": 10},
            "zeroline": False,
        },
        "margin": {"l": 104},
        "hovermode": "closest",
    }


def _lengths(requests: list[IncidentRequest]) -> Chart:
    data = [
        _length_points("did not fail", [request for request in requests if not _failed(request)], _FINE),
        _length_points("failed", [request for request in requests if _failed(request)], _FAILED),
    ]
    layout = {
        "xaxis": {"title": {"text": "prompt tokens"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": "max tokens"}},
        "hovermode": "closest",
    }
    return Chart("lengths", "Input against output length", "The incident's requests, lead-up included.", data, layout)


def _length_points(name: str, requests: list[IncidentRequest], marker: Plot) -> Plot:
    pairs = sorted({(request.input_tokens, request.output_tokens or 0) for request in requests})
    return _points(name, [prompt for prompt, _ in pairs], [limit for _, limit in pairs], marker)

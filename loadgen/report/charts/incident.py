"""The requests around a failure."""

from loadgen.model import Json
from loadgen.report.charts.parts import Chart, label
from loadgen.results.incident import Entry, Incident

_ROWS = 48
_FAILED = {"symbol": "x", "color": "@bad"}


def incident_charts(incident: Incident) -> tuple[list[Chart], int]:
    """The waterfall and the map of lengths, and how many requests the waterfall leaves out."""
    pool = [entry for entry in incident.requests if entry.role != "lead_up"] or incident.requests
    # The first to fail, then the largest: those are the suspects.
    chosen = sorted(pool, key=lambda entry: (entry.role != "failed", not _failed(entry), -entry.input_tokens))[:_ROWS]
    chosen.sort(key=lambda entry: entry.offset_s)
    charts = [_waterfall(chosen, incident.failure.get("offset_s") or 0), _lengths(incident.requests)]
    return charts, len(pool) - len(chosen)


def _failed(entry: Entry) -> bool:
    return entry.outcome not in (None, "ok", "cancelled")


def _points(name: str, x: list[float], y: list[float], marker: Json) -> Json:
    return {"type": "scatter", "mode": "markers", "name": label(name), "x": x, "y": y, "marker": marker | {"size": 9}}


def _row_label(entry: Entry) -> str:
    mark = "✗" if _failed(entry) else "✓" if entry.outcome == "ok" else "–"
    return f"{entry.input_tokens:,} → {entry.output_tokens or '?'} {mark}"


def _waterfall(entries: list[Entry], failed_at_s: float) -> Chart:
    rows = list(range(len(entries)))
    starts = [round((entry.offset_s - entries[0].offset_s) * 1000, 1) for entry in entries]
    lives = [entry.latency_ms or max(0.0, (failed_at_s - entry.offset_s) * 1000) for entry in entries]
    waits = [min(lives[row], entries[row].ttft_ms or lives[row]) for row in rows]
    bar = {
        "type": "bar",
        "orientation": "h",
        "y": rows,
        "hovertemplate": "%{x:,.0f} ms, %{customdata}",
        "customdata": [label(f"{entry.kind}: {entry.outcome or 'still in flight'}") for entry in entries],
    }
    hatched = {"color": "@muted", "pattern": {"shape": "/", "size": 5, "fillmode": "overlay"}}
    firsts, rests = [starts[row] + waits[row] for row in rows], [lives[row] - waits[row] for row in rows]
    data = [
        bar | {"name": "waiting", "base": starts, "x": waits, "marker": hatched},
        bar | {"name": "generating", "base": firsts, "x": rests, "marker": {"color": "@one"}},
    ]
    for outcome in sorted({entry.outcome or "ok" for entry in entries} - {"ok"}):
        ended = [row for row in rows if entries[row].outcome == outcome]
        marker = {"symbol": "square-open", "color": "@ink"} if outcome == "cancelled" else _FAILED
        data.append(_points(outcome, [starts[row] + lives[row] for row in ended], [*ended], marker))
    layout = {
        "barmode": "overlay",
        "height": 130 + 15 * max(len(rows), 6),
        "xaxis": {"title": {"text": "ms"}},
        "yaxis": {
            "tickvals": rows,
            "ticktext": [_row_label(entry) for entry in entries],
            "range": [len(rows) - 0.4, -0.6],
            "showgrid": False,
            "tickfont": {"size": 10},
            "zeroline": False,
        },
        "margin": {"l": 104},
        "hovermode": "closest",
    }
    definition = "Each bar is one request: waiting for its first token, then generating. Unstreamed, it only waits."
    return Chart("waterfall", "Requests in flight (prompt → max tokens)", definition, data, layout)


def _lengths(entries: list[Entry]) -> Chart:
    data = []
    for failed in (False, True):
        pairs = sorted({(e.input_tokens, e.output_tokens or 0) for e in entries if _failed(e) == failed})
        name, marker = ("failed", _FAILED) if failed else ("did not fail", {"symbol": "circle-open", "color": "@one"})
        data.append(_points(name, [prompt for prompt, _ in pairs], [limit for _, limit in pairs], marker))
    layout = {
        "xaxis": {"title": {"text": "prompt tokens"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": "max tokens"}},
        "hovermode": "closest",
    }
    return Chart("lengths", "Input against output length", "The incident's requests, lead-up included.", data, layout)

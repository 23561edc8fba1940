"""What the charts are made of."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

from loadgen.model.judgement import Slo
from loadgen.store.stats import Stats
from loadgen.text import one_line

Plot = dict[str, Any]  # a trace, a shape or a layout, in Plotly's own JSON
DEFINITIONS = {
    "TTFT": "Time to first token: from sending a request to its first generated text. Streamed, ok requests only.",
    "TPOT": "Time per output token: (last token - first token) / (output tokens - 1), for each ok request.",
    "latency": "From sending a request to the end of its answer. Ok requests only.",
    "tokens/s": "Output tokens of ok requests, for each second of load.",
    "not ok": "Requests that did not end in a complete answer, by outcome.",
    "requests": "Requests that ended, however they did.",
    "in flight": "The most that had been sent and had not yet ended.",
    "load": "Requests kept in flight, or sent each second.",
    "lag": "How long loadgen's own event loop was held up. Timings can be off by about this much.",
}
_PATTERNS = ("/", "x", ".", "\\", "+", "-", "|")  # so that colour is never the only difference
_OUTCOME_COLOURS = {"ok": "@good", "cancelled": "@muted", "throttled": "@warn"}
_COLOURS = ("@one", "@two", "@three", "@four", "@five", "@six", "@ink")
_SYMBOLS = ("circle", "diamond", "square", "triangle-up", "triangle-down", "star")
_STROKES = ("solid", "dash", "dashdot", "longdash", "longdashdot")  # unequal counts, so that the mix seldom repeats
_LABEL_WIDTH = 120
_STROKE = 1.5
_FONT = 11


class Panel(NamedTuple):
    id: str
    title: str
    definition: str


class Chart(NamedTuple):
    id: str
    title: str
    definition: str
    data: list[Plot]
    layout: Plot


class Style(NamedTuple):
    """Of one run among several."""

    colour: str
    symbol: str
    dash: str


THROUGHPUT = Panel("output_tokens_per_s", "Throughput, output tokens/s", DEFINITIONS["tokens/s"])
REQUESTS = Panel("requests_per_s", "Throughput, requests/s", "Ok requests, for each second of load.")  # of embeddings
TIMINGS = (
    Panel("ttft_ms", "Time to first token, ms", DEFINITIONS["TTFT"]),
    Panel("tpot_ms", "Time per output token, ms", DEFINITIONS["TPOT"]),
    Panel("latency_ms", "Latency, ms", DEFINITIONS["latency"]),
)


def style_of(place: int) -> Style:
    return Style(*(choices[place % len(choices)] for choices in (_COLOURS, _SYMBOLS, _STROKES)))


def in_legend_once(trace: Plot, run: str, is_first: bool) -> Plot:
    """Among many runs, an entry for every line would crowd out the chart. A click then hides all of a run's."""
    return trace | {"legendgroup": label(run), "showlegend": is_first}


def label(text: str) -> str:
    """Plotly reads a subset of HTML in every label."""
    return html.escape(one_line(text, _LABEL_WIDTH), quote=False)


def joined(separator: str, *parts: str) -> str:
    """A run has a name only when it is compared with another."""
    return separator.join(filter(None, parts))


def line(name: str, x: list[float], y: list[float | None], colour: str, dash: str = "solid", **more: object) -> Plot:
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": label(name),
        "x": x,
        "y": [None if value is None else round(value, 3) for value in y],
        "line": {"color": colour, "dash": dash, "width": 2},
        "marker": {"color": colour, "size": 4},
        **more,
    }


def upright(x: float, text: str, colour: str, dash: str = "dash") -> Plot:
    return {"x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", **_rule(text, colour, dash, "end")}


def slo_rules(slos: list[Slo], metric: str) -> list[Plot]:
    across = {"x0": 0, "x1": 1, "xref": "paper"}
    return [
        {"y0": slo.limit, "y1": slo.limit, **across, **_rule(f"SLO {slo.text}", "@warn", "dot", "start")}
        for slo in slos
        if slo.metric == metric
    ]


def _rule(text: str, colour: str, dash: str, label_at: str) -> Plot:
    position = {"textposition": label_at, "xanchor": "left", "yanchor": "top", "padding": 5}
    return {
        "type": "line",
        "line": {"color": colour, "dash": dash, "width": _STROKE},
        "label": {"text": label(text), "textangle": 0, "font": {"color": colour, "size": _FONT}, **position},
    }


def band(start: float, end: float, text: str) -> Plot:
    caption = {"text": text, "textposition": "top center", "font": {"color": "@bad", "size": _FONT}}
    span = {"x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper"}
    return {"type": "rect", **span, "fillcolor": "@shade", "line": {"width": 0}, "layer": "below", "label": caption}


def outcome_bars(x: list[float], groups: Sequence[Stats], with_ok: bool, **more: object) -> list[Plot]:
    seen = {name for stats in groups for name in stats.outcomes}
    names = sorted(seen - {"ok"})
    if with_ok and "ok" in seen:
        names.insert(0, "ok")
    bars = []
    for place, name in enumerate(names):
        counts = [stats.outcomes[name] for stats in groups]
        marker = _bar_marker(name, place, counts)
        bars.append({"type": "bar", "name": label(name), "x": x, "y": counts, "marker": marker, **more})
    return bars


def _bar_marker(outcome: str, place: int, counts: list[int]) -> Plot:
    colour = _OUTCOME_COLOURS.get(outcome, "@bad")
    shape = "" if outcome == "ok" else _PATTERNS[place % len(_PATTERNS)]
    return {
        "color": colour,
        "pattern": {"shape": shape, "fillmode": "overlay", "size": 6},
        # The outline keeps one failure among thousands visible.
        "line": {"color": colour, "width": [_STROKE if count else 0 for count in counts]},
    }

"""The types, styles, lines and bars that all charts share."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

from loadgen.model.judgement import Slo
from loadgen.report.cells import number
from loadgen.store.stats import Stats
from loadgen.text import one_line

Plot = dict[str, Any]  # a trace, a shape or a layout, in Plotly's own JSON

DEFINITIONS = {
    "TTFT": "Time to first token: from sending a request to its first generated text. Streamed, ok requests only.",
    "TPOT": "Time per output token: (last token - first token) / (output tokens - 1), for each ok request.",
    "latency": "From sending a request to the end of its answer. Ok requests only.",
    "tokens/s": "Output tokens of ok requests, for each second of load.",
    "not ok": "Requests that did not end in a complete, right answer, by outcome.",
    "requests": "Requests that ended, with any outcome.",
    "in flight": "The most that had been sent and had not yet ended.",
    "load": "Requests kept in flight, or sent each second.",
    "lag": "How long loadgen's own event loop was held up. Timings can be off by about this much.",
}

_PATTERNS = ("/", "x", ".", "\\", "+", "-", "|")  # so that colour is never the only difference
_OUTCOME_COLOURS = {"ok": "@good", "cancelled": "@muted", "throttled": "@warn"}
# These three differ in length, so that a combination seldom repeats.
_COLOURS = ("@one", "@two", "@three", "@four", "@five", "@six", "@ink")
_SYMBOLS = ("circle", "diamond", "square", "triangle-up", "triangle-down", "star")
_DASHES = ("solid", "dash", "dashdot", "longdash", "longdashdot")
_LONGEST_LABEL = 120
_RULE_WIDTH = 1.5
_FONT_SIZE = 11


class Chart(NamedTuple):
    id: str
    title: str
    definition: str
    data: list[Plot]
    layout: Plot
    flat: bool = False  # its figures hardly change, so a page may fold it away


class Measure(NamedTuple):
    """What one chart shows on its y axis."""

    id: str
    title: str
    definition: str
    unit: str = ""  # follows a value under the pointer


class Style(NamedTuple):
    """How one run is drawn among several."""

    colour: str
    symbol: str
    dash: str


TOKEN_RATE = Measure("output_tokens_per_s", "Throughput, output tokens/s", DEFINITIONS["tokens/s"], "tokens/s")
# This takes the place of TOKEN_RATE where nothing is generated, as with embeddings.
REQUEST_RATE = Measure(
    "requests_per_s", "Throughput, requests/s", "Ok requests, for each second of load.", "requests/s"
)
TIMINGS = (
    Measure("ttft_ms", "Time to first token, ms", DEFINITIONS["TTFT"], "ms"),
    Measure("tpot_ms", "Time per output token, ms", DEFINITIONS["TPOT"], "ms"),
    Measure("latency_ms", "Latency, ms", DEFINITIONS["latency"], "ms"),
)


def style_of(place: int) -> Style:
    return Style(*(choices[place % len(choices)] for choices in (_COLOURS, _SYMBOLS, _DASHES)))


def label(text: str) -> str:
    """Return the text escaped, because Plotly reads a subset of HTML in every label."""
    return html.escape(one_line(text, _LONGEST_LABEL), quote=False)


def joined(separator: str, *parts: str) -> str:
    """Join the parts that are not empty. A run's name is empty unless runs are compared."""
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


def with_hover(trace: Plot, texts: list[str]) -> Plot:
    """Return the trace with these texts under the pointer, one for each point."""
    # Plotly would call a trace with no name "trace 0".
    template = "%{hovertext}" if trace["name"] else "%{hovertext}<extra></extra>"
    return trace | {"hovertext": texts, "hovertemplate": template}


def with_unit(trace: Plot, unit: str) -> Plot:
    """Return the trace with each value rounded, and followed by its unit, under the pointer."""
    return with_hover(trace, [joined(" ", number(value), unit) for value in trace["y"]])


def in_legend_once(trace: Plot, run: str, is_first: bool) -> Plot:
    """Group a run's lines under one legend entry, since an entry for every line would crowd out the chart."""
    return trace | {"legendgroup": label(run), "showlegend": is_first}


def vertical_rule(x: float, text: str, colour: str, dash: str = "dash") -> Plot:
    """Its label is at the bottom, where a chart that starts at zero has the fewest points."""
    return {"x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", **_rule(text, colour, dash)}


def slo_rules(slos: list[Slo], metric: str) -> list[Plot]:
    full_width = {"x0": 0, "x1": 1, "xref": "paper"}
    return [
        {"y0": slo.limit, "y1": slo.limit, **full_width, **_rule(f"SLO {slo.text}", "@warn", "dot")}
        for slo in slos
        if slo.metric == metric
    ]


def _rule(text: str, colour: str, dash: str) -> Plot:
    position = {"textposition": "start", "xanchor": "left", "yanchor": "bottom", "padding": 4}
    return {
        "type": "line",
        "line": {"color": colour, "dash": dash, "width": _RULE_WIDTH},
        "label": {"text": label(text), "textangle": 0, "font": {"color": colour, "size": _FONT_SIZE}, **position},
    }


def shaded_band(start: float, end: float, text: str) -> Plot:
    caption = {"text": text, "textposition": "bottom center", "font": {"color": "@bad", "size": _FONT_SIZE}}
    span = {"x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper"}
    return {"type": "rect", **span, "fillcolor": "@shade", "line": {"width": 0}, "layer": "below", "label": caption}


def outcome_counts(x: list[float], groups: Sequence[Stats], width: float) -> list[Plot]:
    """Return a row of bars for each outcome other than ok. Their heights are counts of requests."""
    return [
        _outcome_bars(outcome, place, x, groups) | {"y": [stats.outcomes[outcome] for stats in groups], "width": width}
        for place, outcome in enumerate(_outcomes(groups))
        if outcome != "ok"
    ]


def outcome_shares(x: list[float], groups: Sequence[Stats]) -> list[Plot]:
    """Return a row of bars for each outcome. Their heights are percentages of all requests.

    Plotly could work these out, but it would leave out the outcomes that the reader hides in the legend.
    """
    return [
        _outcome_bars(outcome, place, x, groups) | {"y": [round(_percent(stats, outcome), 3) for stats in groups]}
        for place, outcome in enumerate(_outcomes(groups))
    ]


def _outcomes(groups: Sequence[Stats]) -> list[str]:
    """Return the outcomes that occur, with ok first."""
    seen = {outcome for stats in groups for outcome in stats.outcomes}
    return sorted(seen, key=lambda outcome: (outcome != "ok", outcome))


def _percent(stats: Stats, outcome: str) -> float:
    return 100 * stats.outcomes[outcome] / max(1, stats.requests)


def _outcome_bars(outcome: str, place: int, x: list[float], groups: Sequence[Stats]) -> Plot:
    colour = _OUTCOME_COLOURS.get(outcome, "@bad")
    shape = "" if outcome == "ok" else _PATTERNS[place % len(_PATTERNS)]
    marker = {
        "color": colour,
        "pattern": {"shape": shape, "fillmode": "overlay", "size": 6},
        # The outline keeps one failure among thousands visible.
        "line": {"color": colour, "width": [_RULE_WIDTH if stats.outcomes[outcome] else 0 for stats in groups]},
    }
    texts = [
        f"{stats.outcomes[outcome]:,} of {stats.requests:,} ({number(_percent(stats, outcome))}%)" for stats in groups
    ]
    return with_hover({"type": "bar", "name": label(outcome), "x": x, "marker": marker}, texts)

"""What the charts are made of."""

import html
from typing import NamedTuple

from loadgen.model import Json
from loadgen.results.stats import Stats
from loadgen.results.timeline import Bucket
from loadgen.slo import Slo
from loadgen.text import one_line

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
TIMINGS = {
    "ttft_ms": ("Time to first token, ms", "TTFT"),
    "tpot_ms": ("Time per output token, ms", "TPOT"),
    "latency_ms": ("Latency, ms", "latency"),
}
_PATTERNS = ("/", "x", ".", "\\", "+", "-", "|")


class Chart(NamedTuple):
    id: str
    title: str
    definition: str
    data: list[Json]
    layout: Json


def label(text: str) -> str:
    """Plotly reads a subset of HTML in every label."""
    return html.escape(one_line(text, 120), quote=False)


def line(name: str, x: list[float], y: list[float | None], colour: str, dash: str = "solid", **more: object) -> Json:
    values = [None if value is None else round(value, 3) for value in y]
    style = {"line": {"color": colour, "dash": dash, "width": 2}, "marker": {"color": colour, "size": 4}}
    return {"type": "scatter", "mode": "lines+markers", "name": label(name), "x": x, "y": values, **style, **more}


def rule(at: float, text: str, colour: str, axis: str = "x", dash: str = "dash") -> Json:
    across = "y" if axis == "x" else "x"
    position = {"textposition": "end" if axis == "x" else "start", "xanchor": "left", "yanchor": "top", "padding": 5}
    return {
        "type": "line",
        f"{axis}0": at,
        f"{axis}1": at,
        f"{across}0": 0,
        f"{across}1": 1,
        f"{across}ref": "paper",
        "line": {"color": colour, "dash": dash, "width": 1.5},
        "label": {"text": label(text), "textangle": 0, "font": {"color": colour, "size": 11}, **position},
    }


def band(start: float, end: float, text: str) -> Json:
    caption = {"text": text, "textposition": "top center", "font": {"color": "@bad", "size": 11}}
    span = {"x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper"}
    return {"type": "rect", **span, "fillcolor": "@shade", "line": {"width": 0}, "layer": "below", "label": caption}


def slo_rules(slos: list[Slo], metric: str) -> list[Json]:
    return [rule(slo.limit, f"SLO {slo.text}", "@warn", "y", "dot") for slo in slos if slo.metric == metric]


def outcome_bars(x: list[float], groups: list[Stats] | list[Bucket], with_ok: bool, **more: object) -> list[Json]:
    names = sorted(
        {name for stats in groups for name in stats.outcomes} - (set() if with_ok else {"ok"}),
        key=lambda n: (n != "ok", n),
    )
    bars = []
    for place, name in enumerate(names):
        colour = {"ok": "@good", "cancelled": "@muted", "throttled": "@warn"}.get(name, "@bad")
        pattern = {"shape": "" if name == "ok" else _PATTERNS[place % len(_PATTERNS)], "fillmode": "overlay", "size": 6}
        counts = [stats.outcomes[name] for stats in groups]
        marker = {
            "color": colour,
            "pattern": pattern,
            "line": {"color": colour, "width": [1.5 if n else 0 for n in counts]},
        }
        bars.append({"type": "bar", "name": label(name), "x": x, "y": counts, "marker": marker, **more})
    return bars

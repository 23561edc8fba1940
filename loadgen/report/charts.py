"""Plotly figures as plain data. Colours are names that the page resolves for light or dark."""

import html
from statistics import median
from typing import NamedTuple

from loadgen.model import Json
from loadgen.report.tables import ENOUGH, METRICS
from loadgen.results.comparison import Level
from loadgen.results.fold import Fold
from loadgen.results.incident import Entry, Incident
from loadgen.results.stats import Stats, figure
from loadgen.results.timeline import Bucket, paired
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
_TIMINGS = {
    "ttft_ms": ("Time to first token", "TTFT"),
    "tpot_ms": ("Time per output token", "TPOT"),
    "latency_ms": ("Latency", "latency"),
}
_PATTERNS = ("/", "x", ".", "\\", "+", "-", "|")
_WATERFALL_ROWS = 48


class Chart(NamedTuple):
    id: str
    title: str
    definition: str
    data: list[Json]
    layout: Json


def _text(text: str) -> str:
    """Plotly reads a subset of HTML in every label."""
    return html.escape(one_line(text, 120), quote=False)


def _line(
    name: str, x: list[float], y: list[float | None], colour: str, dash: str = "solid", **more: object
) -> Json:
    values = [None if value is None else round(value, 3) for value in y]
    style = {"line": {"color": colour, "dash": dash, "width": 2}, "marker": {"color": colour, "size": 4}}
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": _text(name),
        "x": x,
        "y": values,
        **style,
        **more,
    }


def _rule(at: float, label: str, colour: str, axis: str = "x", dash: str = "dash") -> Json:
    across = "y" if axis == "x" else "x"
    position = {
        "textposition": "end" if axis == "x" else "start",
        "xanchor": "left",
        "yanchor": "top" if axis == "x" else "bottom",
    }
    return {
        "type": "line",
        f"{axis}0": at,
        f"{axis}1": at,
        f"{across}0": 0,
        f"{across}1": 1,
        f"{across}ref": "paper",
        "line": {"color": colour, "dash": dash, "width": 1.5},
        "label": {"text": _text(label), "textangle": 0, "font": {"color": colour, "size": 11}, **position},
    }


def _band(start: float, end: float, label: str) -> Json:
    text = {"text": label, "textposition": "top center", "font": {"color": "@bad", "size": 11}}
    span = {"x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper"}
    return {
        "type": "rect",
        **span,
        "fillcolor": "@shade",
        "line": {"width": 0},
        "layer": "below",
        "label": text,
    }


def _slo_rules(slos: list[Slo], metric: str) -> list[Json]:
    return [_rule(slo.limit, f"SLO {slo.text}", "@warn", "y", "dot") for slo in slos if slo.metric == metric]


def _bars(x: list[float], groups: list[Stats] | list[Bucket], with_ok: bool, **more: object) -> list[Json]:
    names = sorted(
        {name for stats in groups for name in stats.outcomes} - (set() if with_ok else {"ok"}),
        key=lambda n: (n != "ok", n),
    )
    bars = []
    for place, name in enumerate(names):
        colour = {"ok": "@good", "cancelled": "@muted", "throttled": "@warn"}.get(name, "@bad")
        pattern = {
            "shape": "" if name == "ok" else _PATTERNS[place % len(_PATTERNS)],
            "fillmode": "overlay",
            "size": 6,
        }
        counts = [stats.outcomes[name] for stats in groups]
        marker = {
            "color": colour,
            "pattern": pattern,
            "line": {"color": colour, "width": [1.5 if n else 0 for n in counts]},
        }
        bars.append({"type": "bar", "name": _text(name), "x": x, "y": counts, "marker": marker, **more})
    return bars


def level_charts(runs: dict[str, dict[float, Level]], slos: list[Slo], marks: list[Json]) -> list[Chart]:
    """Figures against load. `runs` has one entry, or one for each side of a comparison."""
    loads = sorted({load for levels in runs.values() for load in levels})
    axis = {
        "title": {"text": "concurrency"},
        "tickvals": list(range(len(loads))),
        "ticktext": [f"{load:g}" for load in loads],
    }
    axis["range"], shapes = [-0.5, len(loads) - 0.5], []
    for mark in marks:
        if mark["load"] in loads:
            at = loads.index(mark["load"])
            shapes.append(
                _band(at - 0.5, len(loads) - 0.5, mark["label"])
                if mark["band"]
                else _rule(at, mark["label"], mark["colour"])
            )
    series: dict[str, list[Json]] = {name: [] for name in ("output_tokens_per_s", *_TIMINGS)}
    for (run, levels), colour, symbol in zip(
        runs.items(), ("@one", "@two"), ("circle", "diamond"), strict=False
    ):
        x = [float(loads.index(load)) for load in levels]
        rates = [level.stats.rates(level.seconds)["output_tokens_per_s"] for level in levels.values()]
        symbols = ["x" if level.verdict == "failed" else symbol for level in levels.values()]
        series["output_tokens_per_s"].append(
            _line(run or "tokens/s", x, rates, colour, marker={"color": colour, "size": 9, "symbol": symbols})
        )
        for measure in _TIMINGS:
            digests = [level.stats.digests[measure] for level in levels.values()]
            for name, dash in (("p50", "solid"), ("p99", "dot")):
                shapes_of = [
                    symbol + ("-open" if digest.n_values < ENOUGH[name] else "") for digest in digests
                ]
                values, marker = (
                    [figure(digest, name) for digest in digests],
                    {"color": colour, "size": 8, "symbol": shapes_of},
                )
                series[measure].append(_line(f"{run} {name}".strip(), x, values, colour, dash, marker=marker))
    titles = {"output_tokens_per_s": ("Throughput, output tokens/s", "tokens/s")} | {
        m: (f"{t}, ms", k) for m, (t, k) in _TIMINGS.items()
    }
    charts = [
        Chart(
            name,
            title,
            DEFINITIONS[key],
            series[name],
            {"xaxis": axis, "shapes": shapes + _slo_rules(slos, name)},
        )
        for name, (title, key) in titles.items()
        if any(value is not None for trace in series[name] for value in trace["y"])
    ]
    for run, levels in runs.items():
        bars = _bars(
            [float(loads.index(load)) for load in levels],
            [level.stats for level in levels.values()],
            with_ok=True,
        )
        layout = {"xaxis": axis, "barmode": "stack", "barnorm": "percent", "showlegend": True}
        charts.append(
            Chart(
                f"outcomes{run and '-' + run}",
                f"Outcomes{run and ' ' + run}, % of requests",
                DEFINITIONS["not ok"],
                bars,
                layout,
            )
        )
    return charts


def _buckets(fold: Fold) -> tuple[list[Bucket], float]:
    """As fine as the requests are dense: a bucket with one request in it shows only noise."""
    buckets, width = fold.timeline.buckets, fold.timeline.width
    while len(buckets) > 240 or (
        len(buckets) > 40 and median([b.requests for b in buckets if b.requests] or [0]) < 6
    ):
        buckets, width = paired(buckets), width * 2
    return buckets, width


def timeline_charts(runs: dict[str, Fold], summary: Json | None) -> list[Chart]:
    """Figures against time, on one shared axis. `summary` adds one run's outages, restarts and decay."""
    end = max(fold.now_s for fold in runs.values())
    unit, label = (3600, "hours") if end > 7200 else (60, "minutes") if end > 300 else (1, "seconds")
    series: dict[tuple[str, str, str], list[Json]] = {}
    for (run, fold), colour, dash in zip(runs.items(), ("@one", "@two"), ("solid", "dash"), strict=False):
        buckets, width = _buckets(fold)
        x = [round((place + 0.5) * width / unit, 4) for place in range(len(buckets))]

        def add(
            key: tuple[str, str, str],
            name: str,
            y: list[float | None],
            style: str = dash,
            run: str = run,
            x: list[float] = x,
            colour: str = colour,
        ) -> None:
            if any(y):
                series.setdefault(key, []).append(
                    _line(f"{run} {name}".strip(), x, y, colour, style, connectgaps=key[0] in METRICS)
                )

        errors = _bars(x, buckets, with_ok=False, width=width / unit)
        if errors:
            series[
                f"errors{run and '-' + run}",
                f"Requests that were not ok{run and ', ' + run}",
                DEFINITIONS["not ok"],
            ] = errors
        for measure, (title, key) in _TIMINGS.items():
            for name, style in (("p50", dash), ("max", "dot")):
                add(
                    (measure, f"{title}, ms", DEFINITIONS[key]),
                    name,
                    [figure(b.digests[measure], name) for b in buckets],
                    style,
                )
        add(
            ("output_tokens_per_s", "Throughput, output tokens/s", DEFINITIONS["tokens/s"]),
            "",
            [b.output_tokens / width for b in buckets],
        )
        add(
            ("in_flight", "Requests in flight", DEFINITIONS["in flight"]),
            "",
            [b.peak_in_flight or None for b in buckets],
        )
        add(
            ("prompt_tokens", "Prompt tokens in flight", DEFINITIONS["in flight"]),
            "",
            [b.peak_prompt_tokens or None for b in buckets],
        )
        for name, title in METRICS.items():
            scale, suffix = (
                (2**-20, ", MB")
                if name.endswith("_bytes")
                else (100, ", %")
                if name == "kv_cache_usage"
                else (1, "")
            )
            values = [b.metrics[name] * scale if name in b.metrics else None for b in buckets]
            add(
                (
                    name,
                    f"Server: {title}{suffix}",
                    "The highest value that the server showed in each interval.",
                ),
                "",
                values,
            )
        if summary and summary["client"]["saturated"]:
            add(
                ("lag", "loadgen's event-loop lag, ms", DEFINITIONS["lag"]),
                "",
                [b.peak_lag_ms for b in buckets],
            )
    fold, charts = next(iter(runs.values())), list[Chart]()
    for (name, title, definition), traces in series.items():
        shapes = (
            _events(fold, summary, unit, labelled=not charts) + _slo_rules(fold.rules.slos, name)
            if summary
            else []
        )
        if summary and (decay := summary["decay"]):
            shapes.append(
                _rule(decay["onset_s"] / unit, "decay begins" if name == decay["metric"] else "", "@warn")
            )
        layout = {
            "xaxis": {"range": [0, end / unit], "title": {"text": label}},
            "shapes": shapes,
            "barmode": "stack",
        }
        charts.append(
            Chart(
                f"time-{name}",
                title,
                definition,
                traces,
                layout | ({"showlegend": True} if name.startswith("errors") else {}),
            )
        )
    return charts


def _events(fold: Fold, summary: Json, unit: float, labelled: bool) -> list[Json]:
    least = fold.now_s / 300  # so that a short outage in a long night still shows
    shapes = [
        _band(outage["start_s"] / unit, (outage["start_s"] + max(outage["length_s"], least)) / unit, "")
        for outage in summary["outages"][:300]
    ]
    marks = [(at, "restart") for at in fold.restarts[:300]] + [
        (gap["start_s"], "resumed") for gap in fold.gaps[:50]
    ]
    few = labelled and len(marks) <= 6
    return shapes + [_rule(at / unit, label if few else "", "@muted", dash="dot") for at, label in marks]


def _failed(entry: Entry) -> bool:
    return entry.outcome not in (None, "ok", "cancelled")


def incident_charts(incident: Incident) -> tuple[list[Chart], int]:
    """The waterfall and the map of lengths, and how many requests the waterfall leaves out."""
    pool = [entry for entry in incident.requests if entry.role != "lead_up"] or incident.requests
    moment = incident.failure.get("offset_s") or 0
    # The first to fail, then the largest: those are the suspects.
    chosen = sorted(
        pool, key=lambda entry: (entry.role != "failed", not _failed(entry), -entry.input_tokens)
    )[:_WATERFALL_ROWS]
    chosen.sort(key=lambda entry: entry.offset_s)
    origin, rows = chosen[0].offset_s, list(range(len(chosen)))
    starts = [round((entry.offset_s - origin) * 1000, 1) for entry in chosen]
    lives = [entry.latency_ms or max(0.0, (moment - entry.offset_s) * 1000) for entry in chosen]
    waits = [min(life, entry.ttft_ms or life) for entry, life in zip(chosen, lives, strict=True)]
    labels = [
        _text(
            f"{e.input_tokens:,} → {e.output_tokens or '?'} {'✗' if _failed(e) else '✓' if e.outcome == 'ok' else '–'}"
        )
        for e in chosen
    ]
    bar = {"type": "bar", "orientation": "h", "y": rows, "hovertemplate": "%{x:,.0f} ms, %{customdata}"}
    bar["customdata"] = [_text(f"{entry.kind}: {entry.outcome or 'still in flight'}") for entry in chosen]
    data = [
        bar
        | {
            "name": "waiting",
            "base": starts,
            "x": waits,
            "marker": {"color": "@muted", "pattern": {"shape": "/", "size": 5, "fillmode": "overlay"}},
        },
        bar
        | {
            "name": "generating",
            "base": [s + w for s, w in zip(starts, waits, strict=True)],
            "x": [life - w for life, w in zip(lives, waits, strict=True)],
            "marker": {"color": "@one"},
        },
    ]
    for outcome in sorted({str(entry.outcome) for entry in chosen if entry.outcome not in (None, "ok")}):
        ends = [row for row in rows if chosen[row].outcome == outcome]
        marker = (
            {"symbol": "square-open", "color": "@ink"}
            if outcome == "cancelled"
            else {"symbol": "x", "color": "@bad"}
        )
        x = [starts[row] + lives[row] for row in ends]
        data.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": _text(outcome),
                "x": x,
                "y": ends,
                "marker": marker | {"size": 9},
            }
        )
    yaxis = {
        "tickvals": rows,
        "ticktext": labels,
        "range": [len(rows) - 0.4, -0.6],
        "showgrid": False,
        "tickfont": {"size": 10},
        "zeroline": False,
    }
    layout = {
        "barmode": "overlay",
        "height": 130 + 15 * max(len(rows), 6),
        "yaxis": yaxis,
        "xaxis": {"title": {"text": "ms"}},
        "margin": {"l": 104},
        "hovermode": "closest",
    }
    waterfall = Chart(
        "waterfall",
        "Requests in flight (prompt → max tokens)",
        "Each bar is one request: waiting for its first token, then generating.",
        data,
        layout,
    )
    points = []
    for name, failed, marker in (
        ("did not fail", False, {"symbol": "circle-open", "color": "@one"}),
        ("failed", True, {"symbol": "x", "color": "@bad"}),
    ):
        lengths = sorted(
            {
                (entry.input_tokens, entry.output_tokens or 0)
                for entry in incident.requests
                if _failed(entry) == failed
            }
        )
        prompts, limits = ([pair[side] for pair in lengths] for side in (0, 1))
        points.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": name,
                "x": prompts,
                "y": limits,
                "marker": marker | {"size": 10},
            }
        )
    axes = {
        "xaxis": {"title": {"text": "prompt tokens"}, "rangemode": "tozero"},
        "yaxis": {"title": {"text": "max tokens"}},
        "hovermode": "closest",
    }
    return [
        waterfall,
        Chart(
            "lengths",
            "Input against output length",
            "The incident's requests, lead-up included.",
            points,
            axes,
        ),
    ], len(pool) - len(chosen)

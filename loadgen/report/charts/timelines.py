"""Figures against time, on one shared axis."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from loadgen.model import Json
from loadgen.report.charts.parts import DEFINITIONS, TIMINGS, Chart, band, line, outcome_bars, rule, slo_rules
from loadgen.report.tables import METRICS
from loadgen.results.fold import Fold
from loadgen.results.stats import figure
from loadgen.results.timeline import Bucket, paired


class _Panel(NamedTuple):
    id: str
    title: str
    definition: str


def timeline_charts(runs: dict[str, Fold], summary: Json | None) -> list[Chart]:
    """`summary` adds one run's outages, restarts and decay."""
    end = max(fold.now_s for fold in runs.values())
    unit, unit_name = (3600, "hours") if end > 7200 else (60, "minutes") if end > 300 else (1, "seconds")
    panels: dict[_Panel, list[Json]] = {}
    for (run, fold), colour, dash in zip(runs.items(), ("@one", "@two"), ("solid", "dash"), strict=False):
        buckets, width = _buckets(fold)
        x = [round((place + 0.5) * width / unit, 4) for place in range(len(buckets))]
        if errors := outcome_bars(x, buckets, with_ok=False, width=width / unit):
            title = f"Requests that were not ok{run and ', ' + run}"
            panels[_Panel(f"errors{run and '-' + run}", title, DEFINITIONS["not ok"])] = errors
        for panel, name, y in _series(buckets, width, with_lag=bool(summary and summary["client"]["saturated"])):
            if any(y):
                style = "dot" if name == "max" else dash
                trace = line(f"{run} {name}".strip(), x, y, colour, style, connectgaps=panel.id in METRICS)
                panels.setdefault(panel, []).append(trace)
    fold, charts = next(iter(runs.values())), list[Chart]()
    for panel, traces in panels.items():
        layout: Json = {"xaxis": {"range": [0, end / unit], "title": {"text": unit_name}}, "barmode": "stack"}
        if summary:
            events = _events(fold, summary, unit, panel.id, labelled=not charts)
            layout["shapes"] = events + slo_rules(fold.rules.slos, panel.id)
        if panel.id.startswith("errors"):
            layout["showlegend"] = True
        charts.append(Chart(f"time-{panel.id}", panel.title, panel.definition, traces, layout))
    return charts


def _buckets(fold: Fold) -> tuple[list[Bucket], float]:
    """As fine as the requests are dense: a bucket with one request in it shows only noise."""
    buckets, width = fold.timeline.buckets, fold.timeline.width
    while len(buckets) > 240 or (len(buckets) > 40 and median([b.requests for b in buckets if b.requests] or [0]) < 6):
        buckets, width = paired(buckets), width * 2
    return buckets, width


def _series(buckets: list[Bucket], width: float, with_lag: bool) -> Iterator[tuple[_Panel, str, list[float | None]]]:
    for measure, (title, key) in TIMINGS.items():
        for name in ("p50", "max"):
            yield _Panel(measure, title, DEFINITIONS[key]), name, [figure(b.digests[measure], name) for b in buckets]
    panel = _Panel("output_tokens_per_s", "Throughput, output tokens/s", DEFINITIONS["tokens/s"])
    yield panel, "", [b.output_tokens / width for b in buckets]
    panel = _Panel("in_flight", "Requests in flight", DEFINITIONS["in flight"])
    yield panel, "", [b.peak_in_flight or None for b in buckets]
    panel = _Panel("prompt_tokens", "Prompt tokens in flight", DEFINITIONS["in flight"])
    yield panel, "", [b.peak_prompt_tokens or None for b in buckets]
    for name, title in METRICS.items():
        scale, unit = (2**-20, ", MB") if name.endswith("_bytes") else (100, ", %") if "usage" in name else (1, "")
        panel = _Panel(name, f"Server: {title}{unit}", "The highest value that the server showed in each interval.")
        yield panel, "", [b.metrics[name] * scale if name in b.metrics else None for b in buckets]
    if with_lag:
        yield _Panel("lag", "loadgen's event-loop lag, ms", DEFINITIONS["lag"]), "", [b.peak_lag_ms for b in buckets]


def _events(fold: Fold, summary: Json, unit: float, panel: str, labelled: bool) -> list[Json]:
    least = fold.now_s / 300  # so that a short outage in a long night still shows
    shapes = [
        band(outage["start_s"] / unit, (outage["start_s"] + max(outage["length_s"], least)) / unit, "")
        for outage in summary["outages"][:300]
    ]
    marks = [(at, "restart") for at in fold.restarts[:300]] + [(gap["start_s"], "resumed") for gap in fold.gaps[:50]]
    few = labelled and len(marks) <= 6
    shapes += [rule(at / unit, text if few else "", "@muted", dash="dot") for at, text in marks]
    if decay := summary["decay"]:
        shapes.append(rule(decay["onset_s"] / unit, "decay begins" if panel == decay["metric"] else "", "@warn"))
    return shapes

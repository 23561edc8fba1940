"""Figures against the level of a ramp."""

from typing import NamedTuple

from loadgen.model.judgement import Slo
from loadgen.report.cells import ENOUGH
from loadgen.report.charts.parts import (
    DEFINITIONS,
    REQUESTS,
    THROUGHPUT,
    TIMINGS,
    Chart,
    Plot,
    band,
    in_legend_once,
    joined,
    line,
    outcome_bars,
    slo_rules,
    style_of,
    upright,
)
from loadgen.store.stats import figure
from loadgen.verdict.ramp import Merged

_DASHES = {"p50": "solid", "p99": "dot"}
_HALF = 0.5  # levels stand at whole places, and each owns the space half-way to its neighbours


class Mark(NamedTuple):
    load: float | None
    label: str
    colour: str | None = None  # without one, everything from this load up is shaded


class _Series(NamedTuple):
    """One run."""

    name: str
    x: list[float]
    levels: list[Merged]
    colour: str
    symbol: str

    def line(self, name: str, y: list[float | None], symbols: list[str], dash: str = "solid") -> Plot:
        marker = {"color": self.colour, "size": 8, "symbol": symbols}
        return line(name, self.x, y, self.colour, dash, marker=marker)

    def throughput(self, measure: str) -> Plot:
        symbols = ["x" if level.verdict == "failed" else self.symbol for level in self.levels]
        if measure == REQUESTS.id:
            rates = [level.stats.per_second(level.stats.ok, level.seconds) for level in self.levels]
            return self.line(self.name or "requests/s", rates, symbols)
        return self.line(self.name or "tokens/s", [level.output_tokens_per_s for level in self.levels], symbols)

    def percentile(self, measure: str, name: str) -> Plot:
        digests = [level.stats.digests[measure] for level in self.levels]
        symbols = [f"{self.symbol}-open" if digest.n_values < ENOUGH[name] else self.symbol for digest in digests]
        values = [figure(digest, name) for digest in digests]
        return self.line(joined(" ", self.name, name), values, symbols, _DASHES[name])

    def outcomes(self, axis: Plot) -> Chart:
        return Chart(
            joined("-", "outcomes", self.name),
            f"{joined(' ', 'Outcomes', self.name)}, % of requests",
            DEFINITIONS["not ok"],
            outcome_bars(self.x, [level.stats for level in self.levels], with_ok=True),
            {"xaxis": axis, "barmode": "stack", "barnorm": "percent", "showlegend": True},
        )


def level_charts(
    levels_by_run: dict[str, dict[float, Merged]], slos: list[Slo], marks: list[Mark], axis_label: str
) -> list[Chart]:
    """One run, or those of a comparison."""
    loads = sorted(set[float]().union(*levels_by_run.values()))
    runs = [
        _Series(
            name, list(map(loads.index, levels)), list(levels.values()), style_of(place).colour, style_of(place).symbol
        )
        for place, (name, levels) in enumerate(levels_by_run.items())
    ]
    axis = _axis(loads, axis_label)
    outcomes = [run.outcomes(axis) for run in runs]
    charts = []
    generates = any(level.stats.output_tokens for run in runs for level in run.levels)
    for panel in (THROUGHPUT if generates else REQUESTS, *TIMINGS):
        traces = _traces(runs, panel.id)
        if any(value is not None for trace in traces for value in trace["y"]):
            shapes = _shapes(marks, loads) + slo_rules(slos, panel.id)
            title = f"{panel.title} (dotted: p99)" if len(runs) > 2 and panel in TIMINGS else panel.title
            charts.append(Chart(panel.id, title, panel.definition, traces, {"xaxis": axis, "shapes": shapes}))
    return outcomes + charts if len(runs) == 1 else charts + outcomes


def _traces(runs: list[_Series], measure: str) -> list[Plot]:
    if measure in (THROUGHPUT.id, REQUESTS.id):
        return [run.throughput(measure) for run in runs]
    if len(runs) <= 2:
        return [run.percentile(measure, name) for run in runs for name in _DASHES]
    return [in_legend_once(run.percentile(measure, name), run.name, name == "p50") for run in runs for name in _DASHES]


def _axis(loads: list[float], title: str) -> Plot:
    return {
        "title": {"text": title},
        "tickvals": list(range(len(loads))),
        "ticktext": [f"{load:g}" for load in loads],
        "range": [-_HALF, len(loads) - _HALF],
    }


def _shapes(marks: list[Mark], loads: list[float]) -> list[Plot]:
    shapes = []
    for load, text, colour in marks:
        if load is None or load not in loads:
            continue
        if colour:
            shapes.append(upright(loads.index(load), text, colour))
        else:
            shapes.append(band(loads.index(load) - _HALF, len(loads) - _HALF, text))
    return shapes

"""Figures against concurrency."""

from typing import NamedTuple

from loadgen.model import Json
from loadgen.report.charts.parts import DEFINITIONS, TIMINGS, Chart, band, line, outcome_bars, rule, slo_rules
from loadgen.report.tables import ENOUGH
from loadgen.results.comparison import Level
from loadgen.results.stats import figure
from loadgen.slo import Slo


class Mark(NamedTuple):
    load: float | None
    label: str
    colour: str | None = None  # without one, everything from this load up is shaded


class _Run(NamedTuple):
    name: str
    x: list[float]
    levels: list[Level]
    colour: str
    symbol: str

    def line(self, name: str, y: list[float | None], symbols: list[str], dash: str = "solid") -> Json:
        marker = {"color": self.colour, "size": 8, "symbol": symbols}
        return line(f"{self.name} {name}".strip(), self.x, y, self.colour, dash, marker=marker)

    def throughput(self) -> Json:
        rates = [level.stats.rates(level.seconds)["output_tokens_per_s"] for level in self.levels]
        symbols = ["x" if level.verdict == "failed" else self.symbol for level in self.levels]
        return self.line("" if self.name else "tokens/s", rates, symbols)

    def percentile(self, measure: str, name: str) -> Json:
        digests = [level.stats.digests[measure] for level in self.levels]
        symbols = [self.symbol + ("-open" if digest.n_values < ENOUGH[name] else "") for digest in digests]
        values = [figure(digest, name) for digest in digests]
        return self.line(name, values, symbols, "solid" if name == "p50" else "dot")

    def outcomes(self, axis: Json) -> Chart:
        return Chart(
            f"outcomes{self.name and '-' + self.name}",
            f"Outcomes{self.name and ' ' + self.name}, % of requests",
            DEFINITIONS["not ok"],
            outcome_bars(self.x, [level.stats for level in self.levels], with_ok=True),
            {"xaxis": axis, "barmode": "stack", "barnorm": "percent", "showlegend": True},
        )


def level_charts(levels_by_run: dict[str, dict[float, Level]], slos: list[Slo], marks: list[Mark]) -> list[Chart]:
    """One run, or the two sides of a comparison."""
    loads = sorted({load for levels in levels_by_run.values() for load in levels})
    styles = ("@one", "circle"), ("@two", "diamond")
    runs = [
        _Run(name, [loads.index(load) for load in levels], list(levels.values()), *style)
        for (name, levels), style in zip(levels_by_run.items(), styles, strict=False)
    ]
    end = len(loads) - 0.5
    axis = {
        "title": {"text": "concurrency"},
        "tickvals": list(range(len(loads))),
        "ticktext": [f"{load:g}" for load in loads],
        "range": [-0.5, end],
    }
    shapes = [
        rule(loads.index(load), text, colour) if colour else band(loads.index(load) - 0.5, end, text)
        for load, text, colour in marks
        if load is not None and load in loads
    ]
    series = {"output_tokens_per_s": ("Throughput, output tokens/s", "tokens/s", [run.throughput() for run in runs])}
    for measure, (title, key) in TIMINGS.items():
        series[measure] = title, key, [run.percentile(measure, name) for run in runs for name in ("p50", "p99")]
    charts = [
        Chart(name, title, DEFINITIONS[key], traces, {"xaxis": axis, "shapes": shapes + slo_rules(slos, name)})
        for name, (title, key, traces) in series.items()
        if any(value is not None for trace in traces for value in trace["y"])
    ]
    return [run.outcomes(axis) for run in runs] + charts

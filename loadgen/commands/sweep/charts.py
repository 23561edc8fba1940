"""Draws a sweep's capacity: the highest passing level against the workload, with a line for each configuration."""

from collections.abc import Callable
from typing import NamedTuple

from loadgen.commands.sweep.laws import size_in
from loadgen.commands.sweep.summary import STATUS, axis_of, cell_label, level_text, value_text
from loadgen.model.sweep import Cell, Dimension, Law, SweepSummary, grouped, loading, size_of
from loadgen.model.trial import Axis
from loadgen.report.cells import number
from loadgen.report.charts.parts import DEFINITIONS, Chart, Plot, label, line, style_of
from loadgen.report.document import Section

_LINES_CAPTION = (
    "A dot is a limit: a higher level failed. A triangle means that no level failed, so the limit is higher. "
    "A cross means that something other than the load caused the failure. A cell with no passing level has no point."
)
_SYMBOLS = {"limit": "circle", "erratic": "x"}
_NO_LIMIT_SYMBOL = "triangle-up-open"
_SIZE_TITLES = {"input_tokens": "prompt tokens", "output_tokens": "answer tokens", "body": "prompt tokens"}
_HEIGHTS = {"frontier": 380, "throughput": 260}
_LOG_FROM = 8  # levels that span this factor get a log scale, on which a budget of tokens is a straight line
_MOST_TICKS = 12
_LAW_WIDTH = 14  # wide, because the measured line lies on top of it
_BAR_HEIGHT = 28
_BARS_MARGIN = 80


class _Measure(NamedTuple):
    id: str
    title: str
    definition: str
    of: Callable[[Cell], float | None]


def frontier_section(summary: SweepSummary) -> Section | None:
    if not any(cell.highest_passing_level for cell in summary.cells):
        return None
    label = axis_of(summary).label
    measures = [
        _Measure("frontier", f"Highest passing level, {label}", "The highest level that each cell passed.", _level),
        _Measure("throughput", "Output tokens/s at that level", DEFINITIONS["tokens/s"], _throughput),
    ]
    across = size_of(summary.grid) or next(reversed(loading(summary.grid)), None)
    if not across:
        return Section("Capacity of each configuration", charts=[_bars(measure, summary) for measure in measures])
    charts = [_lines(measure, summary, across) for measure in measures]
    return Section("Capacity at each workload", _LINES_CAPTION, charts=charts)


def _level(cell: Cell) -> float | None:
    return cell.highest_passing_level


def _throughput(cell: Cell) -> float | None:
    return cell.capacity.output_tokens_per_s if cell.capacity else None


def _lines(measure: _Measure, summary: SweepSummary, across: Dimension) -> Chart:
    others = [dimension for dimension in summary.grid if dimension is not across]
    sizes = _sizes(summary, across)
    places = sizes or {value: float(place) for place, value in enumerate(across.values)}
    axis = axis_of(summary)
    traces = []
    for index, cells in enumerate(grouped(summary.cells, others)):
        cells = sorted(cells, key=lambda cell: places[cell.settings[across.name]])
        colour, _, dash = style_of(index)
        trace = line(
            _name(cells, cell_label(cells[0].part(others)) or "highest passing"),
            [places[cell.settings[across.name]] for cell in cells],
            [measure.of(cell) for cell in cells],
            colour,
            dash,
            marker={
                "color": colour,
                "size": 10,
                "symbol": [_SYMBOLS.get(cell.status, _NO_LIMIT_SYMBOL) for cell in cells],
            },
            hovertext=[_hover(cell, axis) for cell in cells],
            hoverinfo="text",
        )
        traces.append(trace)
    if measure.id == "frontier" and sizes:
        traces += [_law_line(law, list(sizes.values())) for law in summary.laws if law.quantity == "prompt_tokens"]
    title = _SIZE_TITLES.get(across.option or "", across.name) if sizes else across.name
    layout = {
        "height": _HEIGHTS[measure.id],
        "showlegend": True,
        "hovermode": "closest",
        "xaxis": {
            "title": {"text": label(title)},
            "type": "log" if sizes else "linear",
            "tickvals": list(places.values()),
            "ticktext": [number(sizes[value]) if sizes else label(value_text(value)) for value in places],
        },
        "yaxis": _y_axis(measure, summary),
    }
    return Chart(measure.id, measure.title, measure.definition, traces, layout)


def _sizes(summary: SweepSummary, across: Dimension) -> dict[str, float]:
    """Return the size that each value stands for. Return nothing unless every value has a different size."""
    if across is not size_of(summary.grid):
        return {}
    sizes = {cell.settings[across.name]: size for cell in summary.cells if (size := size_in(cell, across))}
    return sizes if len(set(sizes.values())) == len(across.values) else {}


def _y_axis(measure: _Measure, summary: SweepSummary) -> Plot:
    values = sorted({value for cell in summary.cells if (value := measure.of(cell))})
    if measure.id != "frontier" or values[-1] < _LOG_FROM * values[0]:
        return {}
    return {"type": "log", "tickvals": values} if len(values) <= _MOST_TICKS else {"type": "log"}


def _name(cells: list[Cell], name: str) -> str:
    """Return the name for the legend. If the line has no point, the name says why."""
    return name if any(map(_level, cells)) else f"{name} ({STATUS[cells[0].status]})"


def _law_line(law: Law, sizes: list[float]) -> Plot:
    ordered = sorted(sizes)
    name = f"a limit of {number(law.about)} prompt tokens"
    trace = line(name, ordered, [law.about / size for size in ordered], "@shade", mode="lines", hoverinfo="skip")
    return trace | {"line": {"color": "@shade", "width": _LAW_WIDTH}}


def _hover(cell: Cell, axis: Axis) -> str:
    said = [cell_label(cell.settings), f"{axis.label}: {level_text(cell, axis)}"]
    if cell.first_failing_level:
        said.append(f"fails at {axis.number(cell.first_failing_level)}")
    said.append(f"{number(_throughput(cell))} tokens/s")
    return "<br>".join(map(label, said))


def _bars(measure: _Measure, summary: SweepSummary) -> Chart:
    """Draw a bar for each configuration, for a sweep that has only one workload."""
    cells = sorted(summary.cells, key=lambda cell: _level(cell) or 0)
    axis = axis_of(summary)
    texts = [level_text(cell, axis) if measure.id == "frontier" else number(measure.of(cell)) for cell in cells]
    places = list(range(len(cells)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [measure.of(cell) or 0 for cell in cells],
        "y": places,
        "text": texts,
        "textposition": "auto",
        "insidetextfont": {"color": "@card"},
        "marker": {"color": "@one"},
        "hoverinfo": "skip",
    }
    names = [label(_name([cell], cell_label(cell.settings))) for cell in cells]
    layout = {
        "height": _BARS_MARGIN + _BAR_HEIGHT * len(cells),
        "yaxis": {"tickvals": places, "ticktext": names, "automargin": True, "showgrid": False},
    }
    return Chart(measure.id, measure.title, measure.definition, [bars], layout)

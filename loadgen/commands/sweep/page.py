"""A sweep's report.html. This module is imported only when the page is drawn."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from loadgen.commands.sweep.summary import STATUS, axis_of, cell_label, command_line, level_text, value_text
from loadgen.commands.sweep.verdict import cell_verdict, size_in
from loadgen.commands.sweep.view import cells_table, ranked, sweep_facts
from loadgen.model.sweep import Cell, Dimension, Law, StoredSweep, SweepSummary, grouped, loading, size_of
from loadgen.model.trial import Axis
from loadgen.report.cells import number
from loadgen.report.charts.parts import DEFINITIONS, Chart, Plot, label, line
from loadgen.report.command import Tile
from loadgen.report.html import render
from loadgen.store.folder import REPORT, cell_name

# The frontier: level against length, with a line for each configuration.


_COLOURS = ("@one", "@two", "@good", "@three", "@warn", "@four", "@muted")
_DASHES = ("solid", "dash", "dashdot", "longdash")  # lines that coincide stay visible, and colour is never all
_SYMBOLS = {"limit": "circle", "erratic": "x"}  # any other is only a floor
_FLOOR = "triangle-up-open"
_SIZE_TITLES = {"input_tokens": "prompt tokens", "output_tokens": "answer tokens", "body": "prompt tokens"}
_HEIGHTS = {"frontier": 380, "throughput": 260}
_LOG_FROM = 8  # levels that span this factor get a log scale, on which a budget of tokens is a straight line
_MOST_TICKS = 12
_LAW_WIDTH = 14  # a pale band, since the measured line lies on it
_BAR_HEIGHT = 28
_BARS_MARGIN = 80


class _Measure(NamedTuple):
    id: str
    title: str
    definition: str
    of: Callable[[Cell], float | None]


def frontier_charts(summary: SweepSummary) -> list[Chart]:
    if not any(cell.highest_passing_level for cell in summary.cells):
        return []
    axis = axis_of(summary)
    measures = [
        _Measure("frontier", f"Highest passing level, {axis.label}", "What each cell's ramp found.", _level),
        _Measure("throughput", "Output tokens/s at that level", DEFINITIONS["tokens/s"], _throughput),
    ]
    across = size_of(summary.grid) or next(reversed(loading(summary.grid)), None)
    if not across:
        return [_bars(measure, summary) for measure in measures]
    return [_lines(measure, summary, across) for measure in measures]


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
        colour = _COLOURS[index % len(_COLOURS)]
        trace = line(
            _name(cells, cell_label(cells[0].part(others)) or "highest passing"),
            [places[cell.settings[across.name]] for cell in cells],
            [measure.of(cell) for cell in cells],
            colour,
            _DASHES[index % len(_DASHES)],
            marker={"color": colour, "size": 10, "symbol": [_SYMBOLS.get(cell.status, _FLOOR) for cell in cells]},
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
        "yaxis": _upright_axis(measure, summary),
    }
    return Chart(measure.id, measure.title, measure.definition, traces, layout)


def _sizes(summary: SweepSummary, across: Dimension) -> dict[str, float]:
    """Where each value stands on a scale. Empty unless all have a place of their own."""
    if across is not size_of(summary.grid):
        return {}
    sizes = {cell.settings[across.name]: size for cell in summary.cells if (size := size_in(cell, across))}
    return sizes if len(set(sizes.values())) == len(across.values) else {}


def _upright_axis(measure: _Measure, summary: SweepSummary) -> Plot:
    values = sorted({value for cell in summary.cells if (value := measure.of(cell))})
    if measure.id != "frontier" or values[-1] < _LOG_FROM * values[0]:
        return {}
    return {"type": "log", "tickvals": values} if len(values) <= _MOST_TICKS else {"type": "log"}


def _name(cells: list[Cell], name: str) -> str:
    """A line with no point says why in the legend."""
    return name if any(map(_level, cells)) else f"{name} ({STATUS[cells[0].status]})"


def _law_line(law: Law, sizes: list[float]) -> Plot:
    ordered = sorted(sizes)
    name = f"{number(law.about)} prompt tokens"
    trace = line(name, ordered, [law.about / size for size in ordered], "@shade", mode="lines", hoverinfo="skip")
    return trace | {"line": {"color": "@shade", "width": _LAW_WIDTH}}


def _hover(cell: Cell, axis: Axis) -> str:
    said = [cell_label(cell.settings), f"{axis.label}: {level_text(cell, axis)}"]
    if cell.first_failing_level:
        said.append(f"fails at {axis.number(cell.first_failing_level)}")
    said.append(f"{number(_throughput(cell))} tokens/s")
    return "<br>".join(map(label, said))


def _bars(measure: _Measure, summary: SweepSummary) -> Chart:
    """With one workload there is no length to draw against."""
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


# A sweep's report.html. This module is imported only when the page is drawn.


_FACT_WIDTH = 1000


class _Row(NamedTuple):
    cell: Cell
    texts: list[str]
    classes: str
    link: str | None


def sweep_page(folder: Path, stored: StoredSweep, summary: SweepSummary) -> str:
    table = cells_table(summary)
    texts = iter(table.rows)
    groups = [[_row(folder, cell, next(texts)) for cell in contest] for contest in ranked(summary)]
    return render(
        "sweep.html",
        {"frontier": frontier_charts(summary)},
        result=summary,
        reproduced=False,
        facts=sweep_facts(summary, _FACT_WIDTH),
        tiles=_tiles(summary),
        tables=[],
        ranking=table,
        groups=groups,
        command=command_line(stored),
    )


def _row(folder: Path, cell: Cell, texts: list[str]) -> _Row:
    page = f"{cell_name(cell.same_as or cell.id)}/{REPORT}"
    classes = "bad" if cell_verdict(cell) == "failed" else "best" if cell.rank == 1 else ""
    return _Row(cell, texts, classes, page if (folder / page).is_file() else None)


def _tiles(summary: SweepSummary) -> list[Tile]:
    cells = summary.cells
    passing = sum(bool(cell.highest_passing_level) for cell in cells)
    tiles = [
        ("cells with a passing level", f"{passing} of {len(cells)}"),
        ("requests", f"{sum(cell.requests for cell in cells):,}"),
    ]
    if summary.pick:
        tiles.insert(0, ("the configuration to pick", cell_label(summary.pick.settings)))
    return tiles

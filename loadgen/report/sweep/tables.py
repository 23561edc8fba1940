"""A sweep's one table, and the facts beside it, as plain text."""

from loadgen.model.summary import SloResult
from loadgen.model.sweep import MEASURED, TO_DO, Cell, Grid, SweepSummary, configuring, loading
from loadgen.report.cells import ENOUGH, milliseconds, number
from loadgen.report.facts import Fact
from loadgen.report.sweep import words
from loadgen.report.tables import Table
from loadgen.text import one_line
from loadgen.verdict.sweep.ranking import contests, has_rivals

LEVEL_COLUMNS = ("rank", "passes", "fails")
_CAUSE_WIDTH = 40
_MOST_TROUBLES = 8  # the page links to every cell


def ranked(summary: SweepSummary) -> list[list[Cell]]:
    return contests(summary.cells, summary.grid)


def cells_table(summary: SweepSummary) -> Table:
    """Its rows are in the order of `ranked`."""
    slos = _slos(summary)
    columns = _named_columns(summary)
    header = [*(one_line(dimension.name) for dimension in columns), *LEVEL_COLUMNS]
    header += ["requests/s", "tokens/s", *(_slo_name(slo) for slo in slos.values()), "limited by"]
    rows = [_row(cell, summary, list(slos)) for contest in ranked(summary) for cell in contest]
    title = f"Ranked by {words.axis_of(summary).label}"
    return Table(f"{title}, at each workload" if len(ranked(summary)) > 1 else title, header, rows)


def _named_columns(summary: SweepSummary) -> Grid:
    return [*loading(summary.grid), *configuring(summary.grid)] if has_rivals(summary.grid) else summary.grid


def sweep_facts(summary: SweepSummary, width: int) -> list[Fact]:
    found = []
    for law in summary.laws:
        if law.message not in summary.message:
            found += [Fact("Law", law.message), Fact("", words.law_evidence(law))]
        else:
            found.append(Fact("Evidence", words.law_evidence(law)))
    troubled = [cell for cell in summary.cells if _is_troubled(cell)]
    for cell in troubled[:_MOST_TROUBLES]:
        found += _trouble(cell, summary)
    if len(troubled) > _MOST_TROUBLES:
        found.append(Fact("", f"and {len(troubled) - _MOST_TROUBLES} more cells, in summary.json"))
    if summary.doubt:
        found.append(Fact("To do", summary.doubt.hint))
    return [Fact(label, one_line(text, width)) for label, text in found if text]


def _is_troubled(cell: Cell) -> bool:
    cut_short = cell.status == "at_least" and cell.verdict != "passed"
    return cut_short or not (cell.status in MEASURED or cell.status in TO_DO or cell.same_as)


def _trouble(cell: Cell, summary: SweepSummary) -> list[Fact]:
    has_followers = any(other.same_as == cell.id for other in summary.cells)
    where = has_followers and words.label(cell.part(configuring(summary.grid)))
    return [
        Fact(f"Cell {cell.id}", f"{where or words.label(cell.settings)}: {cell.message} {cell.hint}"),
        Fact("", cell.error or ""),
    ]


def _slos(summary: SweepSummary) -> dict[str, SloResult]:
    return {slo.slo: slo for cell in summary.cells if cell.capacity for slo in cell.capacity.slos if slo.statistic}


def _slo_name(slo: SloResult) -> str:
    return one_line(f"{slo.metric.removesuffix('_ms')}.{slo.statistic}")


def _row(cell: Cell, summary: SweepSummary, slos: list[str]) -> list[str]:
    axis = words.axis_of(summary)
    capacity = cell.capacity
    results = {slo.slo: slo for slo in capacity.slos} if capacity else {}
    failing = cell.first_failing_level if cell.status != "not_started" else None
    return [
        *map(words.value_text, cell.part(_named_columns(summary)).values()),
        str(cell.rank or "-"),
        words.level_text(cell, axis),
        axis.number(failing) if failing else "-",
        number(capacity.requests_per_s if capacity else None),
        number(capacity.output_tokens_per_s if capacity else None),
        *(_slo_text(results.get(slo)) for slo in slos),
        _limited_by(cell, summary),
    ]


def _slo_text(result: SloResult | None) -> str:
    if not result:
        return "-"
    few = 0 < result.samples < ENOUGH.get(result.statistic or "", 0)
    return milliseconds(result.value) + ("*" if few else "")


def _limited_by(cell: Cell, summary: SweepSummary) -> str:
    capacity = cell.capacity
    if cell.status == "at_least":
        return "the range" if cell.verdict == "passed" else words.STATUS["unclear"]
    if cell.status != "limit" or not capacity:
        return words.STATUS[cell.status]
    cause = "a crash" if cell.family == "crash" else one_line(capacity.breaks_next or "", _CAUSE_WIDTH)
    if capacity.band:
        low, high = map(words.axis_of(summary).number, capacity.band)
        return f"{cause} (noisy: {low}..{high})"
    return cause

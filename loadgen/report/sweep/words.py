"""The sentences about a sweep."""

from collections import Counter

from loadgen.errors import StopReason
from loadgen.model.axis import AXES, CONCURRENCY, RATE, Axis
from loadgen.model.sweep import (
    TO_DO,
    Cell,
    Law,
    Pick,
    Status,
    SweepSummary,
    Values,
    configuring,
    loading,
    size_of,
)
from loadgen.report.cells import number
from loadgen.text import one_line
from loadgen.units import plural
from loadgen.verdict.sweep.cells import cell_verdict

COMMAND_CHANGED = "The sweep was resumed with another command, so its cells may not all have had the same server."
STATUS: dict[Status, str] = {
    "limit": "found its limit",
    "at_least": "no failure",
    "erratic": "fails, whatever the level",
    "fails": "no level passed",
    "not_started": "did not start",
    "too_long": "does not fit",
    "refused": "refused",
    "unclear": "inconclusive",
    "unfinished": "unfinished",
    "not_run": "not run",
}
_WITHOUT_A_LEVEL: dict[Status, str] = {
    "fails": "failed",
    "not_started": "did not start",
    "too_long": "did not fit the window",
    "refused": "could not be tested",
    "unclear": "stayed inconclusive",
}
_UNENDED: dict[str, str] = {StopReason.RUNNING: "The sweep is still going", StopReason.KILLED: "The sweep was killed"}
_QUANTITIES = {"prompt_tokens": "prompt tokens", "tokens": "prompt and answer tokens"}
_VALUE_WIDTH = 60
_MESSAGE_WIDTH = 600
_MOST_NAMED = 4


def axis_of(summary: SweepSummary) -> Axis:
    return AXES.get(summary.axis, CONCURRENCY)


def value_text(value: str) -> str:
    return one_line(value, _VALUE_WIDTH) or '""'


def label(values: Values) -> str:
    return " ".join(f"{one_line(name)}={value_text(value)}" for name, value in values.items())


def level_text(cell: Cell, axis: Axis) -> str:
    """A level with no failure above it is only as high as the ramp went."""
    if not cell.highest_passing_level:
        return "-"
    level = axis.number(cell.highest_passing_level)
    return level if cell.first_failing_level else f"at least {level}"


def cell_begins(cell: Cell, count: int) -> str:
    return f"Cell {cell.id} of {count}: {label(cell.settings)}"


def cell_ended(cell: Cell) -> str:
    return f"Not tried, as cell {cell.same_as} shows its end." if cell.same_as else cell.message


def unlike_lengths(short: Cell, long: Cell) -> str:
    sent = [
        f"{label(cell.settings)} had {number(capacity.input_tokens)} in and {number(capacity.output_tokens)} out"
        for cell in (short, long)
        if (capacity := cell.capacity)
    ]
    return f"Rivals were not sent the same mean lengths in tokens: {', but '.join(sent)}. Their windows may differ."


def headline(summary: SweepSummary) -> str:
    cells = summary.cells
    done = sum(cell.status not in TO_DO for cell in cells)
    if done < len(cells):
        how = _UNENDED.get(summary.stop_reason, "The sweep was stopped")
        why = f" {one_line(summary.doubt.message, _MESSAGE_WIDTH)}" if summary.doubt else ""
        failed = [cell for cell in cells if cell_verdict(cell) == "failed"]
        return f"{how}, with {done} of {plural(len(cells), 'cell')} done.{why} {_shortfall(failed, cells)}".strip()
    lacking = [cell for cell in cells if not cell.highest_passing_level]
    return " ".join(filter(None, (_shortfall(lacking, cells), _erratic(cells), _answer(summary))))


def _shortfall(lacking: list[Cell], cells: list[Cell]) -> str:
    if not lacking:
        return ""
    counts = Counter(cell.status for cell in lacking)
    reasons = ", ".join(f"{count} {_WITHOUT_A_LEVEL.get(status, status)}" for status, count in counts.items())
    verb = "has" if len(lacking) == 1 else "have"
    return f"{len(lacking)} of {plural(len(cells), 'cell')} {verb} no passing level ({reasons})."


def _erratic(cells: list[Cell]) -> str:
    count = sum(cell.status == "erratic" for cell in cells)
    return f"In {plural(count, 'cell')} the server failed for another cause than the level." if count else ""


def _answer(summary: SweepSummary) -> str:
    if summary.pick:
        return summary.pick.message
    if len(summary.laws) == 1:
        return summary.laws[0].message
    ranked = sorted((cell for cell in summary.cells if cell.rank), key=lambda cell: cell.highest_passing_level or 0)
    if not ranked:
        return ""
    axis = axis_of(summary)
    if ranked[0].highest_passing_level == ranked[-1].highest_passing_level:
        which = "Every cell" if len(ranked) == len(summary.cells) else "Every other cell"
        above = "" if any(cell.first_failing_level for cell in ranked) else ", and no level failed"
        return f"{which} passes at {axis.say(ranked[0].highest_passing_level or 0)}{above}."
    low, high = (f"{level_text(cell, axis)} ({label(cell.settings)})" for cell in (ranked[0], ranked[-1]))
    return f"The highest passing level, in {axis.label}, runs from {low} to {high}."


def pick_sentence(pick: Pick, summary: SweepSummary) -> str:
    name = label(pick.settings)
    grid = summary.grid
    by_id = {cell.id: cell for cell in summary.cells}
    own = [cell for cell in summary.cells if cell.part(configuring(grid)) == pick.settings]
    where = _everywhere(own, summary)
    if pick.tied:
        names = _listed([name, *map(label, pick.tied)], " and ")
        said = f"{names} cannot be told apart by their levels. Of those, pick {name}, for its throughput."
        if all(cell.status == "at_least" for cell in own):
            said += " None of them failed, so a higher range may separate them."
    elif pick.beaten_by:
        said = f"Pick {name} for a mix of these workloads: it comes nearest to the best across them."
    elif any(cell.rank for cell in summary.cells if cell not in own):
        shared = any(_shares_first(cell, summary) for cell in own)
        said = f"Pick {name}: {'no other has more capacity' if shared else 'it has the highest capacity'}{where}."
    else:
        said = f"Pick {name}: no other configuration has a level to rely on."
    if pick.beaten_by:
        better = [by_id[each] for each in pick.beaten_by]
        places = [f"{label(cell.part(configuring(grid)))} at {label(cell.part(loading(grid)))}" for cell in better]
        said += f" It is beaten by {_listed(places, ', and by ')}."
    if pick.unsure:
        said += (
            f" Not settled, and perhaps better: {_listed([label(by_id[each].settings) for each in pick.unsure], '; ')}."
        )
    return said


def _everywhere(own: list[Cell], summary: SweepSummary) -> str:
    if len(own) == 1:
        return ""
    size = size_of(summary.grid)
    noun = "length" if loading(summary.grid) == [size] and size and size.option != "concurrency" else "workload"
    return f" at {'every' if all(cell.rank for cell in own) else 'every other'} {noun}"


def _shares_first(cell: Cell, summary: SweepSummary) -> bool:
    workload = loading(summary.grid)
    rivals = (other for other in summary.cells if other is not cell and other.part(workload) == cell.part(workload))
    return any(rival.rank == 1 for rival in rivals)


def _listed(names: list[str], separator: str) -> str:
    more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return separator.join([*names[:_MOST_NAMED], *more])


def law_sentence(law: Law, summary: SweepSummary) -> str:
    axis = axis_of(summary)
    cells = [cell for cell in summary.cells if cell.id in law.cells]
    subject = f"With {label(law.settings)}, the server" if law.settings else "The server"
    verb = "misses an SLO" if cells[0].family == "slo" else "fails"
    if law.quantity == "level":
        limit = f"{subject} {verb} above {axis.say(law.about)}"
        if axis.length:
            return f"{limit}: the same length at any concurrency."
        return f"{limit}: the same {'rate' if axis is RATE else 'number of requests'} at any {_length_varied(cells)}."
    amount = f"{number(law.about)} {_QUANTITIES[law.quantity]} {'a second' if axis is RATE else 'in flight'}"
    return f"{subject} {verb} above about {amount}, at any length."


def _length_varied(cells: list[Cell]) -> str:
    """With one prompt length, a limit on requests may yet be a budget of prompt tokens."""
    answers = {value for cell in cells for name, value in cell.settings.items() if name.startswith("output")}
    return "answer length" if len(answers) > 1 else "length"


def law_evidence(law: Law) -> str:
    return f"{len(law.cells)} cells agree: none failed below {number(law.fails)} or passed above {number(law.passes)}."

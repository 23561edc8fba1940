"""Fills in a sweep's summary.json, from sweep.json and the ramps of its cells."""

from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from loadgen.commands.sweep.grid import as_text
from loadgen.commands.sweep.laws import find_laws
from loadgen.commands.sweep.verdict import cell_verdict, pick, set_ranks, status_of, sweep_verdict, unlike_lengths
from loadgen.config.options import BudgetOptions
from loadgen.error_text import REDACTED
from loadgen.errors import StopReason, UsageError
from loadgen.model.events import End
from loadgen.model.summary import Doubt, Summary
from loadgen.model.sweep import (
    NAME,
    TO_DO,
    Cell,
    Law,
    Pick,
    Status,
    StoredSweep,
    SweepSummary,
    Unrun,
    Values,
    cells_of,
    configuring,
    loading,
    size_of,
)
from loadgen.model.trial import AXES, CONCURRENCY, RATE, Axis
from loadgen.report.cells import number
from loadgen.report.command import CommandReport
from loadgen.report.commandline import Variable, flags, loadgen_line
from loadgen.report.summarizer import exit_code_for, how_it_stopped, resume_flags
from loadgen.report.summary import summarize
from loadgen.store import journal
from loadgen.store.folder import RUN, cell_name
from loadgen.store.state import load_state
from loadgen.text import one_line
from loadgen.units import plural

Ramps = dict[int, Summary]  # by the id of the cell
STATUS: dict[Status, str] = {
    "limit": "found its limit",
    "at_least": "no failure",
    "erratic": "a failure unrelated to the level",
    "fails": "no level passed",
    "not_started": "server did not start",
    "too_long": "too long for the context window",
    "refused": "could not be tested",
    "unclear": "inconclusive",
    "unfinished": "unfinished",
    "not_run": "not run",
}
_WITHOUT_A_LEVEL: dict[Status, str] = {
    "fails": "failed",
    "not_started": "did not start",
    "too_long": "did not fit the context window",
    "refused": "could not be tested",
    "unclear": "stayed inconclusive",
}
_QUANTITIES = {"prompt_tokens": "prompt tokens", "tokens": "prompt and answer tokens"}
_VALUE_WIDTH = 60
_MESSAGE_WIDTH = 600
_MOST_NAMED = 4


def load_ramps(folder: Path, stored: StoredSweep, command_report: CommandReport) -> Ramps:
    """Summarise each cell from its journal. A cell that cannot be read counts as not run, and adds a warning."""
    ramps = {}
    for cell_id in range(1, len(cells_of(stored.grid)) + 1):
        cell = folder / cell_name(cell_id)
        if cell_id in stored.unrun or not (cell / RUN).is_file():
            continue
        try:
            ramps[cell_id] = summarize(load_state(cell), command_report, journal.is_running(cell))
        except UsageError as error:
            stored.warnings = list(dict.fromkeys([*stored.warnings, error.message]))
    return ramps


def cells_from(stored: StoredSweep, ramps: Ramps) -> list[Cell]:
    command_varies = any(dimension.in_command for dimension in stored.grid)
    cells = []
    for cell_id, values in enumerate(cells_of(stored.grid), 1):
        if ramp := ramps.get(cell_id):
            cells.append(cell_from_ramp(cell_id, values, ramp, command_varies))
        elif unrun := stored.unrun.get(cell_id):
            cells.append(_cell_without_ramp(cell_id, values, unrun, cells))
        else:
            cells.append(Cell(id=cell_id, settings=values))
    return cells


def summarize_sweep(folder: Path, stored: StoredSweep, ramps: Ramps, running: bool = False) -> SweepSummary:
    cells = cells_from(stored, ramps)
    end = stored.end or End(stop_reason=StopReason.RUNNING if running else StopReason.KILLED)
    set_ranks(cells, ramps, stored.grid)
    run = stored.run
    summary = SweepSummary(
        verdict=sweep_verdict(cells, end.stop_reason),
        stop_reason=end.stop_reason,
        signal=end.signal or None,
        axis=str(run.settings.get("axis")),
        grid=stored.grid,
        cells=cells,
        pick=pick(cells, stored.grid),
        laws=[],
        doubt=Doubt(end.message, end.hint) if end.message else None,
        warnings=list(stored.warnings),
        url=str(run.settings.get("url")),
        seed=run.seed,
        started=run.started,
        duration_s=max(stored.duration_s, round(sum(cell.duration_s for cell in cells), 3)),
        run_dir=str(folder),
    )
    summary.laws = find_laws(cells, stored.grid, axis_of(summary))
    _add_messages(summary)
    summary.exit_code = exit_code_for(summary.verdict, summary.signal)
    summary.next_command = _next_command(summary, stored)
    return summary


def command_line(stored: StoredSweep) -> str:
    return loadgen_line(NAME, str(stored.run.settings.get("url")), *_grid_flags(stored), *flags(stored.run))


def cell_from_ramp(number: int, values: Values, ramp: Summary, command_varies: bool) -> Cell:
    failure = ramp.failure
    return Cell(
        id=number,
        settings=values,
        verdict=ramp.verdict,
        status=status_of(ramp, command_varies),
        highest_passing_level=ramp.highest_passing_level or None,
        first_failing_level=ramp.first_failing_level or None,
        capacity=ramp.capacity or None,
        depends_on=failure.depends_on if failure else None,
        family=failure.family if failure else None,
        message=ramp.message,
        error=_server_error(ramp),
        hint=ramp.doubt.hint if ramp.doubt else "",
        stop_reason=ramp.stop_reason,
        requests=ramp.totals.requests,
        tokens=ramp.totals.input_tokens + ramp.totals.output_tokens,
        restarts=ramp.restarts,
        duration_s=ramp.duration_s,
        run=ramp.run_dir,
    )


def _server_error(ramp: Summary) -> str | None:
    failure = ramp.failure
    if not failure:
        return None
    if failure.family == "crash" and failure.reason != "startup":  # the request's own error is only a closed connection
        return failure.server_said or failure.message
    return failure.message


def _cell_without_ramp(number: int, values: Values, unrun: Unrun, before: list[Cell]) -> Cell:
    cell = Cell(
        id=number,
        settings=values,
        verdict=unrun.verdict,
        status=unrun.status,
        message=unrun.message,
        hint=unrun.hint,
        same_as=unrun.same_as,
    )
    for shown in before:
        if shown.id == unrun.same_as:
            return replace(cell, first_failing_level=shown.first_failing_level, error=shown.error, run=shown.run)
    return cell


def _add_messages(summary: SweepSummary) -> None:
    for law in summary.laws:
        law.message = _law_sentence(law, summary)
    if summary.pick:
        summary.pick.message = _pick_sentence(summary.pick, summary)
    if not axis_of(summary).length and (unlike := unlike_lengths(summary.cells, summary.grid)):
        summary.warnings.append(_unlike_lengths_warning(*unlike))
    summary.message = _headline(summary)


def _next_command(summary: SweepSummary, stored: StoredSweep) -> str | None:
    if summary.stop_reason == StopReason.RUNNING or all(cell.status not in TO_DO for cell in summary.cells):
        return None
    again = resume_flags(stored.run)
    if summary.stop_reason in BudgetOptions.model_fields:  # the user must say how much more to allow
        again += [f"--{summary.stop_reason.replace('_', '-')}", Variable.of(summary.stop_reason)]
    return loadgen_line(NAME, summary.url, "--resume", summary.run_dir, *_grid_flags(stored), *again)


def _grid_flags(stored: StoredSweep) -> list[str]:
    texts = {dimension.name: as_text(dimension) for dimension in stored.grid}
    filled = [Variable.of(f"grid_{name}", f"{name}=") if REDACTED in text else text for name, text in texts.items()]
    return [word for text in filled for word in ("--grid", text)]


def axis_of(summary: SweepSummary) -> Axis:
    return AXES.get(summary.axis, CONCURRENCY)


def value_text(value: str) -> str:
    return one_line(value, _VALUE_WIDTH) or '""'


def cell_label(values: Values) -> str:
    return " ".join(f"{one_line(name)}={value_text(value)}" for name, value in values.items())


def level_text(cell: Cell, axis: Axis) -> str:
    """Return the highest passing level. If no level failed, the true limit may be higher."""
    if not cell.highest_passing_level:
        return "-"
    level = axis.number(cell.highest_passing_level)
    return level if cell.first_failing_level else f"at least {level}"


def cell_begins(cell: Cell, count: int) -> str:
    return f"Cell {cell.id} of {count}: {cell_label(cell.settings)}"


def cell_ended(cell: Cell) -> str:
    return f"Not run, because it would end as cell {cell.same_as} did." if cell.same_as else cell.message


def _unlike_lengths_warning(short: Cell, long: Cell) -> str:
    sent = [
        f"{cell_label(cell.settings)} had {number(capacity.input_tokens)} prompt tokens "
        f"and {number(capacity.output_tokens)} output tokens"
        for cell in (short, long)
        if (capacity := cell.capacity)
    ]
    return (
        f"The configurations were not sent the same average lengths: {', but '.join(sent)}. "
        "Their context windows may differ."
    )


def _headline(summary: SweepSummary) -> str:
    cells = summary.cells
    done = sum(cell.status not in TO_DO for cell in cells)
    if done < len(cells):
        how = f"The sweep {how_it_stopped(summary.stop_reason)}"
        why = f" {one_line(summary.doubt.message, _MESSAGE_WIDTH)}" if summary.doubt else ""
        failed = [cell for cell in cells if cell_verdict(cell) == "failed"]
        return (
            f"{how}, with {done} of {plural(len(cells), 'cell')} done.{why} {_without_a_level(failed, cells)}".strip()
        )
    lacking = [cell for cell in cells if not cell.highest_passing_level]
    return " ".join(filter(None, (_without_a_level(lacking, cells), _erratic(cells), _answer(summary))))


def _without_a_level(lacking: list[Cell], cells: list[Cell]) -> str:
    if not lacking:
        return ""
    counts = Counter(cell.status for cell in lacking)
    reasons = ", ".join(f"{count} {_WITHOUT_A_LEVEL.get(status, status)}" for status, count in counts.items())
    verb = "has" if len(lacking) == 1 else "have"
    return f"{len(lacking)} of {plural(len(cells), 'cell')} {verb} no passing level ({reasons})."


def _erratic(cells: list[Cell]) -> str:
    count = sum(cell.status == "erratic" for cell in cells)
    return f"In {plural(count, 'cell')} the server failed for a reason other than the level of load." if count else ""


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
    low, high = (f"{level_text(cell, axis)} ({cell_label(cell.settings)})" for cell in (ranked[0], ranked[-1]))
    return f"The highest passing level ({axis.label}) ranges from {low} to {high}."


def _pick_sentence(pick: Pick, summary: SweepSummary) -> str:
    name = cell_label(pick.settings)
    grid = summary.grid
    by_id = {cell.id: cell for cell in summary.cells}
    own = [cell for cell in summary.cells if cell.part(configuring(grid)) == pick.settings]
    where = _everywhere(own, summary)
    if pick.tied:
        names = _listed([name, *map(cell_label, pick.tied)], " and ")
        said = f"{names} have the same capacity, as far as this sweep can tell. Pick {name}, for its throughput."
        if all(cell.status == "at_least" for cell in own):
            said += " None of them failed, so a higher range may separate them."
    elif pick.beaten_by:
        said = f"Pick {name} for a mix of these workloads: it comes nearest to the best across them."
    elif any(cell.rank for cell in summary.cells if cell not in own):
        shared = any(_shares_first(cell, summary) for cell in own)
        said = f"Pick {name}: {'no other has more capacity' if shared else 'it has the highest capacity'}{where}."
    else:
        said = f"Pick {name}: no other configuration has a level that passes reliably."
    if pick.beaten_by:
        better = [by_id[each] for each in pick.beaten_by]
        places = [
            f"{cell_label(cell.part(configuring(grid)))} at {cell_label(cell.part(loading(grid)))}" for cell in better
        ]
        said += f" It is beaten by {_listed(places, ', and by ')}."
    if pick.unsure:
        unsure = [cell_label(by_id[each].settings) for each in pick.unsure]
        said += f" These cells were cut short, and may be better: {_listed(unsure, '; ')}."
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


def _law_sentence(law: Law, summary: SweepSummary) -> str:
    axis = axis_of(summary)
    cells = [cell for cell in summary.cells if cell.id in law.cells]
    subject = f"With {cell_label(law.settings)}, the server" if law.settings else "The server"
    verb = "misses an SLO" if cells[0].family == "slo" else "fails"
    if law.quantity == "level":
        limit = f"{subject} {verb} above {axis.say(law.about)}"
        if axis.length:
            return f"{limit}: the same length at any concurrency."
        return f"{limit}: the same {'rate' if axis is RATE else 'number of requests'} at any {_length_varied(cells)}."
    amount = f"{number(law.about)} {_QUANTITIES[law.quantity]} {'a second' if axis is RATE else 'in flight'}"
    return f"{subject} {verb} above about {amount}, at any length."


def _length_varied(cells: list[Cell]) -> str:
    """Name the length that was varied. If the prompts were not, a limit on prompt tokens is not ruled out."""
    answers = {value for cell in cells for name, value in cell.settings.items() if name.startswith("output")}
    return "answer length" if len(answers) > 1 else "length"

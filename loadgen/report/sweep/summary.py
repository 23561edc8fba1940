"""A sweep's summary.json, derived from sweep.json and the ramps of its cells."""

from pathlib import Path

from msgspec.structs import replace

from loadgen.errors import SIGNAL_EXIT, Exit, StopReason, UsageError
from loadgen.masking import REDACTED
from loadgen.model.events import End
from loadgen.model.summary import Doubt, Summary
from loadgen.model.sweep import NAME, TO_DO, Cell, StoredSweep, SweepSummary, Unrun, Values, cells_of
from loadgen.report.stories.story import VERDICT_EXITS, Story
from loadgen.report.summary import summarize
from loadgen.report.sweep import words
from loadgen.report.words.commandline import REACH, Variable, flags, loadgen_line
from loadgen.settings.grid import as_text
from loadgen.settings.options import BudgetOptions
from loadgen.store import journal
from loadgen.store.fold import load_fold
from loadgen.store.folder import RUN, cell_name
from loadgen.verdict.sweep import ranking
from loadgen.verdict.sweep.cells import status_of, sweep_verdict
from loadgen.verdict.sweep.laws import find_laws

Ramps = dict[int, Summary]  # by the cell's id
_SIGINT = 2  # a sweep that was killed outright left no signal, and is shown as if by Ctrl-C


def load_ramps(folder: Path, stored: StoredSweep, story: Story) -> Ramps:
    """From their journals. A cell that cannot be read is one that was not run, with a note."""
    ramps = {}
    for number in range(1, len(cells_of(stored.grid)) + 1):
        cell = folder / cell_name(number)
        if number in stored.unrun or not (cell / RUN).is_file():
            continue
        try:
            ramps[number] = summarize(load_fold(cell), story, journal.is_running(cell))
        except UsageError as error:
            stored.warnings = list(dict.fromkeys([*stored.warnings, error.message]))
    return ramps


def cells_from(stored: StoredSweep, ramps: Ramps) -> list[Cell]:
    command_varies = any(dimension.in_command for dimension in stored.grid)
    cells = []
    for number, values in enumerate(cells_of(stored.grid), 1):
        if ramp := ramps.get(number):
            cells.append(_from_ramp(number, values, ramp, command_varies))
        elif unrun := stored.unrun.get(number):
            cells.append(_from_unrun(number, values, unrun, cells))
        else:
            cells.append(Cell(id=number, settings=values))
    return cells


def summarize_sweep(folder: Path, stored: StoredSweep, ramps: Ramps, running: bool = False) -> SweepSummary:
    cells = cells_from(stored, ramps)
    end = stored.end or End(stop_reason=StopReason.RUNNING if running else StopReason.KILLED)
    ranking.set_ranks(cells, stored.grid)
    run = stored.run
    summary = SweepSummary(
        verdict=sweep_verdict(cells, end.stop_reason),
        stop_reason=end.stop_reason,
        signal=end.signal or None,
        axis=str(run.settings.get("axis")),
        grid=stored.grid,
        cells=cells,
        pick=ranking.pick(cells, stored.grid),
        laws=[],
        doubt=Doubt(end.message, end.hint) if end.message else None,
        warnings=list(stored.warnings),
        url=str(run.settings.get("url")),
        seed=run.seed,
        started=run.started,
        duration_s=max(stored.duration_s, round(sum(cell.duration_s for cell in cells), 3)),
        run_dir=str(folder),
    )
    summary.laws = find_laws(cells, stored.grid, words.axis_of(summary))
    _add_words(summary)
    summary.exit_code = _exit_code(summary)
    summary.next_command = _next_command(summary, stored)
    return summary


def command_line(stored: StoredSweep) -> str:
    return loadgen_line(NAME, str(stored.run.settings.get("url")), *_grid_flags(stored), *flags(stored.run))


def _from_ramp(number: int, values: Values, ramp: Summary, command_varies: bool) -> Cell:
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
        error=_said(ramp),
        hint=ramp.doubt.hint if ramp.doubt else "",
        stop_reason=ramp.stop_reason,
        requests=ramp.totals.requests,
        tokens=ramp.totals.input_tokens + ramp.totals.output_tokens,
        restarts=ramp.restarts,
        duration_s=ramp.duration_s,
        run=ramp.run_dir,
    )


def _said(ramp: Summary) -> str | None:
    failure = ramp.failure
    if not failure:
        return None
    if failure.family == "crash" and failure.reason != "startup":  # the error is only that of a closed connection
        return failure.server_said or failure.message
    return failure.message


def _from_unrun(number: int, values: Values, unrun: Unrun, before: list[Cell]) -> Cell:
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


def _add_words(summary: SweepSummary) -> None:
    for law in summary.laws:
        law.message = words.law_sentence(law, summary)
    if summary.pick:
        summary.pick.message = words.pick_sentence(summary.pick, summary)
    if not words.axis_of(summary).length and (unlike := ranking.unlike_lengths(summary.cells, summary.grid)):
        summary.warnings.append(words.unlike_lengths(*unlike))
    summary.message = words.headline(summary)


def _exit_code(summary: SweepSummary) -> int:
    if summary.verdict == "interrupted":
        return SIGNAL_EXIT + (summary.signal or _SIGINT)
    return int(VERDICT_EXITS.get(summary.verdict, Exit.INCONCLUSIVE))


def _next_command(summary: SweepSummary, stored: StoredSweep) -> str | None:
    if summary.stop_reason == StopReason.RUNNING or all(cell.status not in TO_DO for cell in summary.cells):
        return None
    again = flags(stored.run, (*REACH, "param") if REDACTED in str(stored.run.settings.get("param")) else REACH)
    if summary.stop_reason in BudgetOptions.model_fields:  # the user says how much more
        again += [f"--{summary.stop_reason.replace('_', '-')}", Variable.of(summary.stop_reason)]
    return loadgen_line(NAME, summary.url, "--resume", summary.run_dir, *_grid_flags(stored), *again)


def _grid_flags(stored: StoredSweep) -> list[str]:
    texts = {dimension.name: as_text(dimension) for dimension in stored.grid}
    filled = [Variable.of(f"grid_{name}", f"{name}=") if REDACTED in text else text for name, text in texts.items()]
    return [word for text in filled for word in ("--grid", text)]

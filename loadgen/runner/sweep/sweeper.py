"""One cell after another, each as an ordinary ramp."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic

from loadgen.errors import StopReason, TooLong, Unfit, UsageError
from loadgen.load.machine import run_loop
from loadgen.model.events import End
from loadgen.model.summary import Summary
from loadgen.model.sweep import NAME, TO_DO, Cell, StoredSweep, SweepSummary, Unrun
from loadgen.report.progress import Progress
from loadgen.report.sweep import words
from loadgen.report.sweep.files import write_summary
from loadgen.report.sweep.summary import Ramps, cells_from, summarize_sweep
from loadgen.runner.command import Experiment
from loadgen.runner.conduct import conduct
from loadgen.runner.signals import Relay
from loadgen.runner.sweep.budget import what_is_left
from loadgen.runner.sweep.handover import after_mending, after_switching
from loadgen.runner.sweep.plan import Options, Plan, PlannedCell
from loadgen.runner.sweep.start import start_for
from loadgen.settings.parse import parse_options
from loadgen.settings.stored import INHERITABLE
from loadgen.store.folder import cell_name
from loadgen.store.sweep import save_sweep, set_aside
from loadgen.verdict.sweep.cells import holds_for_any_workload, left_broken


class Sweeper:
    def __init__(
        self, plan: Plan, folder: Path, stored: StoredSweep, ramps: Ramps, view: Callable[[], Progress], relay: Relay
    ) -> None:
        self.folder = folder
        self.stored = stored
        self._plan = plan
        self._ramps = ramps
        self._view = view
        self._relay = relay
        self._origin = monotonic() - self.summary().duration_s  # a resumed sweep's clock goes on
        self._brought_up: str | None = None  # the --restart-cmd that was run last

    def summary(self, running: bool = False) -> SweepSummary:
        return summarize_sweep(self.folder, self.stored, self._ramps, running)

    def warn(self, text: str) -> None:
        text = self._plan.redact(text)
        if text not in self.stored.warnings:
            self.stored.warnings.append(text)

    def save(self) -> None:
        self.stored.duration_s = round(monotonic() - self._origin, 3)
        save_sweep(self.folder, self.stored)

    def run(self) -> End:
        """Raises `UsageError` where no cell could be tried, and `Inconclusive` where the rest cannot."""
        to_do = [planned for planned in self._plan.cells if self._cell(planned).status in TO_DO]
        for planned in to_do:
            if self._relay.caught:
                return End(stop_reason=StopReason.INTERRUPTED, signal=self._relay.caught)
            self.save()
            write_summary(self.folder, self.summary(running=True))
            self._work_on(planned)
            if self._cell(planned).status in TO_DO:
                return self._cut_short(self._ramps[planned.id])
        self._check_any_tried(to_do)
        end = End(stop_reason=StopReason.COMPLETED)
        if self._relay.caught:  # too late to stop anything, but a caller in Python still gets it
            end.signal = self._relay.caught
        return end

    def _cells(self) -> list[Cell]:
        return cells_from(self.stored, self._ramps)

    def _cell(self, planned: PlannedCell) -> Cell:
        return self._cells()[planned.id - 1]

    def _work_on(self, planned: PlannedCell) -> None:
        with self._shown(planned) as progress:
            if unrun := self._known_already(planned):
                self.stored.unrun[planned.id] = unrun
                return
            try:
                experiment = self._handed_over(planned, self._continued(planned) or self._afresh(planned))
                ramp = run_loop(partial(conduct, self._plan.ramp, experiment, progress, (), self._relay))
            except UsageError as error:
                self._refuse(planned, error)
                return
            self._ramps[planned.id] = ramp

    @contextmanager
    def _shown(self, planned: PlannedCell) -> Iterator[Progress]:
        progress = self._view()
        try:
            progress.note(words.cell_begins(self._cell(planned), len(self._plan.cells)))
            yield progress
            progress.note(words.cell_ended(self._cell(planned)))
            progress.note("")
        finally:
            progress.close()

    def _known_already(self, planned: PlannedCell) -> Unrun | None:
        """A configuration that does not start is not started again for each workload."""
        for other, cell in zip(self._plan.cells, self._cells(), strict=True):
            if other.configuration != planned.configuration or cell.same_as:
                continue
            ramp = self._ramps.get(cell.id)
            unrun = self.stored.unrun.get(cell.id)
            if (ramp and holds_for_any_workload(ramp, cell.status)) or (unrun and unrun.for_any_workload):
                return Unrun(
                    status=cell.status, verdict=cell.verdict, message=cell.message, hint=cell.hint, same_as=cell.id
                )
        return None

    def _refuse(self, planned: PlannedCell, error: UsageError) -> None:
        redact = self._plan.redact
        if self._has_trials(planned):  # its work is kept for a mended command
            raise error
        self._ramps.pop(planned.id, None)
        self.stored.unrun[planned.id] = Unrun(
            status="too_long" if isinstance(error, TooLong) else "refused",
            message=redact(error.message),
            hint=redact(error.hint),
            for_any_workload=not isinstance(error, Unfit),
        )

    def _check_any_tried(self, to_do: list[PlannedCell]) -> None:
        """What every cell was refused for is wrong usage, such as a wrong key."""
        cells = list(map(self._cell, to_do))
        if not cells or any(cell.status != "refused" for cell in cells):
            return
        if not self._ramps or self.stored.unrun[cells[0].id].for_any_workload:
            raise UsageError(cells[0].message, cells[0].hint)

    def _has_trials(self, planned: PlannedCell) -> bool:
        ramp = self._ramps.get(planned.id)
        return bool(ramp and ramp.trials)

    def _continued(self, planned: PlannedCell) -> Experiment | None:
        """Its ramp has stored the rest, but for a secret among its fields."""
        if not self._has_trials(planned):
            return None
        options = {name: value for name, value in planned.options.items() if name not in INHERITABLE}
        options |= self._left(self._cell(planned))
        experiment = self._prepared(options | {"resume": self._folder_of(planned)})
        return experiment if experiment.settings.param == planned.settings.param else None

    def _afresh(self, planned: PlannedCell) -> Experiment:
        options = planned.options | self._left(None) | {"out": self._folder_of(planned)}
        start = start_for(self._cell(planned), self._cells(), self.stored.grid, planned.settings)
        set_aside(self._folder_of(planned))
        self._ramps.pop(planned.id, None)
        if start:
            with suppress(UsageError):  # the ramp knows which levels it takes, and does well without
                return self._prepared(options | {"start": start})
        return self._prepared(options)

    def _left(self, continued: Cell | None) -> Options:
        return what_is_left(self._plan.settings, self._cells(), monotonic() - self._origin, continued)

    def _prepared(self, options: Options) -> Experiment:
        ramp = self._plan.ramp
        return ramp.prepare(parse_options(NAME, ramp.options, self._plan.settings.url, options, None))

    def _folder_of(self, planned: PlannedCell) -> Path:
        return self.folder / cell_name(planned.id)

    def _handed_over(self, planned: PlannedCell, experiment: Experiment) -> Experiment:
        settings = experiment.settings
        if settings.server_cmd:  # each ramp starts its own
            return experiment
        varies = any(dimension.in_command for dimension in self.stored.grid)
        if varies and settings.restart_cmd != self._brought_up:
            self._brought_up = settings.restart_cmd
            return after_switching(experiment)
        before = [number for number in self._ramps if number < planned.id]
        if before and left_broken(self._ramps[max(before)]) and not settings.resume:  # a resume mends it by itself
            return after_mending(experiment)
        return experiment

    def _cut_short(self, ramp: Summary) -> End:
        end = End(stop_reason=ramp.stop_reason)
        if ramp.signal:
            end.signal = ramp.signal
        if ramp.doubt and ramp.stop_reason != StopReason.INTERRUPTED:
            end.message = ramp.doubt.message
            end.hint = ramp.doubt.hint
        return end

"""Shows the progress of a run as plain lines, or not at all. `live.py` adds the view for a terminal."""

from typing import NamedTuple, TextIO

from loadgen.errors import StopReason
from loadgen.model.summary import SloResult, TrialSummary
from loadgen.report import cells
from loadgen.report.command import CommandReport, LiveStatus
from loadgen.report.document import Document
from loadgen.report.summary import slo_result
from loadgen.report.tables import totals_cells
from loadgen.store.state import RunState
from loadgen.store.trial import TrialStats
from loadgen.text import one_line
from loadgen.units import plural, show_duration

_HEADER = ("phase", "load", "result", "sent")
_FOR_ANSWERS = ("TTFT p50", "TPOT p50", "tokens/s")
_FOR_VECTORS = ("latency", "req/s", "tokens/s")  # the tokens are those that went in
_ROW = "{:<8}{:>6}  {:<14}{:>7}{:>10}{:>10}{:>10}  {}"
_STYLES = {"passed": "", "failed": "red"}
_REMARKS = {
    "slo": "SLO missed",
    "backlog": "requests piled up",
    "cut": "silently cut",
    StopReason.TOO_CLOSE: "too close to call",
}
_NOTE_WIDTH = 600
# A log gets about this many status lines in a run. CI systems end a job that is silent for ten minutes.
_STATUS_LINES = 20
_SHORTEST_SILENCE_S = 5.0
_LONGEST_SILENCE_S = 300.0
# A run of unknown length is taken to last this long, or this many times its age.
_USUAL_RUN_S = 600
_AGES_TO_COME = 4


class Status(NamedTuple):
    text: str
    share_done: float | None = None  # of the current trial


class Progress:
    """Is told what a run is doing, and shows none of it. Its subclasses do."""

    def __init__(self) -> None:
        self.noted: set[str] = set()  # so that the closing screen need not repeat them
        self.result: Document | None = None  # for the closing screen. The run sets it as it ends.

    def note(self, text: str) -> None: ...
    def step(self, text: str) -> None: ...
    def doing(self, activity: str) -> None: ...
    def trial(self, trial: TrialSummary) -> None: ...
    def refresh(self, state: RunState, command_report: CommandReport, now_s: float, in_flight: int) -> None: ...
    def close(self) -> None: ...


class Lines(Progress):
    """Prints a line for each trial, and a status line now and then. It suits a log file."""

    def __init__(self, out: TextIO) -> None:
        super().__init__()
        self._out = out
        self._activity = "starting"
        self._has_header = False
        self._embeds = False
        self._printed: set[str] = set()
        self._now_s = 0.0
        self._last_line_s = 0.0

    def write(self, text: str, style: str = "") -> None:
        print(text, file=self._out, flush=True)
        self._last_line_s = self._now_s

    def note(self, text: str) -> None:
        self.noted.add(text)
        self.write(one_line(text, _NOTE_WIDTH))

    def step(self, text: str) -> None:
        self.write(one_line(text), "dim")

    def doing(self, activity: str) -> None:
        self._activity = one_line(activity)

    def trial(self, trial: TrialSummary) -> None:
        if not self._has_header:
            self._embeds = bool(trial.ok and not trial.output_tokens)
            figures = _FOR_VECTORS if self._embeds else _FOR_ANSWERS
            self.write(_ROW.format(*_HEADER, *figures, "(* = few samples)").rstrip(), "bold")
            self._has_header = True
        shown = totals_cells(trial)
        remarks = [shown.not_ok or _REMARKS.get(trial.reason or ""), *map(_slo_figure, trial.slos)]
        errors = ", ".join(filter(None, remarks))
        opening = trial.phase, cells.load_text(trial), cells.result_text(trial.verdict)
        figures = shown.ttft_p50, shown.tpot_p50, shown.tokens_per_s
        if self._embeds:
            tokens_per_s = cells.input_tokens_per_s(trial)
            figures = shown.latency_p50, cells.number(trial.requests_per_s), cells.number(tokens_per_s)
        line = _ROW.format(*opening, shown.requests, *figures, errors)
        self.write(line.rstrip(), _STYLES.get(trial.verdict, "yellow"))

    def refresh(self, state: RunState, command_report: CommandReport, now_s: float, in_flight: int) -> None:
        self._now_s = now_s
        overall = command_report.live_status(state, now_s)
        self.print_finished(overall)
        length_s = state.asked.duration or max(_USUAL_RUN_S, _AGES_TO_COME * now_s)
        every_s = min(_LONGEST_SILENCE_S, max(_SHORTEST_SILENCE_S, length_s / _STATUS_LINES))
        if now_s - self._last_line_s >= every_s:
            text = self.status(state, now_s, in_flight).text
            if overall:
                text = f"{overall.text}; {text}"
            self.write(f"[{show_duration(round(now_s))}] {text}")

    def print_finished(self, overall: LiveStatus | None) -> None:
        for text in overall.finished if overall else ():
            if text not in self._printed:
                self._printed.add(text)
                self.write(text, "red")

    def status(self, state: RunState, now_s: float, in_flight: int) -> Status:
        trial_stats = state.trials.get(max(state.trials, default=0))
        if not trial_stats or trial_stats.end:
            return Status(self._activity)
        stats = trial_stats.stats
        parts = [f"{cells.trial_name(trial_stats.start)}: {in_flight:,} in flight", f"{stats.ok:,} ok"]
        if errors := cells.not_ok(stats.outcomes):
            parts.append(errors)
        if measured := [result for slo in state.rules.slos if (result := slo_result(slo, trial_stats)).samples]:
            parts += map(_slo_figure, measured)
        elif not stats.ttft.is_empty():
            parts.append(f"TTFT p50 {cells.milliseconds(stats.ttft.median())}")
        if state.outages:
            parts.append(plural(len(state.outages), "outage"))
        return Status(", ".join(parts), _share_done(trial_stats, now_s))


def _slo_figure(slo: SloResult) -> str:
    return f"{cells.slo_name(slo)} {cells.slo_value(slo)}"


def _share_done(trial_stats: TrialStats, now_s: float) -> float | None:
    start = trial_stats.start
    shares = []
    if start.requests:
        shares.append(trial_stats.stats.requests / start.requests)
    if start.duration:
        shares.append((now_s - start.t) / start.duration)
    return min(1.0, max(shares)) if shares else None

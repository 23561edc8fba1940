"""What is shown while a run goes on: nothing, or plain lines."""

import math
from typing import TextIO

from loadgen.model import Json
from loadgen.report import tables
from loadgen.results.fold import Fold
from loadgen.text import one_line
from loadgen.units import plural, show_duration

_HEADER = ("phase", "load", "result", "sent", "TTFT p50", "TPOT p50", "tokens/s", "*few samples")
_ROW = "{:<8}{:>6}  {:<14}{:>6}{:>10}{:>10}{:>10}  {}"


class Progress:
    """Shows nothing."""

    def __init__(self) -> None:
        self.noted: set[str] = set()  # so that the closing screen need not repeat them

    def note(self, text: str) -> None: ...
    def step(self, text: str) -> None: ...
    def doing(self, activity: str) -> None: ...
    def trial(self, trial: Json) -> None: ...
    def refresh(self, fold: Fold, now_s: float, in_flight: int) -> None: ...
    def close(self) -> None: ...


class Lines(Progress):
    """For logs: a line for each trial, and a status line now and then."""

    def __init__(self, out: TextIO) -> None:
        super().__init__()
        self._out = out
        self._activity = "starting"
        self._headed = False
        self._now_s = self._spoke_s = 0.0

    def write(self, text: str, style: str = "") -> None:
        print(text, file=self._out, flush=True)
        self._spoke_s = self._now_s

    def note(self, text: str) -> None:
        self.noted.add(text)
        self.write(one_line(text, 600))

    def step(self, text: str) -> None:
        self.write(one_line(text), "dim")

    def doing(self, activity: str) -> None:
        self._activity = one_line(activity)

    def trial(self, trial: Json) -> None:
        if not self._headed:
            self.write(_ROW.format(*_HEADER).rstrip(), "bold")
            self._headed = True
        requests, ttft, _, tpot, _, rate, errors = tables.stats_cells(trial)
        result = tables.result_text(trial["verdict"])
        errors = errors or ("SLO missed" if trial["reason"] == "slo" else "")
        line = _ROW.format(trial["phase"], tables.load_text(trial), result, requests, ttft, tpot, rate, errors)
        self.write(line.rstrip(), {"passed": "", "failed": "red"}.get(trial["verdict"], "yellow"))

    def refresh(self, fold: Fold, now_s: float, in_flight: int) -> None:
        self._now_s = now_s
        every = min(300.0, max(5.0, (fold.run["settings"].get("duration") or max(600, 4 * now_s)) / 20))
        if now_s - self._spoke_s >= every:
            self.write(f"[{show_duration(round(now_s))}] {self.status(fold, now_s, in_flight)[0]}")

    def status(self, fold: Fold, now_s: float, in_flight: int) -> tuple[str, float | None]:
        """A line of text, and how much of the trial is done if that is known."""
        tally = fold.trials[max(fold.trials)] if fold.trials else None
        if not tally or tally.end:
            return self._activity, None
        plan, stats = tally.plan, tally.stats
        done = max(
            stats.requests / (plan["requests"] or math.inf), (now_s - plan["t"]) / (plan["duration"] or math.inf)
        )
        parts = [
            f"{plan['phase']} {tables.load_text(plan)}".rstrip(" -") + f": {in_flight:,} in flight",
            f"{stats.ok:,} ok",
        ]
        if errors := tables.not_ok(stats.outcomes):
            parts.append(errors)
        if not (ttft := stats.digests["ttft_ms"]).is_empty():
            parts.append(f"TTFT p50 {tables.milliseconds(ttft.median())}")
        if fold.outages:
            parts.append(plural(len(fold.outages), "outage"))
        return ", ".join(parts), min(1.0, done) if plan["requests"] or plan["duration"] else None

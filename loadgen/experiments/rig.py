"""What every experiment stands on: run a trial, probe the server, get it back."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

import anyio
from msgspec.structs import replace

from loadgen.errors import Inconclusive
from loadgen.experiments.evidence import Evidence
from loadgen.experiments.recorder import Recorder
from loadgen.load.crew import Crew, Shift
from loadgen.load.engine import Engine
from loadgen.model import BLOCK, Job, Json, LoadEvent, Record, Sent, Source, Trial
from loadgen.net.client import Http
from loadgen.report.progress import Progress
from loadgen.results import journal
from loadgen.results.failure import trial_failure
from loadgen.results.flight import Flight
from loadgen.results.fold import Tally
from loadgen.results.judge import judge
from loadgen.results.summary import trial_summary
from loadgen.server.control import Control
from loadgen.server.discover import health
from loadgen.server.metrics import load_parser
from loadgen.server.probe import Prober, Solo
from loadgen.settings import Settings
from loadgen.units import show_duration

StopRule = Callable[[Tally, Record], bool]
_TOLERATED_TRIES = 5


class Rig:
    def __init__(self, settings: Settings, job: Job, recorder: Recorder, progress: Progress) -> None:
        self.settings, self.job, self.recorder, self.progress = settings, job, recorder, progress
        self.fold, self.log = recorder.fold, recorder.log
        self.http = Http(job.target)
        self.prober = Prober(job, self.http, first_index=len(self.fold.gaps) * 10**7)
        self.control = Control(settings, self.fold.folder / "server.log", recorder.redact)
        self.evidence = Evidence(recorder, job, self.control.log_tail)
        self.crew = Crew()
        self.scope = anyio.CancelScope()
        self.halted: Json | None = None  # why the run was cut short: the fields of its end event
        self.loaded = anyio.Event()  # set when the first trial starts
        self.state = "recovered"  # what the last probe found
        self.fresh = bool(settings.server_cmd)  # no trial has run since the server started
        self.wear = (0, 0)  # requests and tokens sent since then
        self.restart_s = 0.0
        self.announced = False  # --notify has been told of a failure
        self._tokens = sum(t.stats.input_tokens + t.stats.output_tokens for t in self.fold.trials.values())
        recorder.on_disk_error = self.give_up

    def halt(self, stop_reason: str, **fields: object) -> None:
        self.halted = self.halted or {"stop_reason": stop_reason, **fields}
        self.scope.cancel()

    def give_up(self, error: Inconclusive) -> None:
        self.halt(error.reason, message=self.recorder.redact(error.message), hint=error.hint)

    def warn(self, text: str) -> None:
        if (text := self.recorder.redact(text)) not in self.fold.warnings:
            self.log("warning", text=text)
            self.progress.note(text)

    def save_run(self, **fields: object) -> None:
        self.fold.run |= self.recorder.redact.deep(fields)
        try:
            journal.write_json(self.fold.folder / journal.RUN, self.fold.run)
        except OSError as error:
            raise journal.disk_error(error, self.fold.folder) from None

    async def trial(self, plan: Trial, source: Source, stop_when: StopRule, position: int = 0) -> Tally:
        """Send it, drain it, and probe what is left. Its indexes start at `position` in a new block."""
        load_parser()
        number = plan.number or max(self.fold.trials, default=0) + 1
        plan = replace(plan, number=number, first_index=(self.fold.blocks + 1) * BLOCK + position)
        fields = ("phase", "first_index", "concurrency", "rate", "requests", "whole_conversations", "duration")
        self.log("trial_start", trial=number, fresh=self.fresh, **{name: getattr(plan, name) for name in fields})
        self.loaded.set()
        tally, self.fresh = self.fold.trials[number], False
        stopped = await self._send(plan, source, stop_when)
        try:
            await anyio.lowlevel.checkpoint()
            await self.probe(number, after_failure=stopped == "failure" or bool(tally.stats.failures))
        finally:
            judgement = judge(tally, self.fold.rules)
            failure = trial_failure(self.fold, tally, judgement, []) if judgement.verdict == "failed" else None
            ceiling = plan.concurrency or (tally.stats.peak_in_flight if plan.phase == "replay" else None)
            self.evidence.end_trial(number, tally.probe or {}, ceiling, failure)
            if plan.phase not in ("soak", "shrink"):
                self.progress.trial(trial_summary(self.fold, tally, judgement))
        if stopped == "max_total_tokens":
            raise Inconclusive("The token budget ran out before the end.", "Raise --max-total-tokens.", stopped)
        return tally

    async def _send(self, plan: Trial, source: Source, stop_when: StopRule) -> str | None:
        recorder, rules, tally = self.recorder, self.fold.rules, self.fold.trials[plan.number]
        budget, failures = self.settings.max_total_tokens, tally.stats.failures
        stopped, marks = None, dict[str, object]()
        recorder.flight = Flight()
        self.evidence.begin_trial()

        def emit(event: LoadEvent) -> None:
            nonlocal stopped
            record, reason = recorder.take(event, plan.number), None
            if isinstance(event, Sent):
                tokens = event.request.input_tokens + (event.request.output_tokens or 0)
                self.wear, self._tokens = (self.wear[0] + 1, self.wear[1] + tokens), self._tokens + tokens
                reason = "max_total_tokens" if budget and self._tokens > budget else None
            elif record:
                if record.outcome != "ok" and rules.counts(record):
                    if tally.stats.failures == failures + 1:
                        marks.update(wear=self.wear, sent=recorder.flight.sent)
                        self.log("failure", trial=plan.number, metrics=self.evidence.metrics_before(record.onset_s))
                    self.evidence.on_failure(record, plan.concurrency)
                if record.outcome == "client_error" or record.excuse in ("quota", "slow"):
                    reason = "doubt"
                elif stop_when(tally, record):
                    reason = "failure"
            if reason and not stopped:
                stopped = reason
                sender.stop()

        async def abort_when_cancelled() -> None:
            try:
                await anyio.sleep_forever()
            finally:
                sender.abort()

        sender: Engine | Shift
        if self.crew.links:
            sender = Shift(self.crew, self.job, source, plan, emit, self.http.transport.reuse)
        else:
            sender = Engine(self.job, self.http, source, plan, emit)
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(abort_when_cancelled)
                with anyio.CancelScope(shield=True):  # so that each request in flight still gets its record
                    await sender.run()
                group.cancel_scope.cancel()
        except Exception:
            stopped = "error"
            raise
        finally:
            recorder.flush(plan.number)
            why = self.halted["stop_reason"] if self.halted else stopped
            self.log(
                "trial_end", trial=plan.number, stopped=why, **{"wear": self.wear, "sent": recorder.flight.sent} | marks
            )
        return stopped

    async def alone(self, send: Callable[[], Awaitable[Solo]]) -> Solo:
        """A single request, tried again only if it was turned away or the rules tolerate its error."""
        rules = self.fold.rules
        for attempt in range(_TOLERATED_TRIES):
            solo = await send()
            self.wear = (self.wear[0] + 1, self.wear[1] + solo.request.input_tokens + (solo.request.output_tokens or 0))
            tolerated = (rules.max_error_rate or rules.allows(solo.record)) and solo.state != "hung"
            if solo.ok or solo.record.excuse or not (tolerated or solo.state == "throttled"):
                break
            if attempt < _TOLERATED_TRIES - 1 and solo.record.outcome != "unreachable":
                await anyio.sleep(min(solo.retry_after, 30) or 0.05 * 2**attempt)
        return solo

    async def probe(self, trial: int | None = None, after_failure: bool = True) -> Json:
        """One small generation says what is left of the server."""
        self.progress.doing("probing the server")
        tally = self.fold.trials[trial] if trial else None
        # Triton finishes work that was hung up on, so after hang-ups a healthy server may have a backlog.
        backlog = tally and not after_failure and tally.stats.ok and tally.stats.outcomes["cancelled"]
        timeout = None if backlog else self.prober.patience()
        solo = await self.alone(lambda: self.prober.send(self.prober.control(), timeout))
        self.state, record = solo.state, solo.record
        found: Json = {"state": solo.state, "outcome": record.outcome, "message": record.error}
        if not solo.ok or after_failure:
            found |= await self.control.remains(solo.state == "down")
            found["health"] = await health(self.http, self.job.dialect)
        if excuse := record.excuse or ("client" if record.outcome == "client_error" else None):
            found["excuse"] = excuse
        self.http.close_idle()
        return self.log("probe", **({"trial": trial} if trial else {}), **found)

    @property
    def may_restart(self) -> bool:
        most = self.settings.max_restarts
        return self.control.can_restart and (most is None or len(self.fold.restarts) < most)

    async def recover(self, fresh: bool = False, timeout: float | None = None) -> bool:
        """No trial starts until a probe passes. `fresh` restarts even a server that answers, where one can."""
        if self.state == "recovered" and (self.fresh or not fresh or not self.may_restart):
            return True
        start, was_down, restarted = monotonic(), self.state == "down", self.may_restart
        if timeout is None:
            # With its restarts used up, a command's long allowance would be a wait for nothing.
            used_up = self.control.can_restart and not restarted and self.settings.recovery_timeout is None
            timeout = 5.0 if used_up else self.control.recovery_timeout
        self.progress.doing(
            "restarting the server" if restarted else f"waiting up to {show_duration(timeout)} for the server"
        )
        if restarted:
            self.log("restart")
            await self.control.restart()
            self.state = "down"
        with suppress(TimeoutError), anyio.fail_after(max(timeout, 0.5)):
            while not (solo := await self.prober.send(self.prober.control(), self.prober.patience())).ok:
                was_down |= solo.state == "down"
                if self.control.has_exited():
                    break
                await anyio.sleep(solo.retry_after or min(2.0, max(0.05, (monotonic() - start) / 10)))
            else:
                self.state = "recovered"
        if self.state == "recovered" and (restarted or was_down):
            self.fresh, self.wear, self.restart_s = True, (0, 0), monotonic() - start
        self.log("recovery", recovered=self.state == "recovered", seconds=round(monotonic() - start, 3))
        return self.state == "recovered"

    def not_recovered(self) -> Inconclusive:
        if self.control.can_restart and not self.may_restart:
            return Inconclusive("The server needs another restart.", "Raise --max-restarts.", "max_restarts")
        if self.control.can_restart:
            last = (self.control.log_tail() or [""])[-1]
            hint = "Check the command, or raise --recovery-timeout."
            return Inconclusive(
                f"The server did not come back after a restart. {last}".strip(), hint, "server_not_recovered"
            )
        return Inconclusive(
            f"The server did not recover within {show_duration(self.control.recovery_timeout)}.",
            "Let loadgen restart it with --server-cmd or --restart-cmd, or raise --recovery-timeout.",
            "server_not_recovered",
        )

"""Send one trial's load, and follow it request by request."""

from copy import copy

import anyio

from loadgen.errors import StopReason
from loadgen.load.crew import Shift
from loadgen.load.engine import Engine
from loadgen.model.events import FirstFailure, TrialEnd
from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import Source
from loadgen.model.traffic import Ended, LoadEvent, Sent
from loadgen.model.trial import PAUSED, Trial
from loadgen.runner.hangups import HangUps
from loadgen.runner.remand import Remand
from loadgen.runner.session import Session
from loadgen.runner.stopping import StopRule
from loadgen.verdict.buffering import tokens_take_no_time

# Beside the stop reasons, why a trial may not have sent all of its load.
DOUBT = "doubt"  # a request failed in a way that is not the server's, so more would show nothing
_ERROR = "error"
_ERRORS_KEPT = 200  # to tell which failures a trial showed


class Sending:
    def __init__(
        self,
        session: Session,
        job: Job,
        trial: Trial,
        source: Source,
        stop_rule: StopRule,
        tokens_left: float,
        remand: Remand,
    ) -> None:
        self.tokens_left = tokens_left
        self.errors: list[Record] = []  # the first of those that count against the server
        self.ended = 0
        self._remand = remand
        self._at_first_suspect: TrialEnd | None = None
        self._session = session
        self._recorder = session.recorder
        self._job = job
        self._trial = trial
        self._stop_rule = stop_rule
        self._tally = session.recorder.fold.trials[trial.number]
        self._stopped: str | None = None
        self._at_first_failure: TrialEnd | None = None
        self._is_instant = tokens_take_no_time(session.recorder.fold.preflight_records)
        self._hang_ups = HangUps(session.recorder, job, trial.number, self._take)
        http = session.supervisor.http
        self._sender: Engine | Shift
        if session.crew.links:
            self._sender = Shift(session.crew, job, source, trial, self._hang_ups.take, http.transport.reuse)
        else:
            self._sender = Engine(job, http, source, trial, self._hang_ups.take)

    async def run(self) -> TrialEnd:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._abort_when_cancelled)
                with anyio.CancelScope(shield=True):  # so that each request in flight still gets its record
                    await self._sender.run()
                group.cancel_scope.cancel()
        except Exception:
            self._stopped = _ERROR
            raise
        finally:
            end = self._log_end()
        return end

    async def _abort_when_cancelled(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            self._sender.abort()

    def _log_end(self) -> TrialEnd:
        self._recorder.flush(self._trial.number)
        self._hang_ups.release()
        halted = self._session.halt.end
        end = copy(self._at_first_failure) or self._so_far()
        end.stopped = halted.stop_reason if halted else self._stopped
        return self._recorder.log(end)

    def _so_far(self) -> TrialEnd:
        return TrialEnd(trial=self._trial.number, wear=self._session.supervisor.wear, sent=self._recorder.flight.sent)

    def release(self, is_over: bool) -> TrialEnd:
        """Write the records that were held for an inquest, and the end as it now stands."""
        for ended in self._remand.release():
            self._keep(ended)
        if self._stopped == PAUSED and is_over:
            self._stopped = None
        return self._log_end()

    def _take(self, event: LoadEvent) -> None:
        if isinstance(event, Ended):
            return self._take_ended(event)
        self._recorder.take(event, self._trial.number)
        if isinstance(event, Sent):
            self._session.supervisor.count(event.request)
            self.tokens_left -= event.request.tokens
            if self.tokens_left < 0:
                self._stop(StopReason.MAX_TOTAL_TOKENS)

    def _take_ended(self, ended: Ended) -> None:
        self.ended += 1
        if self._is_instant:
            ended.record.bunched = False
        if self._remand.holds(self._recorder.flight.end(ended).request, ended):
            self._at_first_suspect = self._at_first_suspect or self._so_far()
            self._tally.service.add(ended.record)  # right or wrong, it shows that the server was at work
        else:
            self._keep(ended)
        if self._remand.is_overdue(ended.record.end_s):
            self._stop(PAUSED)

    def _keep(self, ended: Ended) -> None:
        if self._recorder.keep(ended):
            self._on_ended(ended.record)

    def _on_ended(self, record: Record) -> None:
        if record.outcome != "ok" and self._recorder.fold.rules.counts(record):
            self._on_failure(record)
        if record.outcome == "client_error" or record.excuse in ("quota", "slow"):
            self._stop(DOUBT)
        elif self._stop_rule(self._tally, record):
            self._stop(StopReason.FAILURE)

    def _on_failure(self, record: Record) -> None:
        capture = self._session.capture
        if not self._at_first_failure:
            self._at_first_failure = (record.check and self._at_first_suspect) or self._so_far()
            self._recorder.log(FirstFailure(trial=self._trial.number, metrics=capture.metrics_before(record.onset_s)))
        if len(self.errors) < _ERRORS_KEPT:
            self.errors.append(record)
        if self._trial.phase.captured:
            capture.on_failure(self._job, record, self._trial.concurrency)

    def _stop(self, reason: str) -> None:
        if self._stopped in (None, PAUSED):
            self._stopped = reason
            self._sender.stop()

"""Send one trial's load, and follow it request by request."""

import anyio

from loadgen.errors import StopReason
from loadgen.load.crew import Shift
from loadgen.load.engine import Engine
from loadgen.model.events import FirstFailure, TrialEnd
from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import Source
from loadgen.model.traffic import Ended, LoadEvent, Sent
from loadgen.model.trial import Trial
from loadgen.runner.session import Session
from loadgen.runner.stopping import StopRule

# Beside the stop reasons, why a trial may not have sent all of its load.
DOUBT = "doubt"  # a request failed in a way that is not the server's, so more would show nothing
_ERROR = "error"
_ERRORS_KEPT = 200  # to tell which failures a trial showed


class Sending:
    def __init__(
        self, session: Session, job: Job, trial: Trial, source: Source, stop_rule: StopRule, tokens_left: float
    ) -> None:
        self.tokens_left = tokens_left
        self.errors: list[Record] = []  # the first of those that count against the server
        self._session = session
        self._recorder = session.recorder
        self._job = job
        self._trial = trial
        self._stop_rule = stop_rule
        self._tally = session.recorder.fold.trials[trial.number]
        self._stopped: str | None = None
        self._at_first_failure: TrialEnd | None = None
        http = session.supervisor.http
        self._sender: Engine | Shift
        if session.crew.links:
            self._sender = Shift(session.crew, job, source, trial, self._take, http.transport.reuse)
        else:
            self._sender = Engine(job, http, source, trial, self._take)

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
        halted = self._session.halt.end
        end = self._at_first_failure or self._so_far()
        end.stopped = halted.stop_reason if halted else self._stopped
        return self._recorder.log(end)

    def _so_far(self) -> TrialEnd:
        return TrialEnd(trial=self._trial.number, wear=self._session.supervisor.wear, sent=self._recorder.flight.sent)

    def _take(self, event: LoadEvent) -> None:
        kept = self._recorder.take(event, self._trial.number)
        if isinstance(event, Sent):
            self._session.supervisor.count(event.request)
            self.tokens_left -= event.request.tokens
            if self.tokens_left < 0:
                self._stop(StopReason.MAX_TOTAL_TOKENS)
        elif kept and isinstance(event, Ended):
            self._on_ended(event.record)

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
            self._at_first_failure = self._so_far()
            self._recorder.log(FirstFailure(trial=self._trial.number, metrics=capture.metrics_before(record.onset_s)))
        if len(self.errors) < _ERRORS_KEPT:
            self.errors.append(record)
        if self._trial.phase.captured:
            capture.on_failure(self._job, record, self._trial.concurrency)

    def _stop(self, reason: str) -> None:
        if not self._stopped:
            self._stopped = reason
            self._sender.stop()

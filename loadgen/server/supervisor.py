"""Keeps track of the server between trials: whether it answers, how worn it is, and how to get it back."""

from collections.abc import Callable
from http import HTTPStatus
from itertools import count
from time import monotonic
from typing import Protocol

import anyio
from msgspec import UNSET, UnsetType

from loadgen.checks.history import CheckHistory
from loadgen.checks.table import BY_NAME, convict
from loadgen.config.options import Settings
from loadgen.errors import Inconclusive, StopReason
from loadgen.model.answers import Result
from loadgen.model.endpoint import Job
from loadgen.model.events import Probe, ProbeFailed, Recovery, Restart
from loadgen.model.request import Request
from loadgen.model.trial import Wear
from loadgen.net.client import Http
from loadgen.protocols.faults import says_full, says_no_upstream
from loadgen.server.discover import health
from loadgen.server.probe import Prober, ProbeResult, patience
from loadgen.server.process import Control
from loadgen.store.folder import SERVER_LOG
from loadgen.store.state import Recorder
from loadgen.text import one_line
from loadgen.units import show_duration

PROBING = "probing the server"
RESTARTING = "restarting the server"

_TOLERATED_TRIES = 5  # at an allowed error rate of 10%, all five fail once in 100,000 times
_RATE_LIMITED_TRIES = 7  # their pauses outlast a limit of one request a second
_FIRST_RETRY_S = 0.05  # it doubles with each try
_LONGEST_RETRY_S = 30
_INDEXES_A_SITTING = 10**7  # each resume gets its own, so that no probe repeats a prompt
_LAST_CHANCE_S = 5.0  # with its restarts used up, a command's long allowance would be a wait for nothing
_SHORTEST_RECOVERY_S = 0.5  # time for one probe
_SHORTEST_POLL_S = 0.05
_LONGEST_POLL_S = 2.0
_POLLS_PER_WAIT = 10
_BUSY_TTFTS = 3  # a probe that took so many idle TTFTs to fail has waited behind other work
_QUICK_REFUSALS = 2
_RATE_LIMITED_S = 120.0  # two turns of a limit by the minute
_SHORTEST_DRAIN_S = 5.0  # for a full queue
NOTICING_S = 0.03  # for the server to notice that a client has disconnected


class StatusLine(Protocol):
    """Tells the user what loadgen is doing."""

    def doing(self, activity: str) -> None: ...
    def note(self, text: str) -> None: ...


def poll_pause(waited_s: float) -> float:
    """A quick server is noticed quickly, and a slow one is not pestered."""
    return min(_LONGEST_POLL_S, max(_SHORTEST_POLL_S, waited_s / _POLLS_PER_WAIT))


def _most_tries(solo: ProbeResult) -> int:
    rate_limited = solo.state == "throttled" and not says_full(solo.record.said) and not solo.retry_after
    return _RATE_LIMITED_TRIES if rate_limited else _TOLERATED_TRIES


def _log_failed(recorder: Recorder, heard: Result) -> None:
    recorder.log(ProbeFailed(record=heard.record))


class Supervisor:
    def __init__(self, settings: Settings, http: Http, recorder: Recorder, progress: StatusLine) -> None:
        self.http = http
        self.control = Control(settings, recorder.state.folder / SERVER_LOG, recorder.redact)
        self.prober = Prober(http, len(recorder.state.gaps) * _INDEXES_A_SITTING)
        self.check_history = CheckHistory()
        self.rules = recorder.state.rules
        self.on_failed: Callable[[Result], None] = lambda heard: _log_failed(recorder, heard)
        self._has_answered = False  # until then it may still be starting
        self._spoilt: tuple[Request, str] | None = None  # a request, and the check that it now fails
        self._settings = settings
        self._recorder = recorder
        self._progress = progress
        self._state = "recovered"
        self._fresh = bool(settings.server_cmd)
        self._wear = Wear()
        self._restart_s = 0.0

    @property
    def state(self) -> str:
        """What the last probe found."""
        return self._state

    @property
    def answers(self) -> bool:
        return self._state == "recovered"

    @property
    def is_fresh(self) -> bool:
        """It has had no trial since it started."""
        return self._fresh

    @property
    def wear(self) -> Wear:
        return self._wear

    @property
    def restart_s(self) -> float:
        """How long the last restart took, or 0."""
        return self._restart_s

    @property
    def may_restart(self) -> bool:
        most = self._settings.max_restarts
        return self.control.can_restart and (most is None or len(self._recorder.state.restarts) < most)

    def begin_trial(self) -> bool:
        """Whether it is the first since the server started."""
        fresh = self._fresh
        self._fresh = False
        return fresh

    def count(self, request: Request) -> None:
        self._wear = Wear(self._wear.requests + 1, self._wear.tokens + request.tokens)

    def probe_with(self, request: Request, check: str) -> None:
        """Have probes send this request too. The server now fails this check, which a minimal request does not show."""
        self._spoilt = request, check

    async def _with_content(self, job: Job, control: ProbeResult) -> ProbeResult:
        if not (control.ok and self._spoilt):
            return control
        request, check = self._spoilt
        solo = await self.prober.send(job, request)
        self.count(request)
        if check in solo.result.flaws:
            convict(solo.record, BY_NAME[check], solo.result.flaws[check])
        elif solo.ok:
            self._spoilt = None
        return solo

    async def _try_once(self, job: Job) -> ProbeResult:
        return await self._with_content(job, await self.prober.send(job, self.prober.control(job), patience(job)))

    async def alone(self, job: Job, make: Callable[[], Request], timeout: float | None = None) -> ProbeResult:
        """A single request, tried again only if it was turned away or the rules tolerate its error."""
        for attempt in count(1):
            solo = await self.prober.send(job, make(), timeout)
            self.count(solo.request)
            self._has_answered |= solo.ok
            if self._has_answered and not solo.ok:
                self.on_failed(solo.result)
            if not self._deserves_another(solo) or attempt >= _most_tries(solo):
                break
            if solo.record.outcome != "unreachable":
                await anyio.sleep(min(solo.retry_after, _LONGEST_RETRY_S) or _FIRST_RETRY_S * 2 ** (attempt - 1))
        return solo

    def _deserves_another(self, solo: ProbeResult) -> bool:
        if solo.ok or solo.record.excuse or solo.state == "hung":
            return False
        return solo.state == "throttled" or self.rules.max_error_rate > 0 or self.rules.allows(solo.record)

    async def probe(
        self, job: Job, trial: int | UnsetType = UNSET, after_failure: bool = True, backlog: bool = False
    ) -> Probe:
        """One small generation says what is left of the server. Behind a `backlog` it may take as long as any."""
        self._progress.doing(PROBING)
        solo = await self.look(job, None if backlog else patience(job))
        probe = await self.describe(job, solo, in_full=after_failure or not solo.ok)
        probe.trial = trial
        return self._recorder.log(probe)

    async def look(self, job: Job, timeout: float | None) -> ProbeResult:
        solo = await self._with_content(job, await self.alone(job, lambda: self.prober.control(job), timeout))
        self._state = solo.state
        return solo

    async def look_until_settled(self, job: Job, timeout_s: float, after_cancels: bool) -> ProbeResult:
        """Probe until the server's state is clear. One error may be the probe's bad luck, and a queue may drain."""
        began = monotonic()
        solo = await self.look(job, timeout_s)
        if solo.state == "erroring" or (solo.state == "down" and solo.record.outcome != "unreachable"):
            solo = await self.look(job, timeout_s)
        if after_cancels:
            solo = await self._after_backlog(job, solo, timeout_s)
        # If a gateway has lost its server, no queue will drain.
        while solo.state == "throttled" and not (solo.record.excuse or says_no_upstream(None, solo.record.said)):
            limited = solo.record.status == HTTPStatus.TOO_MANY_REQUESTS
            if monotonic() - began > (_RATE_LIMITED_S if limited else max(_SHORTEST_DRAIN_S, timeout_s)):
                if limited:
                    raise rate_limited(solo.record.said)
                break
            solo = await self.look(job, timeout_s)
        return solo

    async def _after_backlog(self, job: Job, solo: ProbeResult, timeout_s: float) -> ProbeResult:
        """Cancelled work may go on, and fail whatever joins it. A dead engine differs in that it refuses at once."""
        began = monotonic()
        busy_s = max(NOTICING_S, _BUSY_TTFTS * job.calibration.idle_ttft_s)
        refusals = 0
        while solo.state == "erroring" and refusals < _QUICK_REFUSALS and monotonic() - began < timeout_s:
            if solo.record.end_s - solo.record.start_s < busy_s:
                refusals += 1
                await anyio.sleep(NOTICING_S)
            solo = await self.look(job, timeout_s)
        return solo

    async def describe(self, job: Job, solo: ProbeResult, in_full: bool) -> Probe:
        """`in_full`: with the server's exit, its log and what its health routes say."""
        record = solo.record
        probe = Probe(state=solo.state, outcome=record.outcome, message=record.error)
        probe.excuse = "client" if record.outcome == "client_error" else record.excuse
        if in_full:
            probe.server_exit = await self.control.its_exit(down=solo.state == "down")
            probe.log_tail = self.control.log_tail()
            probe.health = await health(self.http, job.dialect)
        self.http.close_idle()
        return probe

    async def restart(self) -> None:
        self._progress.doing(RESTARTING)
        self._recorder.log(Restart())
        await self.control.restart()
        self._fresh = True

    async def recover(self, job: Job, fresh: bool = False) -> bool:
        """No trial starts until a probe passes. `fresh` restarts even a server that answers, where one can."""
        if self.answers and not (fresh and self.may_restart and not self._fresh):
            return True
        began = monotonic()
        timeout = self._recovery_timeout()
        if self.may_restart:
            await self.restart()
            self._state = "down"
        else:
            self._progress.doing(waiting_for_recovery(timeout))
        with anyio.move_on_after(max(timeout, _SHORTEST_RECOVERY_S)):
            await self._await_answer(job, began)
        self._recorder.log(Recovery(recovered=self.answers, seconds=round(monotonic() - began, 3)))
        return self.answers

    def _recovery_timeout(self) -> float:
        used_up = self.control.can_restart and not self.may_restart
        if used_up and self._settings.recovery_timeout is None:
            return _LAST_CHANCE_S
        return self.control.recovery_timeout

    async def _await_answer(self, job: Job, began: float) -> None:
        was_down = self._state == "down"
        while not (solo := await self._try_once(job)).ok:
            was_down |= solo.state == "down"
            if self.control.has_exited():
                return
            await anyio.sleep(solo.retry_after or poll_pause(monotonic() - began))
        self._state = "recovered"
        if was_down:  # whoever brought it back, it is a new process
            self._fresh = True
            self._wear = Wear()
            self._restart_s = monotonic() - began

    def not_recovered(self) -> Inconclusive:
        if not self.control.can_restart:
            return not_recovered(self.control.recovery_timeout)
        if not self.may_restart:
            return out_of_restarts()
        return not_back_after_restart("".join(self.control.log_tail()[-1:]))


def waiting_for_recovery(seconds: float) -> str:
    return f"waiting up to {show_duration(seconds)} for the server"


def not_back_after_restart(last_line: str) -> Inconclusive:
    message = f"The server did not come back after a restart. {last_line}".strip()
    return Inconclusive(message, "Check the command, or raise --recovery-timeout.", StopReason.SERVER_NOT_RECOVERED)


def not_recovered(waited_s: float) -> Inconclusive:
    return Inconclusive(
        f"The server did not recover within {show_duration(waited_s)}.",
        "Let loadgen restart it with --server-cmd or --restart-cmd, or raise --recovery-timeout.",
        StopReason.SERVER_NOT_RECOVERED,
    )


def out_of_restarts() -> Inconclusive:
    return Inconclusive("The server needs another restart.", "Raise --max-restarts.", StopReason.MAX_RESTARTS)


def rate_limited(said: str) -> Inconclusive:
    message = f"Even one request is rate-limited: {one_line(said)}"
    return Inconclusive(message, "Wait, or use another key.", StopReason.QUOTA)

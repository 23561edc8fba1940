"""The real server, as a hunt sees it. Its requests are counted and not journalled, since a night has millions."""

import math
from collections.abc import Callable, Sequence
from time import monotonic

import anyio
import httpx
from msgspec.structs import replace

from loadgen.model.answers import Canary, Heard
from loadgen.model.events import Probe
from loadgen.model.failure import Aftermath, signature
from loadgen.model.format import Metrics
from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.protocols.gateways import says_no_upstream
from loadgen.report.words import hunting, stops
from loadgen.runner.hunt.counts import is_server_fault
from loadgen.runner.hunt.wave import WaveSending
from loadgen.runner.session import Session
from loadgen.search.hunt.grounds import Answers, Patience, Remains
from loadgen.search.hunt.scout import CLEAR_HANG_S
from loadgen.search.hunt.symptoms import is_particular
from loadgen.server.canaries import learn_canaries
from loadgen.server.contact import IfBroken
from loadgen.server.probe import Solo
from loadgen.verdict.last_words import fatal_lines

_BUSY_TTFTS = 3  # a probe that took so many to fail has waited behind other work
_PROMPT_REFUSALS = 2
_NOTICING_S = 0.03  # for the server to see a hang-up, before the probe asks what came of it
_RATE_LIMITED_S = 120.0  # two turns of a limit by the minute
_ANCHOR_LINES = 4  # of a log, that mark a place in it


class ServerGrounds:
    def __init__(self, session: Session, job: Job, on_ended: Callable[[Heard], None]) -> None:
        self.job = job
        self._session = session
        self._supervisor = session.supervisor
        self._on_ended = on_ended
        spent = session.recorder.fold.hunt
        self._tokens_left = (session.settings.max_total_tokens or math.inf) - spent.input_tokens - spent.output_tokens
        self._spoilt = False
        self._hung_up = False
        self._log_before: list[str] = []
        self._failed_probes: list[Heard] = []
        self._supervisor.on_failed = self._on_failed_probe

    @property
    def can_restart(self) -> bool:
        return self._supervisor.may_restart

    @property
    def restart_s(self) -> float:
        return self._supervisor.restart_s

    @property
    def metrics(self) -> Metrics:
        return self._session.recorder.fold.metrics

    def now(self) -> float:
        return self._session.recorder.now()

    def counts(self, record: Record) -> bool:
        return self._session.recorder.fold.rules.counts(record)

    def spoil(self) -> None:
        self._spoilt = True

    async def ready(self, fresh: bool) -> bool:
        supervisor = self._supervisor
        if self._spoilt and not supervisor.may_restart:
            raise stops.out_of_restarts() if supervisor.control.can_restart else hunting.spoilt_for_good()
        if not await supervisor.recover(self.job, fresh or self._spoilt):
            raise supervisor.not_recovered()
        self._spoilt = False
        self._log_before = supervisor.control.log_tail()
        return supervisor.is_fresh

    async def send(self, wave: Sequence[Request], patience: Patience) -> Answers:
        self._tokens_left -= sum(request.tokens for request in wave)
        if self._tokens_left < 0:
            raise stops.out_of_tokens()
        supervisor = self._supervisor
        supervisor.begin_trial()
        answers = await WaveSending(self.job, supervisor.http, wave, supervisor.count, self._on_ended).run(patience)
        records = [heard.record for heard in answers.heard]
        self._hung_up = any(record.outcome == "cancelled" for record in records)
        for record in records:
            if record.outcome == "client_error" or record.excuse == "quota":
                raise hunting.cannot_go_on(record.excuse, record.said)
        return answers._replace(heard=list(map(self._without_allowed_flaws, answers.heard)))

    def _without_allowed_flaws(self, heard: Heard) -> Heard:
        allows = self._supervisor.rules.allows_check
        return heard._replace(flaws={check: seen for check, seen in heard.flaws.items() if not allows(check)})

    def _on_failed_probe(self, heard: Heard) -> None:
        self._on_ended(heard)
        if is_server_fault(heard.record, self._supervisor.rules):
            self._failed_probes.append(heard)

    async def probe(self, patience_s: float) -> Remains:
        if self._hung_up:
            await anyio.sleep(_NOTICING_S)
        log = self._new_log()  # before the probe adds its own lines
        probe = await self._settled(patience_s)
        if probe.excuse in ("client", "quota"):
            raise hunting.cannot_go_on(probe.excuse, probe.message or "")
        if probe.state != "recovered":
            log = self._new_log()
        survived = tuple(self._failed_probes) if probe.state == "recovered" else ()
        self._failed_probes.clear()
        return remains_of(replace(probe.aftermath, log_tail=log))._replace(failed_probes=survived)

    async def learn_canaries(self, with_logprobs: bool, adapters: Sequence[str]) -> tuple[Canary, ...]:
        self._supervisor.begin_trial()
        self.job = await learn_canaries(self._session.contact(IfBroken.RECOVER), self.job, with_logprobs, adapters)
        return self.job.canaries

    async def _settled(self, patience_s: float) -> Probe:
        """One error may be the probe's own bad luck, and a queue that is full may drain."""
        supervisor = self._supervisor
        began = monotonic()
        solo = await supervisor.look(self.job, patience_s)
        if solo.state == "erroring" or (solo.state == "down" and solo.record.outcome != "unreachable"):
            solo = await supervisor.look(self.job, patience_s)
        if self._hung_up:
            solo = await self._after_backlog(solo, patience_s)
        while solo.state == "throttled" and not solo.record.excuse:
            if says_no_upstream(None, solo.record.said):  # a gateway has lost its server, so no queue will drain
                break
            limited = solo.record.status == httpx.codes.TOO_MANY_REQUESTS
            if monotonic() - began > (_RATE_LIMITED_S if limited else max(CLEAR_HANG_S, patience_s)):
                if limited:
                    raise stops.rate_limited(solo.record.said)
                break
            solo = await supervisor.look(self.job, patience_s)
        return await supervisor.describe(self.job, solo, in_full=not solo.ok)

    async def _after_backlog(self, solo: Solo, patience_s: float) -> Solo:
        """Work that was hung up on may go on, and fail whatever joins it. A dead engine refuses without delay."""
        began = monotonic()
        busy_s = max(_NOTICING_S, _BUSY_TTFTS * self.job.calibration.idle_ttft_s)
        refusals = 0
        while solo.state == "erroring" and refusals < _PROMPT_REFUSALS and monotonic() - began < patience_s:
            if solo.record.end_s - solo.record.start_s < busy_s:
                refusals += 1
                await anyio.sleep(_NOTICING_S)
            solo = await self._supervisor.look(self.job, patience_s)
        return solo

    def _new_log(self) -> list[str]:
        """An error that it logged earlier, and survived, must not pass for its last words."""
        log = self._supervisor.control.log_tail()
        anchor = self._log_before[-_ANCHOR_LINES:]
        ends = range(min(len(log), len(self._log_before)), len(anchor) - 1, -1)
        return log[next((end for end in ends if log[end - len(anchor) : end] == anchor), 0) :]


def remains_of(after: Aftermath) -> Remains:
    return Remains(after, _last_words(after.log_tail))


def _last_words(log: list[str]) -> str | None:
    """A front end often reports its engine's death after the engine has, in words that fit any cause."""
    said = list(fatal_lines(log))
    return next((line for line in said if is_particular(signature(line))), next(iter(said), None))

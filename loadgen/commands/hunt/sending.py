"""The real server, as a hunt sees it. Its requests are counted and not journalled, since a night has millions."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from time import monotonic

import anyio
import httpx
from msgspec.structs import replace

from loadgen.commands.hunt.describe import cannot_go_on, spoilt_for_good
from loadgen.commands.hunt.runner import CLEAR_HANG_S
from loadgen.commands.hunt.server import Answers, Remains, WaveTimeouts
from loadgen.error_text import is_specific, signature
from loadgen.load.engine import Engine
from loadgen.model.answers import Canary, Ended, Heard, LoadEvent, Sent
from loadgen.model.endpoint import Job
from loadgen.model.events import Hunted, Probe
from loadgen.model.failure import Aftermath
from loadgen.model.format import Metrics
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.model.trial import Phase, Trial
from loadgen.net.client import Http
from loadgen.protocols.faults import is_refusal, says_no_upstream
from loadgen.protocols.table import protocol_named
from loadgen.server.contact import IfBroken, rate_limited
from loadgen.server.preflight import learn_canaries
from loadgen.server.probe import ProbeResult
from loadgen.server.supervisor import out_of_restarts
from loadgen.session.executor import out_of_tokens
from loadgen.session.session import Session
from loadgen.store.flight import Flight
from loadgen.store.rules import Rules
from loadgen.store.state import Recorder
from loadgen.store.stats import Groups
from loadgen.verdict.server_log import fatal_lines
from loadgen.workload.recorded import Script

# Adds up what a hunt sends, and journals it now and then.


_MOST_LINES = 3000  # in one hunt, however long
_SHORTEST_S = 0.5  # between two, so that the live view keeps up


def is_server_fault(record: Record, rules: Rules) -> bool:
    """True if a hunt holds this failure against the server. A server may refuse or throttle a request."""
    return rules.counts(record) and record.outcome != "throttled" and not is_refusal(record)


class Counts:
    def __init__(self, recorder: Recorder, duration_s: float) -> None:
        self._recorder = recorder
        self._every_s = max(_SHORTEST_S, duration_s / _MOST_LINES)
        self._logged_s = 0.0
        self._news = Hunted(steered=recorder.state.hunt.steered)
        self._outcomes: Counter[str] = Counter()
        self._errors = Groups()

    def add(self, heard: Heard) -> None:
        """A request that the survey sent alone and saw refused is listed with its text, but is no failure."""
        record = heard.record
        state = self._recorder.state
        if state.hunt.survey or not is_refusal(record):
            self._outcomes[record.outcome] += 1
        if record.outcome == "ok":
            self._news.input_tokens += record.input_tokens or 0
            self._news.output_tokens += record.output_tokens or 0
            self._news.unusable += bool(state.rules.unusable(heard.flaws))
            self._news.served_s = record.end_s
        elif record.outcome != "cancelled":
            self._errors.add_error(record, is_server_fault(record, state.rules))
        if self._recorder.now() - self._logged_s > self._every_s:
            self.flush()

    def add_episode(self, pairs: list[tuple[str, str]], steered: Collection[str]) -> None:
        self._news.episodes += 1
        self._news.pairs = self._news.pairs + pairs
        self._news.steered = list(steered)

    def add_investigation(self, seconds: float) -> None:
        self._news.investigating_s += round(seconds, 3)

    def flush(self) -> None:
        self._news.outcomes = dict(self._outcomes)
        known = self._recorder.state.groups
        errors = self._errors.errors()
        self._news.errors = [group if known.needs_example(group) else replace(group, example=None) for group in errors]
        self._errors = Groups()
        self._logged_s = self._recorder.log(self._news).t
        self._news = Hunted(steered=self._news.steered)
        self._outcomes.clear()


# Send one wave, and give up on it when the server has fallen silent.


_EPISODE = Phase("episode", recorded=True)  # it is never stored
_LOOK_S = 0.1
# A record's error is data that signatures are made from, so it holds no figure.
SILENCES = {
    "timeout": "no answer for far longer than the work could take",
    "stalled": "the stream gave no token for far longer than the work could take",
}


class WaveSending:
    def __init__(
        self,
        job: Job,
        http: Http,
        requests: Sequence[Request],
        on_sent: Callable[[Request], None],
        on_ended: Callable[[Heard], None],
    ) -> None:
        self._on_ended = on_ended
        self._gives_finish_reason = protocol_named(job.dialect.api).gives_finish_reason
        self._requests = requests
        self._on_sent = on_sent
        self._flight = Flight()
        self._heard: dict[int, Heard] = {}
        self._event_at = monotonic()
        self._longest_silence_s = 0.0
        self._hung = False
        trial = Trial(phase=_EPISODE, requests=len(requests), max_in_flight=len(requests))
        script = Script(tuple(replace(request, waits=False) for request in requests))
        self._engine = Engine(job, http, script, trial, self._take)

    async def run(self, patience: WaveTimeouts) -> Answers:
        began = monotonic()
        async with anyio.create_task_group() as group:
            group.start_soon(self._watch, patience, began)
            await self._engine.run()
            group.cancel_scope.cancel()
        heard = [self._heard[place] for place in sorted(self._heard)]
        return Answers(heard, monotonic() - began, self._longest_silence_s)

    def _take(self, event: LoadEvent) -> None:
        if isinstance(event, Sent):
            self._flight.add(event)
            self._on_sent(event.request)
        elif isinstance(event, Ended):
            record = event.record
            self._flight.end(event)
            if self._hung and record.outcome == "cancelled":
                record.outcome = record.silent_outcome
                record.error = SILENCES[record.outcome]
            heard = Heard(self._requests[record.index], record, event.flaws, event.text)
            if record.outcome == "empty" and not self._gives_finish_reason:
                heard = _as_suspect(heard)
            self._heard[record.index] = heard
            self._on_ended(heard)
        else:
            return
        self._event_at = monotonic()

    async def _watch(self, patience: WaveTimeouts, began: float) -> None:
        """Silence is counted in looks, so that time for which this process was held up is not."""
        silent_s = 0.0
        while monotonic() - began < patience.total_s or silent_s:
            looked = monotonic()
            await anyio.sleep(_LOOK_S)
            waiting = [entry.seen.request for entry in self._flight.open.values()]
            if not waiting or max(self._event_at, self._engine.advanced_at()) > looked:
                silent_s = 0.0
                continue
            silent_s += _LOOK_S
            self._longest_silence_s = max(self._longest_silence_s, silent_s)
            if silent_s > patience.silence_s(waiting):
                self._hung = True
                break
        self._engine.abort()


def _as_suspect(heard: Heard) -> Heard:
    """Where answers have no finish reason, a model that says nothing cannot be told from a stream that is lost."""
    record = replace(heard.record, outcome="ok", error=None, check=None, headers=None)
    return heard._replace(record=record, flaws={"empty": heard.record.said})


# The real server, as a hunt sees it. Its requests are counted and not journalled, since a night has millions.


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
        spent = session.recorder.state.hunt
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
        return self._session.recorder.state.metrics

    def now(self) -> float:
        return self._session.recorder.now()

    def counts(self, record: Record) -> bool:
        return self._session.recorder.state.rules.counts(record)

    def spoil(self) -> None:
        self._spoilt = True

    async def ready(self, fresh: bool) -> bool:
        supervisor = self._supervisor
        if self._spoilt and not supervisor.may_restart:
            raise out_of_restarts() if supervisor.control.can_restart else spoilt_for_good()
        if not await supervisor.recover(self.job, fresh or self._spoilt):
            raise supervisor.not_recovered()
        self._spoilt = False
        self._log_before = supervisor.control.log_tail()
        return supervisor.is_fresh

    async def send(self, wave: Sequence[Request], patience: WaveTimeouts) -> Answers:
        self._tokens_left -= sum(request.tokens for request in wave)
        if self._tokens_left < 0:
            raise out_of_tokens()
        supervisor = self._supervisor
        supervisor.begin_trial()
        answers = await WaveSending(self.job, supervisor.http, wave, supervisor.count, self._on_ended).run(patience)
        records = [heard.record for heard in answers.heard]
        self._hung_up = any(record.outcome == "cancelled" for record in records)
        for record in records:
            if record.outcome == "client_error" or record.excuse == "quota":
                raise cannot_go_on(record.excuse, record.said)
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
            raise cannot_go_on(probe.excuse, probe.message or "")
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
                    raise rate_limited(solo.record.said)
                break
            solo = await supervisor.look(self.job, patience_s)
        return await supervisor.describe(self.job, solo, in_full=not solo.ok)

    async def _after_backlog(self, solo: ProbeResult, patience_s: float) -> ProbeResult:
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
    return next((line for line in said if is_specific(signature(line))), next(iter(said), None))

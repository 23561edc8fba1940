"""First contact: start the server if asked, wait for it, and get one minimal request through."""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from time import monotonic
from typing import NoReturn

import anyio
import httpx
from msgspec.structs import replace

from loadgen.errors import Inconclusive
from loadgen.model.events import Preflight, PreflightFailed, Probe
from loadgen.model.failure import Aftermath
from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import BODY, CONTROL, RULER, Request
from loadgen.net.client import Page
from loadgen.net.transport import ClientLimit
from loadgen.protocols.discovery import NOT_UP_YET, Discovery, NotReady, Unauthorized
from loadgen.protocols.faults import is_loading
from loadgen.protocols.table import RAW, protocol_named
from loadgen.report.progress import Progress
from loadgen.report.words import activity, refusals, stops
from loadgen.server.calibrate import CONTROL_TOKENS
from loadgen.server.discover import Quest, discover, health
from loadgen.server.lessons import with_longer_limit
from loadgen.server.mistakes import check_address, check_credentials, check_refusal, check_sample, check_start
from loadgen.server.probe import Solo
from loadgen.server.supervisor import Supervisor, poll_pause
from loadgen.server.usable import gives_usable_answers
from loadgen.settings.options import Settings
from loadgen.store.recorder import Recorder
from loadgen.verdict.last_words import last_words

_LOADING_S = 1200.0  # a server that says it is loading is believed for this long
_SQUATTER_S = 1  # to answer, for whatever holds the port already


class IfBroken(Enum):
    """What a server that fails even a minimal request means."""

    FAIL = auto()  # that is the result
    RESTART = auto()  # an earlier run may have broken it, so restart it once if possible, and then FAIL
    RECOVER = auto()  # this run continues or repeats another, so it is that run's doing and never a result


class _Knock(Page):
    connected = False

    def on_sent(self, at: float, reused: bool, resent: bool) -> None:
        self.connected = True


class ServerFailed(Exception):
    """Preflight found the server broken. `solo` is the request that showed it, if it ever started."""

    def __init__(self, job: Job, solo: Solo | None, aftermath: Aftermath, event: PreflightFailed) -> None:
        self.job = job
        self.solo = solo
        self.aftermath = aftermath
        self.event = event  # for the journal, unless a hunt looks into it


class Contact:
    def __init__(
        self, settings: Settings, supervisor: Supervisor, recorder: Recorder, progress: Progress, if_broken: IfBroken
    ) -> None:
        self.settings = settings
        self.supervisor = supervisor
        self.recorder = recorder
        self.progress = progress
        self._if_broken = if_broken
        self._since = monotonic()
        self._restarted = False
        self._started = False
        self._tried_again = False

    async def discover(self, job: Job, quest: Quest) -> Discovery:
        await self._start(job)
        while True:
            self.progress.doing(activity.LOOKING)
            try:
                return await discover(self.supervisor.http, quest)
            except ClientLimit as error:
                raise stops.client_limit(error) from None
            except Unauthorized as error:
                raise refusals.credentials(str(error)) from None
            except NotReady as error:
                if not await self._wait(job, str(error), answered=True):
                    raise self._never_ready(job, str(error)) from None
            except httpx.HTTPError as error:
                check_address(error, job.target.base)
                if not await self._wait(job, str(error), answered=False):
                    raise stops.unreachable(job.target.base, error, bool(self.settings.server_cmd)) from None

    async def control(self, job: Job, found: Discovery, quest: Quest, adapt: bool = True) -> tuple[Job, Solo]:
        """The job in a spelling that the server takes, and its answer."""
        while True:
            self.progress.doing(activity.CONTROLLING)
            solo = await self.send(job, partial(self.supervisor.prober.control, job, CONTROL_TOKENS))
            if solo.ok and await gives_usable_answers(self.supervisor, job, solo):
                return job, solo
            respelt = protocol_named(job.dialect.api).adapted(job.dialect, solo.record, named=bool(quest.api))
            if adapt and (respelt := with_longer_limit(job.dialect, solo) or respelt):
                job = job.speaking(respelt)
                continue
            check_refusal(solo.record, job, found)
            if job.dialect.api == RAW.name:  # its minimal request is the user's own
                check_sample(solo._replace(request=replace(solo.request, kind=BODY)))
            if not await self._may_mend(job, solo):
                await self._give_up(job, solo)

    async def send(self, job: Job, make: Callable[[], Request]) -> Solo:
        solo = await self.supervisor.alone(job, make)
        record = solo.record
        if solo.ok and solo.request.kind not in (CONTROL, RULER):
            self.supervisor.docket.note_idle(solo.heard)
        self.recorder.log(Preflight(record=record))
        check_credentials(record)
        if record.outcome == "client_error" or record.excuse not in (None, "too_long"):  # a length can be mended
            raise stops.preflight_excused(record)
        return solo

    async def fail(
        self, job: Job, reason: str, solo: Solo, depends_on: str | None = None, probe: Probe | None = None
    ) -> NoReturn:
        if probe:
            after = probe.aftermath
        elif reason == "control" and solo.state == "hung":  # a probe is the same request, and the same wait
            after = Aftermath(state="hung", health=await health(self.supervisor.http, job.dialect))
        else:
            after = (await self.supervisor.probe(job)).aftermath
        if not depends_on:
            depends_on = "chance" if after.state == "recovered" else "request"
        raise ServerFailed(job, solo, after, _failure(reason, solo.record, after, depends_on))

    async def _start(self, job: Job) -> None:
        if not self.settings.server_cmd or self._started:
            return
        if await self._port_is_held():
            raise refusals.port_taken(job.target.base)
        self.supervisor.control.start()
        self._started = True

    async def _port_is_held(self) -> bool:
        """Whatever keeps a connection holds the port, however slow it is. An idle port forwarder hangs up."""
        knock = _Knock()
        try:
            with anyio.move_on_after(_SQUATTER_S):
                await self.supervisor.http.send("/health", None, knock)
        except httpx.DecodingError:  # it speaks something else
            return True
        except (httpx.HTTPError, ClientLimit):
            return bool(knock.status)
        return bool(knock.status) or (knock.connected and not self.settings.proxy)

    async def _may_mend(self, job: Job, solo: Solo) -> bool:
        """Wait, or restart, where that could help. False where it cannot."""
        said = solo.record.said
        loading = is_loading(said) and not re.search("error|fail", said, re.I)
        starting = self._told_to_wait and (solo.state == "down" or solo.record.status in NOT_UP_YET)
        if (loading or starting) and await self._wait(job, said, answered=solo.state != "down"):
            return True
        if loading:
            raise self._never_ready(job, said)
        if self._if_broken is not IfBroken.FAIL and await self._restart():
            return True
        # Where the error is never a result, one that came by chance should not end the run.
        again = self._if_broken is IfBroken.RECOVER and solo.state == "erroring" and not self._tried_again
        self._tried_again = True
        return again

    async def _give_up(self, job: Job, solo: Solo) -> NoReturn:
        if solo.record.status == httpx.codes.TOO_MANY_REQUESTS:
            raise stops.rate_limited(solo.record.said)
        if self._if_broken is IfBroken.RECOVER:
            raise stops.still_broken(solo.record.said)
        await self.fail(job, "control", solo)

    @property
    def _told_to_wait(self) -> bool:
        return bool(self.settings.wait_ready or self.settings.server_cmd or self._restarted)

    async def _restart(self) -> bool:
        if self._restarted or not self.settings.restart_cmd or not self.supervisor.may_restart:
            return False
        await self.supervisor.restart()
        self._restarted = True
        self._since = monotonic()
        return True

    async def _wait(self, job: Job, said: str, answered: bool) -> bool:
        """Pause before another try. False when there should be none."""
        if self.supervisor.control.has_exited():
            await self._died_at_start(job)
        waited_s = monotonic() - self._since
        if waited_s >= self._patience(said, answered):
            return await self._restart()
        self.progress.doing(activity.waiting(self.recorder.redact(said)))
        await anyio.sleep(poll_pause(waited_s))
        return True

    def _patience(self, said: str, answered: bool) -> float:
        """A port that refuses is a mistyped one, unless something says that a server is on its way."""
        asked = self.settings.wait_ready
        if asked is None and answered and is_loading(said):
            return _LOADING_S
        if asked is not None and not self._restarted:
            return asked
        return self.supervisor.control.recovery_timeout if answered or self._told_to_wait else 0.0

    async def _died_at_start(self, job: Job) -> NoReturn:
        control = self.supervisor.control
        await control.check_command()
        after = Aftermath(state="down", server_exit=await control.its_exit(down=True), log_tail=control.log_tail())
        check_start(after.log_tail)
        death = stops.death_at_start(after.server_exit, last_words(after.log_tail))
        if self._if_broken is IfBroken.RECOVER:
            raise stops.cannot_start(death)
        now = self.recorder.now()
        record = Record(index=0, start_s=now, end_s=now, outcome="unreachable", error=death)
        raise ServerFailed(job, None, after, _failure("startup", record, after, None))

    def _never_ready(self, job: Job, said: str) -> Inconclusive:
        return stops.never_ready(job.target.base, monotonic() - self._since, said)


def _failure(reason: str, record: Record, after: Aftermath, depends_on: str | None) -> PreflightFailed:
    return PreflightFailed(
        reason=reason,
        record=record,
        depends_on=depends_on,
        state=str(after.state),
        message=after.message,
        health=after.health,
        server_exit=after.server_exit,
        log_tail=after.log_tail,
    )

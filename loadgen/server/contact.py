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

from loadgen.checks.table import BY_NAME, convict
from loadgen.config.options import Settings
from loadgen.errors import Inconclusive, StopReason, TooLong, Unfit, UsageError
from loadgen.load.measure import overshoot
from loadgen.model.endpoint import Calibration, Dialect, Job
from loadgen.model.events import Preflight, PreflightFailed, Probe
from loadgen.model.failure import Aftermath
from loadgen.model.record import Record
from loadgen.model.request import BODY, CONTROL, RULER, Request
from loadgen.net.client import Page
from loadgen.net.transport import ClientLimit
from loadgen.protocols.bodies import route
from loadgen.protocols.discovery import NOT_UP_YET, Discovery, NotReady, Unauthorized
from loadgen.protocols.faults import (
    is_internal,
    is_loading,
    is_too_long,
    is_unreadable,
    least_answer_in,
    limits_in,
    wants_longer_answer,
)
from loadgen.protocols.table import LISTED, RAW, protocol_named
from loadgen.server.discover import DiscoveryRequest, discover, health
from loadgen.server.probe import CONTROL_TOKENS, ProbeResult
from loadgen.server.supervisor import StatusLine, Supervisor, poll_pause, rate_limited
from loadgen.store.state import Recorder
from loadgen.text import one_line
from loadgen.units import show_duration
from loadgen.verdict.server_log import last_words

LOOKING = "looking for the server"
CONTROLLING = "sending a minimal request"

_SAID = 80

_SHORT = 120  # of a server's words, where they only show that the address is wrong
_LONG = 500  # where they are the explanation
_LIST = 300


# What a refusal in preflight teaches of the server's limits.


# A model that wants a longer answer and does not say how long gets this many times more, up to a limit.
_LIMIT_GROWTH = 4
_ROOM_TO_THINK = 64
_MOST_LEAST_LIMIT = 4096
_OVERSHOOTS = 2  # the next prompt may be further off than this one


def with_longer_limit(dialect: Dialect, refused: ProbeResult) -> Dialect | None:
    said = _refusal(refused)
    asked = refused.request.answer_tokens
    if not wants_longer_answer(said):
        return None
    named = least_answer_in(said) or 0
    if 0 < named < asked:  # so it is about something else
        return None
    if named == asked:  # "greater than"
        named += 1
    least = named if named > asked else max(_ROOM_TO_THINK, asked * _LIMIT_GROWTH)
    if not dialect.least_limit < least <= _MOST_LEAST_LIMIT:
        return None
    return replace(dialect, least_limit=least)


def with_named_limit(calibration: Calibration, refused: ProbeResult, window_stated: bool) -> Calibration | None:
    """A window that the user stated stands, and its refusal is theirs to mend."""
    said = _refusal(refused)
    window, prompt = limits_in(said)
    if window and window < calibration.window and not window_stated:
        return replace(calibration, window=window, window_known=True)
    if prompt and prompt < (calibration.max_prompt or calibration.window):
        return replace(calibration, max_prompt=prompt)
    if over := overshoot(refused.request, said, calibration):
        return replace(calibration, window_known=True, margin=calibration.margin + _OVERSHOOTS * over)
    return None


def _refusal(solo: ProbeResult) -> str:
    """Some servers answer 500 to what they cannot fit."""
    record = solo.record
    return record.said if record.outcome in ("rejected", "server_error") and not record.output_tokens else ""


# Tell the user's mistakes from the server's failures. No waiting would mend these.


_READ = 400  # characters of a refusal. Further on, it may quote the prompt.
_NO_MODEL = re.compile(
    r"unknown model|model.{0,200}(not exist|not found|is required)|invalid model|no such model", re.I
)
_MISSING_INPUT = re.compile("missing required input|expected .* inputs")
_PORT_IN_USE = re.compile(r"(address|port|socket).{0,60}in use|EADDRINUSE|couldn't bind", re.I)
_LACKS = re.compile(
    r"(not|n't|only) (be )?(support|enabled|allowed)|unsupported|requires? --|not a (multi-?modal|vision)"
    r"|missing data required|at most \d+ image|only user(, system)? and assistant roles",
    re.I,
)
_OF_IMAGES = re.compile(r"image|multi-?modal|\bvision|mmproj", re.I)
_OF_TOOLS = re.compile(r"\btools?(\b|_)|function.call|\broles?\b", re.I)
_HAS_IMAGES = re.compile(rb'"image(s|_url)?"')  # as any of the protocols spells it
_NO_ROUTE = (404, 405, 501, *range(300, 400))
_TOO_LARGE = 413


def check_address(error: httpx.HTTPError, base: str) -> None:
    said = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in said:
        raise untrusted(base, said)
    if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE", said):
        raise not_https(base)
    if isinstance(error, httpx.DecodingError):
        raise not_http(base)


def check_start(log: list[str]) -> None:
    """Of a server that exited at once. It may need more ports than the one that loadgen knows."""
    for line in log:
        if _PORT_IN_USE.search(line):
            raise could_not_listen(line)


def check_credentials(record: Record) -> None:
    """A 403 with an excuse is a quota, which says nothing against the key."""
    if record.status == 401 or (record.status == 403 and not record.excuse):
        raise credentials(record.said)


def check_refusal(record: Record, job: Job, found: Discovery) -> None:
    """Of a minimal request."""
    said = one_line(record.said, _READ)
    if record.outcome == "rejected":
        if _names_no_model(said, record.status, job.dialect.model, found.models):
            raise unknown_model(said, found.models)
        if _MISSING_INPUT.search(said):
            raise missing_inputs(said)
    if record.status in _NO_ROUTE or (record.outcome == "malformed" and not found.recognised):
        raise no_api(job.target.base + route(job.dialect, record.stream), record.status, said)


def check_sample(solo: ProbeResult) -> None:
    """Of a request of the workload, refused twice by a server that stays well."""
    record = solo.record
    said = one_line(record.said, _READ)
    if is_internal(said):
        return
    too_long = is_too_long(said) or record.status == _TOO_LARGE
    if record.outcome in ("rejected", "server_error") and not record.output_tokens and not too_long:
        _check_takes(solo.request, said)
    # Some servers answer 500 to what they cannot read or fit.
    misreported = record.outcome == "server_error" and not record.output_tokens and (too_long or is_unreadable(said))
    if record.outcome == "rejected" or misreported:
        raise refused_when_idle(solo.request, record.said, too_long)


def _check_takes(request: Request, said: str) -> None:
    """It must say that it lacks them. An error that only mentions them may be a crash in their code."""
    if not _LACKS.search(said):
        return
    body = request.body or b""
    if _OF_IMAGES.search(said) and _HAS_IMAGES.search(body):
        raise takes_no_images(request.kind, said)
    if _OF_TOOLS.search(said) and b'"tools"' in body:
        raise takes_no_tools(request.kind, said)


def _names_no_model(said: str, status: int | None, model: str | None, models: tuple[str, ...]) -> bool:
    unlisted = bool(models) and model not in models and status == 404
    return (unlisted or bool(_NO_MODEL.search(said))) and not is_loading(said)


# Tells a server whose every answer is empty or garbage from a model that gives such an answer now and then.


# Any model answers some of these, be it a base model or a chat model. A model may loop on one, but not on all.
_USABLE_PROMPTS = (
    "The capital of France is",
    "Name three colours.",
    "Once upon a time, there was a",
    "What is two plus three?",
    "The days of the week are Monday,",
    "Write one sentence about the sea.",
    "To make a cup of tea, first",
    "How many legs has a spider?",
    "Count from one to five: one,",
    "Say hello in Spanish.",
    "The opposite of hot is",
    "Why is the sky blue?",
)
_USABLE_TOKENS = 32
_REASONING_TOKENS = 1024
_FEWEST_UNUSABLE = 8  # unusable answers that fail the server. The other requests may have been refused.


async def gives_usable_answers(supervisor: Supervisor, job: Job, control: ProbeResult) -> bool:
    """True if `control` or any of a dozen ordinary prompts gets a usable answer. If not, `control` is marked failed."""
    check = supervisor.rules.unusable(control.result.flaws)
    if not check:
        return True
    unusable = 0
    # The last one has room for reasoning that the server neither shows nor counts.
    limits = [*[_USABLE_TOKENS] * (len(_USABLE_PROMPTS) - 1), min(_REASONING_TOKENS, job.calibration.window // 2)]
    for prompt, limit in zip(_USABLE_PROMPTS, limits, strict=True):
        request = replace(supervisor.prober.control(job, limit), messages=[{"role": "user", "content": prompt}])
        solo = await supervisor.alone(job, partial(replace, request))
        if solo.ok and not supervisor.rules.unusable(solo.result.flaws):
            return True
        unusable += solo.ok
    if unusable < _FEWEST_UNUSABLE:
        return True
    convict(control.record, BY_NAME[check], control.result.flaws[check])
    supervisor.probe_with(control.request, check)
    return False


# First contact: start the server if asked, wait for it, and get one minimal request through.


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

    def __init__(self, job: Job, solo: ProbeResult | None, aftermath: Aftermath, event: PreflightFailed) -> None:
        self.job = job
        self.solo = solo
        self.aftermath = aftermath
        self.event = event  # for the journal, unless a hunt looks into it


class Contact:
    def __init__(
        self, settings: Settings, supervisor: Supervisor, recorder: Recorder, progress: StatusLine, if_broken: IfBroken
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

    async def discover(self, job: Job, query: DiscoveryRequest) -> Discovery:
        await self._start(job)
        while True:
            self.progress.doing(LOOKING)
            try:
                return await discover(self.supervisor.http, query)
            except ClientLimit as error:
                raise client_limit(error) from None
            except Unauthorized as error:
                raise credentials(str(error)) from None
            except NotReady as error:
                if not await self._wait(job, str(error), answered=True):
                    raise self._never_ready(job, str(error)) from None
            except httpx.HTTPError as error:
                check_address(error, job.target.base)
                if not await self._wait(job, str(error), answered=False):
                    raise unreachable(job.target.base, error, bool(self.settings.server_cmd)) from None

    async def control(
        self, job: Job, found: Discovery, query: DiscoveryRequest, adapt: bool = True
    ) -> tuple[Job, ProbeResult]:
        """The job in a spelling that the server takes, and its answer."""
        while True:
            self.progress.doing(CONTROLLING)
            solo = await self.send(job, partial(self.supervisor.prober.control, job, CONTROL_TOKENS))
            if solo.ok and await gives_usable_answers(self.supervisor, job, solo):
                return job, solo
            respelt = protocol_named(job.dialect.api).adapted(job.dialect, solo.record, named=bool(query.api))
            if adapt and (respelt := with_longer_limit(job.dialect, solo) or respelt):
                job = job.speaking(respelt)
                continue
            check_refusal(solo.record, job, found)
            if job.dialect.api == RAW.name:  # its minimal request is the user's own
                check_sample(solo._replace(request=replace(solo.request, kind=BODY)))
            if not await self._may_mend(job, solo):
                await self._give_up(job, solo)

    async def send(self, job: Job, make: Callable[[], Request]) -> ProbeResult:
        solo = await self.supervisor.alone(job, make)
        record = solo.record
        if solo.ok and solo.request.kind not in (CONTROL, RULER):
            self.supervisor.check_history.note_idle(solo.result)
        self.recorder.log(Preflight(record=record))
        check_credentials(record)
        if record.outcome == "client_error" or record.excuse not in (None, "too_long"):  # a length can be mended
            raise preflight_excused(record)
        return solo

    async def fail(
        self, job: Job, reason: str, solo: ProbeResult, depends_on: str | None = None, probe: Probe | None = None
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
            raise port_taken(job.target.base)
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

    async def _may_mend(self, job: Job, solo: ProbeResult) -> bool:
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

    async def _give_up(self, job: Job, solo: ProbeResult) -> NoReturn:
        if solo.record.status == httpx.codes.TOO_MANY_REQUESTS:
            raise rate_limited(solo.record.said)
        if self._if_broken is IfBroken.RECOVER:
            raise still_broken(solo.record.said)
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
        self.progress.doing(waiting(self.recorder.redact(said)))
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
        death = death_at_start(after.server_exit, last_words(after.log_tail))
        if self._if_broken is IfBroken.RECOVER:
            raise cannot_start(death)
        now = self.recorder.now()
        record = Record(index=0, start_s=now, end_s=now, outcome="unreachable", error=death)
        raise ServerFailed(job, None, after, _failure("startup", record, after, None))

    def _never_ready(self, job: Job, said: str) -> Inconclusive:
        return never_ready(job.target.base, monotonic() - self._since, said)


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


def waiting(said: str) -> str:
    return f"waiting for the server ({one_line(said, _SAID)})"


def port_taken(base: str) -> UsageError:
    message = f"Something already answers at {base}, so --server-cmd would not be what is tested."
    return UsageError(message, "Stop it first, or use another port.")


def could_not_listen(said: str) -> UsageError:
    message = f"--server-cmd could not take its port: {one_line(said, _LONG)}"
    return UsageError(message, "Stop whatever holds it, or use another port.")


def untrusted(base: str, said: str) -> UsageError:
    return UsageError(f"The certificate of {base} is not trusted: {said}", "Pass --cacert FILE, or --insecure.")


def not_https(base: str) -> UsageError:
    if base.startswith("grpc"):
        return UsageError(f"{base} does not speak TLS.", "Use grpc:// instead.")
    return UsageError(f"{base} does not speak HTTPS.", "Use http:// instead.")


def not_http(base: str) -> UsageError:
    if base.startswith("grpc"):
        return UsageError(f"{base} does not speak gRPC.", "Use the gRPC port (Triton's is 8001), or try grpcs://.")
    hint = "If it is Triton's gRPC port, add --api triton-grpc. Otherwise use the HTTP port, or try https://."
    return UsageError(f"{base} does not speak HTTP/1.1.", hint)


def no_api(url: str, status: int | None, said: str) -> UsageError:
    return UsageError(
        f"No inference API answers at {url} (HTTP {status}: {one_line(said, _SHORT)}).",
        f"Check the port and the path, or name the protocol with --api {LISTED}.",
    )


def credentials(said: str) -> UsageError:
    hint = "Pass a valid key with --api-key or LOADGEN_API_KEY, or its header with -H."
    return UsageError(f"The server refused the credentials: {one_line(said)}", hint)


def unknown_model(said: str, models: tuple[str, ...]) -> UsageError:
    listed = f" It lists: {one_line(', '.join(models), _LIST)}." if models else ""
    return UsageError(f"The server does not know the model: {one_line(said, _LONG)}", f"Name one with --model.{listed}")


def missing_inputs(said: str) -> UsageError:
    return Unfit(f"The model needs more inputs: {one_line(said, _LONG)}", "Give each with --param NAME=VALUE.")


# The workload.


def refused_when_idle(request: Request, said: str, too_long: bool) -> UsageError:
    what = f"{request.kind}: {request.input_tokens:,} tokens in, {request.output_tokens or 'any number'} out"
    hint = "Check the fields that you added, with --param, a profile or --body."
    if too_long:
        hint = "Use shorter lengths, or state the real limit with --context-window."
    kind = TooLong if too_long else Unfit
    return kind(f"The server refuses this request even when idle ({what}): {one_line(said, _LONG)}", hint)


def takes_no_images(kind: str, said: str) -> UsageError:
    return Unfit(
        f"The server does not take the images of {kind}: {one_line(said, _LONG)}",
        "Serve a vision model (llama.cpp: --mmproj; vLLM: --limit-mm-per-prompt), or send fewer images or none.",
    )


def takes_no_tools(kind: str, said: str) -> UsageError:
    return Unfit(
        f"The server does not take the tools of {kind}: {one_line(said, _LONG)}",
        "Start it for tool calls (llama.cpp: --jinja; vLLM: --enable-auto-tool-choice and --tool-call-parser), "
        "or change the profile's tools and tool_choice.",
    )


def client_limit(error: Exception) -> Inconclusive:
    return Inconclusive(f"{error}.", "Check --proxy and the limit on open files.")


def unreachable(base: str, error: Exception, started_by_us: bool) -> Inconclusive:
    hint = "Check the host, the port and http:// or https://. If it is still starting, add --wait-ready 10m."
    if base.startswith("grpc"):
        hint = "Check that it is the gRPC port, and grpc:// or grpcs://. If it is still starting, add --wait-ready 10m."
    if started_by_us:
        hint = "Check that --server-cmd listens there, or raise --wait-ready. Its output is in server.log."
    return Inconclusive(f"Cannot reach {base}: {error}.", hint, StopReason.UNREACHABLE)


def never_ready(base: str, waited_s: float, said: str) -> Inconclusive:
    message = f"{base} was still not ready after {show_duration(waited_s)}: {said}"
    return Inconclusive(message, "Give it longer with --wait-ready.", StopReason.NEVER_READY)


def preflight_excused(record: Record) -> Inconclusive:
    reason = record.excuse or StopReason.CLIENT_ERROR
    return Inconclusive(f"Preflight could not finish: {record.error}", reason=reason)


def still_broken(said: str) -> Inconclusive:
    message = f"The server fails even a minimal request: {one_line(said)}"
    return Inconclusive(message, "Restart it, or pass --server-cmd or --restart-cmd.", StopReason.SERVER_NOT_RECOVERED)


def death_at_start(server_exit: str | None, last_words: str) -> str:
    if last_words:
        return f"the server {server_exit} at start-up: {last_words}"
    return f"the server {server_exit} at start-up"


def cannot_start(death: str) -> Inconclusive:
    return Inconclusive(f"Cannot go on: {death}", "Check --server-cmd.", StopReason.SERVER_NOT_RECOVERED)

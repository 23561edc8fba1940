"""First contact: start the server if asked, wait for it, and get one minimal request through."""

import re
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

import anyio
import httpx
import msgspec

from loadgen.errors import Inconclusive, UsageError
from loadgen.experiments.rig import Rig
from loadgen.model import Api, Dialect, Json, Record, Request
from loadgen.net.transport import ClientLimit
from loadgen.net.url import parse_url
from loadgen.protocols.encode import route
from loadgen.protocols.faults import is_loading
from loadgen.results.failure import fatal_line
from loadgen.results.incident import Seen
from loadgen.server.calibrate import CONTROL_TOKENS, other_spelling
from loadgen.server.discover import KEY_HINT, Discovery, NotReady, discover, health
from loadgen.server.probe import Solo
from loadgen.text import one_line
from loadgen.units import show_duration

_LOADING_S = 1200.0
_NO_MODEL = re.compile(
    r"unknown model|model.{0,200}(not exist|not found|is required)|invalid model|no such model", re.I
)


class ServerFailed(Exception):
    """Preflight found the server broken. The journal has the details."""


class Contact:
    """`mend`: this run continues or repeats another, so a broken server is that run's doing, not a finding."""

    def __init__(self, rig: Rig, api: Api | None, model: str | None, mend: bool = False) -> None:
        self.rig, self._mend = rig, mend
        self.address = parse_url(rig.settings.url)
        self._api, self._model = api, model
        self._since = monotonic()
        self._restarted = False

    async def discover(self) -> Discovery:
        rig = self.rig
        if rig.settings.server_cmd:
            if (await rig.http.try_fetch("/health", timeout=1)).status:
                raise UsageError(
                    f"Something already answers at {rig.job.target.base}, so --server-cmd would not be what is tested.",
                    "Stop it first, or use another port.",
                )
            rig.control.start()
        while True:
            rig.progress.doing("looking for the server")
            try:
                return await discover(rig.http, self.address, self._api, self._model)
            except ClientLimit as error:
                raise Inconclusive(f"{error}.", "Check --proxy and the limit on open files.") from None
            except (httpx.HTTPError, NotReady) as error:
                _check_address(error, rig.job.target.base)
                if not await self._wait(str(error), answered=isinstance(error, NotReady)):
                    raise self._never_ready(error) from None

    async def control(self, dialect: Dialect, models: tuple[str, ...], adapt: bool = True) -> Solo:
        rig = self.rig
        rig.job.dialect = dialect
        while True:
            rig.progress.doing("sending a minimal request")
            solo = await self.send(lambda: rig.prober.control(CONTROL_TOKENS))
            record = solo.record
            if solo.ok:
                return solo
            if adapt and other_spelling(dialect, record, api_chosen=bool(self._api)):
                continue
            self._check_usage(record, models)
            said = record.error or ""
            loading = is_loading(said) and not re.search("error|fail", said, re.I)
            waiting = loading or (self._told_to_wait and (solo.state == "down" or record.status in (502, 503, 504)))
            if waiting and await self._wait(said, answered=solo.state != "down"):
                continue
            if loading:
                raise self._never_ready(NotReady(said))
            if (self._mend or rig.settings.command == "replay") and await self._restart():
                continue
            if record.status == 429:
                raise Inconclusive(
                    f"Even one request is rate-limited: {one_line(said)}", "Wait, or use another key.", "quota"
                )
            if self._mend:
                hint = "Restart it, or pass --server-cmd or --restart-cmd."
                raise Inconclusive(
                    f"The server fails even a minimal request: {one_line(said)}", hint, "server_not_recovered"
                )
            await self.fail("control", solo)

    async def send(self, make: Callable[[], Request]) -> Solo:
        rig = self.rig
        solo = await rig.alone(lambda: rig.prober.send(make()))
        record = solo.record
        rig.log("preflight", record=msgspec.to_builtins(record))
        if record.status in (401, 403) and not (record.status == 403 and record.excuse):
            raise UsageError(f"The server refused the credentials: {one_line(record.error or '')}", KEY_HINT)
        if record.outcome == "client_error" or record.excuse:
            raise Inconclusive(f"Preflight could not finish: {record.error}", reason=record.excuse or "client_error")
        return solo

    async def fail(self, reason: str, solo: Solo, depends_on: str | None = None, probe: Json | None = None) -> NoReturn:
        rig = self.rig
        if not probe:
            probe = await rig.probe() if solo.state != "hung" or reason != "control" else {"state": "hung"}
            probe.setdefault("health", await health(rig.http, rig.job.dialect))
        found = {key: probe.get(key) for key in ("state", "message", "health", "server_exit", "log_tail")}
        depends_on = depends_on or ("chance" if probe["state"] == "recovered" else "request")
        rig.log(
            "preflight_failed", reason=reason, record=msgspec.to_builtins(solo.record), depends_on=depends_on, **found
        )
        rig.evidence.open(0, solo.record, [(Seen(solo.request, solo.record.start_s, solo.record), "failed")], True, 1)
        rig.evidence.end_trial(0, probe, 1, None)
        raise ServerFailed

    @property
    def _told_to_wait(self) -> bool:
        return bool(self.rig.settings.wait_ready or self.rig.settings.server_cmd or self._restarted)

    async def _restart(self) -> bool:
        rig = self.rig
        if self._restarted or not rig.settings.restart_cmd or not rig.may_restart:
            return False
        rig.progress.doing("restarting the server")
        rig.log("restart")
        await rig.control.restart()
        self._restarted, self._since, rig.fresh = True, monotonic(), True
        return True

    async def _wait(self, said: str, answered: bool) -> bool:
        """Pause before another try. False when there should be none."""
        rig = self.rig
        if rig.control.has_exited():
            await self._died_at_start()
        limit = rig.settings.wait_ready
        if limit is None and answered and is_loading(said):
            limit = _LOADING_S
        elif limit is None or self._restarted:
            limit = rig.control.recovery_timeout if answered or self._told_to_wait else 0.0
        if (waited := monotonic() - self._since) >= limit:
            return await self._restart()
        rig.progress.doing(f"waiting for the server ({one_line(rig.recorder.redact(said), 80)})")
        await anyio.sleep(min(2.0, max(0.05, waited / 10)))
        return True

    async def _died_at_start(self) -> NoReturn:
        rig = self.rig
        await rig.control.check_command()
        remains, now = await rig.control.remains(down=True), rig.recorder.now()
        said = fatal_line(remains["log_tail"]) or next(reversed(remains["log_tail"]), "")
        error = f"the server {remains['server_exit']} at start-up" + (f": {said}" if said else "")
        if self._mend:
            raise Inconclusive(f"Cannot go on: {error}", "Check --server-cmd.", "server_not_recovered")
        record = Record(index=0, start_s=now, end_s=now, outcome="unreachable", error=error)
        rig.log("preflight_failed", reason="startup", record=msgspec.to_builtins(record), state="down", **remains)
        raise ServerFailed

    def _never_ready(self, error: Exception) -> Inconclusive:
        base, waited = self.rig.job.target.base, monotonic() - self._since
        if isinstance(error, NotReady):
            message = f"{base} was still not ready after {show_duration(waited)}: {error}"
            return Inconclusive(message, "Give it longer with --wait-ready.", "never_ready")
        hint = "Check the host, the port and http:// or https://. If it is still starting, add --wait-ready 10m."
        if self.rig.settings.server_cmd:
            hint = "Check that --server-cmd listens there, or raise --wait-ready. Its output is in server.log."
        return Inconclusive(f"Cannot reach {base}: {error}.", hint, "unreachable")

    def _check_usage(self, record: Record, models: tuple[str, ...]) -> None:
        said, dialect = one_line(record.error or "", 400), self.rig.job.dialect
        refused = record.outcome == "rejected"
        unlisted = models and dialect.model not in models and record.status == 404
        if refused and (_NO_MODEL.search(said) or unlisted) and not is_loading(said):
            listed = f" It lists: {one_line(', '.join(models), 300)}." if models else ""
            raise UsageError(f"The server does not know the model: {said}", f"Name one with --model.{listed}")
        if refused and re.search("missing required input|expected .* inputs", said):
            raise UsageError(f"The model needs more inputs: {said}", "Give each with --param NAME=VALUE.")
        not_an_api = record.outcome == "malformed" and not models and dialect.api != "triton"
        if record.status in (404, 405, 501) or 300 <= (record.status or 0) < 400 or not_an_api:
            url = self.rig.job.target.base + route(dialect, record.stream)
            raise UsageError(
                f"No inference API answers at {url} (HTTP {record.status}: {one_line(said, 120)}).",
                "Check the port and the path, or name the protocol with --api chat, completions or triton.",
            )


def _check_address(error: Exception, base: str) -> None:
    """Mistakes that no waiting would mend."""
    if "CERTIFICATE_VERIFY_FAILED" in (said := str(error)):
        raise UsageError(f"The certificate of {base} is not trusted: {said}", "Pass --cacert FILE, or --insecure.")
    if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE", said):
        raise UsageError(f"{base} does not speak HTTPS.", "Use http:// instead.")
    if isinstance(error, httpx.DecodingError):
        raise UsageError(f"{base} does not speak HTTP/1.1.", "Use the HTTP port, not the gRPC one, or try https://.")

"""What goes on beside the load: the view, the summary on disk, the server's metrics, and notices."""

from base64 import b64encode
from contextlib import suppress
from time import monotonic

import anyio
import httpx
from msgspec.structs import replace

from loadgen.experiments.rig import Rig
from loadgen.net.client import Http
from loadgen.report.notify import notify
from loadgen.results import journal
from loadgen.results.judge import WORKERS_HINT, failure_is_certain
from loadgen.results.summary import summarize
from loadgen.server.metrics import Scraper

_SUMMARY_EVERY_S = 60.0


async def keep_view(rig: Rig) -> None:
    warned = False
    while True:
        rig.progress.refresh(rig.fold, rig.recorder.now(), len(rig.recorder.flight.open))
        rig.evidence.settle()
        if not warned and any(tally.busy_s >= 10 for tally in rig.fold.trials.values()):
            rig.progress.note(f"loadgen is using a whole core, so timings may be unreliable. {WORKERS_HINT}")
            warned = True
        await anyio.sleep(0.4)


async def keep_summary(rig: Rig) -> None:
    while True:
        await anyio.sleep(_SUMMARY_EVERY_S)
        with suppress(OSError):  # the journal reports a full disk
            journal.write_json(rig.fold.folder / journal.SUMMARY, summarize(rig.fold, running=True))


async def keep_budget(rig: Rig) -> None:
    if limit := rig.settings.max_duration:
        await anyio.sleep(limit - rig.recorder.now())
        rig.halt("max_duration", message="The time budget ran out before the end.", hint="Raise --max-duration.")


async def keep_metrics(rig: Rig) -> None:
    settings, target, path = rig.settings, rig.job.target, "/metrics"
    if settings.metrics_url:
        url = httpx.URL(settings.metrics_url)
        base = f"{url.scheme}://{url.netloc.decode()}"
        # The target's key goes to the target alone.
        headers = target.headers if f"{target.base}/".startswith(f"{base}/") else {}
        if url.userinfo:
            headers = {"authorization": "Basic " + b64encode(f"{url.username}:{url.password}".encode()).decode()}
        target = replace(target, base=base, query=url.query.decode(), headers=headers)
        path = path if url.path == "/" else url.path
    scraper = Scraper(Http(target), path, insist=bool(settings.metrics_url))
    every = min(5.0, max(0.25, (settings.duration or 200) / 200))
    await rig.loaded.wait()
    while True:
        memory = rig.control.process and rig.control.process.memory()
        # During an outage the probe is the only request.
        values = await scraper.scrape() if rig.state == "recovered" else {}
        if memory:
            values["process_memory_bytes"] = memory
        if values:
            rig.evidence.scrapes.append((rig.log("metrics", values=values)["t"], values))
        elif settings.metrics_url and not rig.fold.metrics and rig.state == "recovered":
            rig.warn("--metrics-url gave no metric that loadgen knows.")
        await anyio.sleep(every)


async def announce_failure(rig: Rig) -> None:
    """Post once, when the first failure is certain."""
    fold, looked = rig.fold, monotonic()
    rig.announced = bool(fold.trials and summarize(fold, running=True)["failure"])  # before a resume
    if not (url := rig.settings.notify) or rig.announced:
        return
    while True:
        await anyio.sleep(0.1)
        certain = fold.outages or any(failure_is_certain(tally, fold.rules) for tally in fold.trials.values())
        if certain or monotonic() - looked > (fold.windows.width if fold.windows else 5):
            looked, summary = monotonic(), summarize(fold, running=True)
            if summary["failure"]:
                with anyio.CancelScope(shield=True):
                    rig.announced = True
                    if problem := await notify(url, "first_failure", summary, rig.settings.proxy):
                        rig.warn(problem)
                return

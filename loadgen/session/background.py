"""The tasks that run beside the load: the live view, the summary on disk, the time budget and the server's metrics."""

from contextlib import suppress

import anyio
import httpx
from msgspec.structs import replace

from loadgen.errors import Inconclusive, StopReason
from loadgen.model.endpoint import Target
from loadgen.model.events import Scrape
from loadgen.model.format import Metrics
from loadgen.net.client import Http
from loadgen.report.reasons import WORKERS_HINT
from loadgen.report.summary import summarize
from loadgen.server.discover import basic_auth
from loadgen.server.metrics import Scraper
from loadgen.session.session import Session
from loadgen.store.folder import SUMMARY, write_json
from loadgen.store.trial import LONG_BUSY_S

CORE_FULL = f"loadgen is using a whole core, so timings may be unreliable. {WORKERS_HINT}"
NO_KNOWN_METRIC = "--metrics-url gave no metric that loadgen knows."


_REFRESH_S = 0.4  # lively enough, and a small share of the event loop
_SUMMARY_EVERY_S = 60.0
# A run is scraped about this many times, but never so often as to load the server, nor so seldom as to miss a rise.
_SCRAPES = 200
_SHORTEST_SCRAPE_S = 0.25
_LONGEST_SCRAPE_S = 5.0
_USUAL_SCRAPE_S = 1.0  # for a run of unknown length
_METRICS_PATH = "/metrics"


async def keep_view(session: Session) -> None:
    recorder = session.recorder
    warned = False
    while True:
        session.progress.refresh(recorder.state, session.command_report, recorder.now(), len(recorder.flight.open))
        session.incidents.settle()
        if not warned and any(trial_stats.busy_s >= LONG_BUSY_S for trial_stats in recorder.state.trials.values()):
            session.progress.note(CORE_FULL)
            warned = True
        await anyio.sleep(_REFRESH_S)


async def keep_summary(session: Session) -> None:
    state = session.recorder.state
    while True:
        await anyio.sleep(_SUMMARY_EVERY_S)
        with suppress(OSError):  # the journal reports a full disk
            write_json(state.folder / SUMMARY, summarize(state, session.command_report, running=True))


async def keep_budget(session: Session) -> None:
    if limit := session.settings.max_duration:
        await anyio.sleep(limit - session.recorder.now())
        session.halt.give_up(out_of_time())


async def keep_metrics(session: Session) -> None:
    settings = session.settings
    scraper = _scraper(session.job.target, settings.metrics_url)
    every_s = _USUAL_SCRAPE_S
    if settings.duration:
        every_s = min(_LONGEST_SCRAPE_S, max(_SHORTEST_SCRAPE_S, settings.duration / _SCRAPES))
    await session.loaded.wait()
    while True:
        if values := await _scrape(session, scraper):
            session.incidents.note_metrics(session.recorder.log(Scrape(values=values)))
        elif settings.metrics_url and session.supervisor.answers and not session.recorder.state.metrics:
            session.recorder.warn(NO_KNOWN_METRIC)
        await anyio.sleep(every_s)


async def _scrape(session: Session, scraper: Scraper) -> Metrics:
    memory = session.supervisor.control.memory()
    values: Metrics = {}
    if session.supervisor.answers:  # during an outage the probe is the only request
        values |= await scraper.scrape()
    if memory:
        values["process_memory_bytes"] = memory
    return values


def _scraper(target: Target, metrics_url: str | None) -> Scraper:
    if not metrics_url:
        return Scraper(Http(target), _METRICS_PATH, insist=False)
    url = httpx.URL(metrics_url)
    base = f"{url.scheme}://{url.netloc.decode()}"
    headers = {}
    if url.userinfo:
        headers = {"authorization": basic_auth(f"{url.username}:{url.password}")}
    elif f"{target.base}/".startswith(f"{base}/"):  # the target's key goes to the target alone
        headers = target.headers
    exporter = replace(target, base=base, query=url.query.decode(), headers=headers)
    return Scraper(Http(exporter), _METRICS_PATH if url.path == "/" else url.path, insist=True)


def out_of_time() -> Inconclusive:
    return Inconclusive("The time budget ran out before the end.", "Raise --max-duration.", StopReason.MAX_DURATION)

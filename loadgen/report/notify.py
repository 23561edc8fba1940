"""--notify: one JSON post that suits scripts, and the webhooks of Slack and Discord. Each ignores the others' keys."""

import html
import math
from typing import Literal, NamedTuple

import anyio
import httpx
import msgspec
from msgspec.structs import replace

from loadgen.model.endpoint import Target
from loadgen.model.events import Found, Suspected
from loadgen.model.format import Json
from loadgen.model.summary import Summary
from loadgen.net.client import tls_context
from loadgen.report.command import CommandReport
from loadgen.report.facts import coverage_facts, facts
from loadgen.report.hunt import FindingEntry, finding_entry, unconfirmed_entry
from loadgen.text import one_line

Occasion = Literal["first_failure", "finding", "end"]
PATIENCE_S = 8  # schedulers kill a job 10 s after SIGTERM, and the summary is still to be written
_KEYS = ("command", "verdict", "message", "first_failing_concurrency", "highest_passing_concurrency", "run_dir")
_RAMP_KEYS = ("axis", "first_failing_level", "highest_passing_level")
_FACTS = ("Capacity", "Error", "Outages", "Decay", "Stopped", "Covered")
_FACT_WIDTH = 300
_LINE_WIDTH = 600
_PAUSE_S = 0.5  # before another try, unless the hook names its own
_DISCORD_LENGTH = 2000  # it refuses a longer `content`
_FENCED = "```\n{}\n```"


class Problem(NamedTuple):
    text: str
    again_in_s: float | None = None  # None where the notice may have been taken, or never will be
    throttled: bool = False


NO_ANSWER = Problem(f"no answer in {PATIENCE_S}s")


def payload(occasion: Occasion, summary: Summary, command_report: CommandReport) -> Json:
    when = "first failure" if occasion == "first_failure" else summary.verdict
    shown = facts(summary, command_report, _FACT_WIDTH) + coverage_facts(summary)
    return _payload(occasion, when, summary, [f"{label}: {text}" for label, text in shown if label in _FACTS])


def finding_payload(found: Found, summary: Summary) -> Json:
    finding = found.finding
    entry = finding_entry(finding)
    about = replace(summary, message=entry.title, failure=replace(found.failure, incident=finding.folder))
    content = _payload("finding", f"finding {finding.id}", about, _details(entry))
    return content | {"finding": msgspec.to_builtins(finding)}


def unconfirmed_payload(suspected: Suspected, summary: Summary) -> Json:
    suspect = suspected.unconfirmed
    entry = unconfirmed_entry(suspect)
    about = replace(summary, message=entry.title, failure=replace(suspected.failure, incident=suspect.folder))
    return _payload("first_failure", "unconfirmed failure", about, _details(entry))


def _details(entry: FindingEntry) -> list[str]:
    said = [f"Error: {one_line(entry.said, _FACT_WIDTH)}"] if entry.said else []
    return entry.details + said


def _payload(occasion: Occasion, when: str, summary: Summary, details: list[str]) -> Json:
    opening = f"loadgen {summary.command} of {summary.url}, {when}: {summary.message}"
    chats = for_chats([opening, *details, f"Run: {summary.run_dir}"])
    failure = msgspec.to_builtins(summary.failure)
    if failure:
        del failure["log_tail"]
    keys = {key: getattr(summary, key) for key in _KEYS}
    if summary.axis:
        keys |= {key: getattr(summary, key) for key in _RAMP_KEYS}
    return {**chats, "event": occasion, "failure": failure, **keys}


def for_chats(lines: list[str]) -> Json:
    text = "\n".join(one_line(line, _LINE_WIDTH) for line in lines)
    return _for_slack(text) | _for_discord(text)


def _for_slack(text: str) -> Json:
    """It reads <!channel> and <url|text> as markup."""
    return {"text": html.escape(text, quote=False), "mrkdwn": False}


def _for_discord(text: str) -> Json:
    """Its Markdown cannot be switched off, but a code block shows text as it is, and makes no link."""
    text = text.replace("`", "`\N{ZERO WIDTH SPACE}")  # so that none can close the block
    room = _DISCORD_LENGTH - len(_FENCED.format(""))
    # Cut in UTF-16, where an emoji is two, so that it fits however Discord counts.
    text = text.encode("utf-16-le")[: 2 * room].decode("utf-16-le", errors="ignore")
    return {"content": _FENCED.format(text), "allowed_mentions": {"parse": []}}


async def post(url: str, content: Json, proxy: str | None) -> Problem | None:
    """What went wrong, if anything. A notice that cannot be sent never fails a run."""
    with anyio.move_on_after(PATIENCE_S) as patience:
        trust = await anyio.to_thread.run_sync(tls_context, Target(base=url))  # reading the store takes 50 ms
        async with httpx.AsyncClient(trust_env=False, proxy=proxy, verify=trust) as client:
            problem = await _try(client, url, content)
            if not problem or problem.again_in_s is None:
                return problem
            if anyio.current_time() + problem.again_in_s >= patience.deadline:
                return problem
            await anyio.sleep(problem.again_in_s)
            return await _try(client, url, content)
    return NO_ANSWER


async def _try(client: httpx.AsyncClient, url: str, content: Json) -> Problem | None:
    try:
        async with client.stream("POST", url, json=content) as response:
            if response.is_success:
                return None
            text = f"HTTP {response.status_code}"
            if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                return Problem(text, _retry_after(response), throttled=True)
            return Problem(text, _PAUSE_S if response.is_server_error else None)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return Problem(type(error).__name__, _PAUSE_S if isinstance(error, httpx.ConnectError) else None)


def _retry_after(response: httpx.Response) -> float:
    """Slack and Discord both give seconds."""
    try:
        seconds = float(response.headers.get("retry-after", ""))
    except ValueError:
        return _PAUSE_S
    return seconds if 0 <= seconds < math.inf else _PAUSE_S

"""Renders a document as a notification, and posts it.

One JSON body suits scripts and the webhooks of Slack and Discord, because each ignores the keys of the others.
"""

import html
import math
from typing import Literal, NamedTuple

import anyio
import httpx

from loadgen.model.endpoint import Target
from loadgen.model.format import Json
from loadgen.net.client import tls_context
from loadgen.report.document import Card, Document
from loadgen.text import one_line

Event = Literal["first_failure", "finding", "end"]
TIMEOUT_S = 8  # schedulers kill a job 10 s after SIGTERM, and the summary is still to be written
_MOST_FACTS = 6
_FACT_WIDTH = 300
_LINE_WIDTH = 600
_PAUSE_S = 0.5  # before another try, unless the webhook names its own
_DISCORD_LENGTH = 2000  # Discord refuses a longer `content`
_FENCED = "```\n{}\n```"


class Problem(NamedTuple):
    """Why a post failed."""

    text: str
    again_in_s: float | None = None  # None if the post may have arrived, or if it never will
    throttled: bool = False

    def warning(self, notice: Json) -> str:
        return f"--notify could not post the {notice['event'].replace('_', ' ')} notice: {self.text}."


NO_ANSWER = Problem(f"no answer in {TIMEOUT_S}s")


def as_notice(document: Document, event: Event, card: Card | None = None) -> Json:
    """Return the body to post. With a card, the text is about that one failure."""
    if card:
        news = f"{card.name.lower()}: {card.title}"
        details = [*card.lines, f"Error: {one_line(card.error, _FACT_WIDTH)}" if card.error else ""]
    else:
        news = f"{'first failure' if event == 'first_failure' else document.verdict}: {document.headline}"
        facts = [fact for fact in document.brief_facts() if fact.in_notice][:_MOST_FACTS]
        details = [": ".join(filter(None, (fact.label, one_line(fact.text, _FACT_WIDTH)))) for fact in facts]
    lines = [f"loadgen {document.command} of {document.url}, {news}", *details, f"Run: {document.folder}"]
    text = "\n".join(one_line(line, _LINE_WIDTH) for line in lines if line)
    return _for_slack(text) | _for_discord(text) | {"event": event} | document.notice_keys


def _for_slack(text: str) -> Json:
    """Escape the text, because Slack reads <!channel> and <url|text> as markup."""
    return {"text": html.escape(text, quote=False), "mrkdwn": False}


def _for_discord(text: str) -> Json:
    """Put the text in a code block, because Discord's Markdown cannot be switched off."""
    text = text.replace("`", "`\N{ZERO WIDTH SPACE}")  # so that none can close the block
    room = _DISCORD_LENGTH - len(_FENCED.format(""))
    # Cut in UTF-16, where an emoji is two, so that it fits however Discord counts.
    text = text.encode("utf-16-le")[: 2 * room].decode("utf-16-le", errors="ignore")
    return {"content": _FENCED.format(text), "allowed_mentions": {"parse": []}}


async def post(url: str, content: Json, proxy: str | None) -> Problem | None:
    """Post a notice, with one retry. Return what went wrong, because a lost notice must not fail a run."""
    with anyio.move_on_after(TIMEOUT_S) as timeout:
        trust = await anyio.to_thread.run_sync(tls_context, Target(base=url))  # reading the certificates takes 50 ms
        async with httpx.AsyncClient(trust_env=False, proxy=proxy, verify=trust) as client:
            problem = await _try(client, url, content)
            if not problem or problem.again_in_s is None:
                return problem
            if anyio.current_time() + problem.again_in_s >= timeout.deadline:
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
    """Read Retry-After as seconds, which is what Slack and Discord both send."""
    try:
        seconds = float(response.headers.get("retry-after", ""))
    except ValueError:
        return _PAUSE_S
    return seconds if 0 <= seconds < math.inf else _PAUSE_S

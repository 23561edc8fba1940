"""--notify: a JSON post that Slack's incoming webhooks also take."""

import html
from typing import Literal

import anyio
import httpx
import msgspec

from loadgen.model.endpoint import Target
from loadgen.model.format import Json
from loadgen.model.summary import Summary
from loadgen.net.client import tls_context
from loadgen.report.facts import facts
from loadgen.report.stories.story import Story
from loadgen.text import one_line

Occasion = Literal["first_failure", "end"]
_KEYS = ("command", "verdict", "message", "first_failing_concurrency", "highest_passing_concurrency", "run_dir")
_FACTS = ("Error", "Outages", "Decay")
_FACT_WIDTH = 300
_LINE_WIDTH = 600
_PATIENCE_S = 8  # schedulers kill a job 10 s after SIGTERM, and the summary is still to be written
_PAUSES_S = (0.0, 0.5)  # before each try


def payload(occasion: Occasion, summary: Summary, story: Story) -> Json:
    when = "first failure" if occasion == "first_failure" else summary.verdict
    lines = [f"loadgen {summary.command} of {summary.url}, {when}: {summary.message}"]
    lines += [f"{label}: {text}" for label, text in facts(summary, story, _FACT_WIDTH) if label in _FACTS]
    lines.append(f"Run: {summary.run_dir}")
    # Slack reads <!channel> and <url|text> as markup.
    text = "\n".join(html.escape(one_line(line, _LINE_WIDTH), quote=False) for line in lines)
    failure = msgspec.to_builtins(summary.failure)
    if failure:
        del failure["log_tail"]
    keys = {key: getattr(summary, key) for key in _KEYS}
    return {"text": text, "mrkdwn": False, "event": occasion, "failure": failure, **keys}


async def post(url: str, content: Json, proxy: str | None) -> str | None:
    """What went wrong, if anything. A notice that cannot be sent never fails a run."""
    problem: str | None = f"no answer in {_PATIENCE_S}s"
    with anyio.move_on_after(_PATIENCE_S):
        trust = await anyio.to_thread.run_sync(tls_context, Target(base=url))  # reading the store takes 50 ms
        async with httpx.AsyncClient(trust_env=False, proxy=proxy, verify=trust) as client:
            for pause_s in _PAUSES_S:
                await anyio.sleep(pause_s)
                problem, again = await _try(client, url, content)
                if not again:
                    break
    return problem


async def _try(client: httpx.AsyncClient, url: str, content: Json) -> tuple[str | None, bool]:
    """The problem, and whether to try again: only where the notice cannot have been taken."""
    try:
        async with client.stream("POST", url, json=content) as response:
            if response.is_success:
                return None, False
            return f"HTTP {response.status_code}", response.is_server_error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return type(error).__name__, isinstance(error, httpx.ConnectError)

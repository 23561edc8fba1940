"""--notify: a JSON post that Slack's incoming webhooks also take."""

import html

import anyio
import httpx

from loadgen.model import Json, Target
from loadgen.net.client import tls_context
from loadgen.report.tables import facts
from loadgen.text import one_line

_KEYS = ("command", "verdict", "message", "first_failing_concurrency", "highest_passing_concurrency", "run_dir")


def payload(event: str, summary: Json) -> Json:
    when = "first failure" if event == "first_failure" else summary["verdict"]
    lines = [f"loadgen {summary['command']} of {summary['url']}, {when}: {summary['message']}"]
    lines += [f"{label}: {text}" for label, text in facts(summary, 300) if label in ("Error", "Outages", "Decay")]
    # Slack reads <!channel> and <url|text> as markup.
    text = "\n".join(html.escape(one_line(line, 600), quote=False) for line in [*lines, f"Run: {summary['run_dir']}"])
    failure = summary["failure"] and {key: value for key, value in summary["failure"].items() if key != "log_tail"}
    return {"text": text, "mrkdwn": False, "event": event, "failure": failure, **{key: summary[key] for key in _KEYS}}


async def notify(url: str, event: str, summary: Json, proxy: str | None) -> str | None:
    """What went wrong, if anything. A notice that cannot be sent never fails a run."""
    problem = "no answer in 8s"
    with anyio.move_on_after(8):
        trust = await anyio.to_thread.run_sync(tls_context, Target(base=url))  # reading the store takes 50 ms
        async with httpx.AsyncClient(trust_env=False, proxy=proxy, verify=trust) as client:
            for pause in (0.0, 0.5):
                await anyio.sleep(pause)
                try:
                    async with client.stream("POST", url, json=payload(event, summary)) as response:
                        if response.is_success:
                            return None
                        problem = f"HTTP {response.status_code}"
                        if response.status_code < 500:
                            break
                except (httpx.HTTPError, httpx.InvalidURL) as error:
                    problem = type(error).__name__
                    if not isinstance(error, httpx.ConnectError):  # it may have arrived
                        break
    return f"--notify could not post the {event.replace('_', ' ')} notice: {problem}."

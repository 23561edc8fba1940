"""issue.md: the bug report."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from loadgen.model.endpoint import Job
from loadgen.protocols.bodies import holds_user_text
from loadgen.report.reasons import AFTER
from loadgen.repro.calls import Call, Calls, Filler, Loop, Opening, Step, Text
from loadgen.repro.case import Reproducer, at_the_failure, script_command
from loadgen.repro.literals import template
from loadgen.store.state import RunState
from loadgen.text import clip
from loadgen.units import plural, show_duration
from loadgen.version import __version__
from loadgen.workload.prompts import FILLER

_TITLE_WIDTH = 100
_MOST_SHOWN = 6  # requests
_TEXT_SHOWN = 400  # characters of one string
_MEMBERS_SHOWN = 12  # of one list
_EXPECTED = {
    "crosstalk": "Each answer holds only what its own request led to.",
    "empty": "The answer has text, as it has when the request is sent alone to a fresh server.",
    "garbage": "The answer is ordinary text, as it is when the request is sent alone to a fresh server.",
    "choices": "The answer has as many choices as `n` asks for.",
    "schema": "The answer follows its schema.",
    "logprobs": "Each token has a logprob that is a number.",
    "stop": "The answer ends at its stop string.",
    "drift": "The answer, greedy or an embedding, is the one that the request gets alone on a fresh server.",
    "vectors": "Each input gets one vector of numbers.",
    "usage": "The token counts agree with the request and its answer.",
}


class Shown(NamedTuple):
    caption: str
    body: str


class Sent(NamedTuple):
    calls: Calls
    steps: list[Step]
    scripts: list[str]  # the names of those that were written


def issue(state: RunState, job: Job, reproducer: Reproducer, sent: Sent, seen: Collection[str]) -> str:
    failure = reproducer.failure
    calls, steps, scripts = sent
    shown = _shown(steps, calls.route, reproducer)
    return template("issue.md.j2").render(
        title=clip(reproducer.title or failure.server_said or failure.message or "Failure under load", _TITLE_WIDTH),
        reproducer=reproducer,
        dialect=job.dialect,
        failure=failure,
        server_cmd=state.asked.server_cmd,
        order=_order(reproducer),
        requests=shown[:_MOST_SHOWN],
        holds_user_text=any(map(holds_user_text, reproducer.case)),
        more=max(0, len(shown) - _MOST_SHOWN),
        expected=_EXPECTED.get(reproducer.sought.check or "", _usually_expected(calls)),
        after=AFTER.get(failure.server_after or ""),
        log=at_the_failure(reproducer.log, failure),
        commands=[_command(script, state) for script in scripts],
        scripts=scripts,
        seen=seen,
        version=__version__,
    )


def _command(script: str, state: RunState) -> str:
    return script_command(script, state.run).replace("python repro.sh", "sh repro.sh", 1)


def _usually_expected(calls: Calls) -> str:
    which = "that its client waits for " if calls.extras & {"hang_up_s", "hang_up_tokens"} else ""
    return f"Each request {which}gets a complete answer, and the server goes on serving."


def _order(reproducer: Reproducer) -> str:
    waves = reproducer.waves
    requests = plural(len(reproducer.case), "request")
    if len(reproducer.case) == 1:
        return "One request."
    if len(waves) == len(reproducer.case):
        return f"{requests}, each sent when the one before it has ended."
    if len(waves) > 1:
        sizes = ", ".join(str(len(wave)) for wave in waves[:_MOST_SHOWN]) + (", …" if waves[_MOST_SHOWN:] else "")
        return f"{requests} in {len(waves):,} waves (of {sizes}). A wave is sent together, once the last has ended."
    if reproducer.ceiling:
        return f"{requests}, with at most {reproducer.ceiling} in flight."
    return f"{requests}, sent {'at these times' if any(request.at for request in waves[0]) else 'together'}."


def _shown(steps: list[Step], route: str, reproducer: Reproducer) -> list[Shown]:
    """Each different request once, in the order in which it is first sent."""
    counts: Counter[Shown] = Counter()
    for call, times in _each(steps, 1):
        counts[Shown(_caption(call, route, reproducer), _as_json(call.body))] += times
    return [Shown(f"{caption}, {n:,} times" if n > 1 else caption, body) for (caption, body), n in counts.items()]


def _each(steps: list[Step], times: int) -> Iterator[tuple[Call, int]]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _each(step.steps, times * step.rounds)
        elif isinstance(step, Call):
            yield step, times


def _caption(call: Call, usual_route: str, reproducer: Reproducer) -> str:
    extras = call.extras
    parts = [f"POST {extras.get('route', usual_route)}"]
    if "at" in extras:
        parts.append(f"after {show_duration(extras['at'])}")
    if "hang_up_s" in extras:
        parts.append(f"hanging up after {show_duration(extras['hang_up_s'])}")
    if "hang_up_tokens" in extras:
        parts.append(f"hanging up after {plural(extras['hang_up_tokens'], 'token')}")
    if "pause_s" in extras:
        parts.append(f"reading nothing for {show_duration(extras['pause_s'])} once the answer has begun")
    if "watch" in extras and reproducer.witness is not None:
        parts.append("whose answer goes wrong")
    return ", ".join(parts)


def _as_json(body: dict[str, Any]) -> str:
    """A field a line."""
    fields = (f"  {json.dumps(name)}: {json.dumps(_short(value), ensure_ascii=False)}" for name, value in body.items())
    return "{\n" + ",\n".join(fields) + "\n}"


def _short(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _short(item) for key, item in value.items()}
    if isinstance(value, list):
        more = [f"<{len(value) - _MEMBERS_SHOWN:,} more>"] if len(value) > _MEMBERS_SHOWN else []
        return [*map(_short, value[:_MEMBERS_SHOWN]), *more]
    return "".join(map(_part, value.parts)) if isinstance(value, Text) else value


def _part(part: str | Filler | Opening) -> str:
    if isinstance(part, Filler):
        return f"<'{FILLER}' {part.words:,} times>"
    if isinstance(part, Opening):
        return f"<4 words, shared ({part.shared})>" if part.shared else "<4 words of its own>"
    if len(part) > _TEXT_SHOWN:
        return f"{part[:_TEXT_SHOWN]}<{len(part) - _TEXT_SHOWN:,} more characters>"
    return part

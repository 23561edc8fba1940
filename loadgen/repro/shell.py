"""repro.sh, for the failures that curl can show as they are."""

import json
import re
import shlex
from functools import partial
from typing import Any

from loadgen.model.endpoint import Job
from loadgen.model.request import Request
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.table import protocol_named
from loadgen.repro.calls import Call, Calls, Filler, Loop, NewWave, Opening, Step, Text, as_written, loops_in
from loadgen.repro.case import Reproducer
from loadgen.repro.literals import template
from loadgen.repro.python import access_of, is_overdue, wait_s
from loadgen.text import printable

_SPAWN_S = 0.005  # from one curl to the next
_WIDEST = 64  # processes at once
_INDENT = "    "
_NOT_ASCII = re.compile(r"[^ -~]")

Piece = str | Filler | Opening
_dumps = partial(json.dumps, ensure_ascii=False)


def shell_script(job: Job, reproducer: Reproducer, calls: Calls, steps: list[Step]) -> str | None:
    """None where it could not be faithful."""
    if not (_can_judge(reproducer) and _can_send(job, reproducer, calls, steps)):
        return None
    access = access_of(job)
    sent = steps[1:] if steps[0] == NewWave() else steps  # at first, none is running
    lines = _commands(sent, protocol_named(job.dialect.api), reproducer.has_raw_utf8, "")
    return template("repro.sh.j2").render(
        commands=lines,
        fills=any("$(the " in line for line in lines),
        openings=any("$(opening " in line for line in lines),
        route=calls.route,
        probe_route=calls.probe.extras.get("route"),
        probe=_word(pieces_of(as_written(calls.probe).body), reproducer.has_raw_utf8),
        sought=reproducer.sought,
        errors="|".join(reproducer.sought.errors),
        attempts=reproducer.attempts,
        wait_s=round(_whole_answer_s(job, reproducer), 1),
        patience_s=round(reproducer.patience_s, 1),
        prefix=bool(job.target.base.partition("//")[2].partition("/")[2]),
        known_path=access.known_path,
        headers=access.has_secrets,
        own_headers=[f"{name}: {value}" for name, value in access.own_headers.items()],
        key_headers=access.key_headers,
        insecure=job.target.insecure,
    )


def _can_judge(reproducer: Reproducer) -> bool:
    """It reads no JSON, and its patterns cannot tell an error in another script from its escapes."""
    sought = reproducer.sought
    return not sought.flaw and (reproducer.failure.message or "").isascii()


def _can_send(job: Job, reproducer: Reproducer, calls: Calls, steps: list[Step]) -> bool:
    target = job.target
    if target.proxy or target.query or target.headers.get("authorization", "").startswith("Basic "):
        return False  # other users can read curl's command line
    if reproducer.ceiling or "pause_s" in calls.extras or any(loop.shared for loop in loops_in(steps)):
        return False
    looped = (step for loop in loops_in(steps) for step in loop.steps if isinstance(step, Call))
    if any(pieces_of(call.body).count(Opening()) > 1 for call in looped):
        return False
    return all(_overlaps(wave, job) for wave in reproducer.waves)


def _overlaps(wave: list[Request], job: Job) -> bool:
    """Whether the last curl has started before the quickest answer could end."""
    quickest_s = min(_idle_s(request, job) for request in wave)
    return len(wave) == 1 or (len(wave) <= _WIDEST and len(wave) * _SPAWN_S <= quickest_s)


def _idle_s(request: Request, job: Job) -> float:
    tokens = request.answer_tokens if request.hang_up_tokens is None else request.hang_up_tokens
    return job.calibration.idle_ttft_s + tokens * job.calibration.idle_tpot_s


def _whole_answer_s(job: Job, reproducer: Reproducer) -> float:
    """curl can only limit the whole. So a hang is the wait, beyond twice a wave's idle times added up."""
    if "hang" not in reproducer.sought.families or is_overdue(reproducer):
        return job.timeouts.total
    silence_s = job.timeouts.stall if reproducer.failure.outcome == "stalled" else wait_s(job, reproducer)
    return silence_s + 2 * max(sum(_idle_s(request, job) for request in wave) for wave in reproducer.waves)


def _commands(steps: list[Step], protocol: Protocol, raw_utf8: bool, indent: str) -> list[str]:
    lines = []
    for step in steps:
        if isinstance(step, NewWave):
            lines.append(f"{indent}wait")
        elif isinstance(step, Loop):
            inner = _commands(step.steps, protocol, raw_utf8, indent + _INDENT)
            lines += [f"{indent}for _ in $(seq {step.rounds}); do", *inner, f"{indent}done"]
        else:
            if Opening() in pieces_of(step.body):
                lines.append(f"{indent}n=$((n + 1))")
            lines.append(indent + _command(step, protocol, raw_utf8))
    return lines


def _command(call: Call, protocol: Protocol, raw_utf8: bool) -> str:
    extras = call.extras
    command = f"post {_word(pieces_of(call.body), raw_utf8)}"
    if "route" in extras:
        command = f"ROUTE={shlex.quote(extras['route'])} {command}"
    if "hang_up_s" in extras:  # to curl, 0 is no limit
        command += f" --max-time {max(extras['hang_up_s'], _SPAWN_S):g} >/dev/null"
    elif "hang_up_tokens" in extras:
        events = protocol.opening_events + extras["hang_up_tokens"] + 1
        command += f" | head -n {protocol.event_lines * events} >/dev/null"
    else:
        command += " | problem"
    return f"sleep {extras['at']:g} && {command} &" if "at" in extras else f"{command} &"


def pieces_of(body: Any) -> list[Piece]:
    """Its JSON, in which filler and made-up openings stand as they are."""
    joined: list[Piece] = []
    for piece in _json(body):
        if isinstance(piece, str) and joined and isinstance(joined[-1], str):
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined


def _json(value: Any) -> list[Piece]:
    if isinstance(value, Text):
        return ['"', *(_dumps(part)[1:-1] if isinstance(part, str) else part for part in value.parts), '"']
    if isinstance(value, dict):
        return ["{", *_separated([[f"{_dumps(key)}: ", *_json(item)] for key, item in value.items()]), "}"]
    if isinstance(value, list):
        return ["[", *_separated([_json(item) for item in value]), "]"]
    return [_dumps(value)]


def _separated(members: list[list[Piece]]) -> list[Piece]:
    return [piece for member in members for piece in (", ", *member)][1:]


def _word(pieces: list[Piece], raw_utf8: bool) -> str:
    """One word for the shell, in which only loadgen's own parts are expanded."""

    def spelt(found: re.Match[str]) -> str:
        character = found[0]
        is_kept = raw_utf8 and printable(character) == character
        return character if is_kept else json.dumps(character).strip('"')

    return _NOT_ASCII.sub(spelt, "".join(map(_quoted, pieces)))


def _quoted(piece: Piece) -> str:
    if isinstance(piece, Filler):
        return f'"$(the {piece.words})"'
    return '"$(opening $n)"' if isinstance(piece, Opening) else shlex.quote(piece)

"""What shrink hands over: repro.py and issue.md."""

import json
import math
import re
import shlex
import textwrap
from collections import defaultdict
from functools import cache
from typing import TYPE_CHECKING, Any

from loadgen.model import Job, Json, Request
from loadgen.protocols.encode import encode, hang_up_delay, route
from loadgen.report.exports import escaped, fenced
from loadgen.results.explain import AFTER
from loadgen.results.fold import Fold
from loadgen.results.incident import scrub_body
from loadgen.results.journal import write_atomically
from loadgen.results.signatures import MASK, signature
from loadgen.text import clip
from loadgen.version import __version__

if TYPE_CHECKING:
    import jinja2

_TEXT_KEYS = ("messages", "content", "prompt", "text_input")
_FILLED = re.compile(r"([a-z ]{1,90}?)((?: the)*)")
# Their messages are loadgen's, not the server's.
_SEEN_BY_CLIENT = ("truncated", "empty", "malformed", "corrupted")


def _literal(value: Any, openings: list[str] | None) -> str:
    """Python source for a JSON value. Every string passes through `ascii`, so none can break out."""
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(
                f"{key!a}: {_literal(item, openings if key in _TEXT_KEYS else None)}" for key, item in value.items()
            )
            + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(_literal(item, openings) for item in value) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if openings is not None and isinstance(value, str) and (found := _FILLED.fullmatch(value)):
        openings.append(found[1])
        return f"opening + ' the' * {len(found[2]) // 4}" if found[2] else "opening"
    return ascii(value)


def _request_lines(case: tuple[Request, ...], job: Job) -> list[str]:
    """Requests that differ only in their opening words are written once, as a loop."""
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    previous, run = "", 0
    for request in case:
        openings: list[str] = []
        body = json.loads(scrub_body(request.body or b"{}", job.target.secrets))
        delay = hang_up_delay(request, job.calibration)
        extras = {"at": request.at or None, "hang_up_tokens": request.hang_up_tokens or None, "hang_up_s": delay}
        extras["forced"] = request.output_tokens if request.forced and job.calibration.honours_length else None
        more = "".join(f", {name}={value!r}" for name, value in extras.items() if value is not None)
        source = _literal(body, openings if request.kind == "plain" else None)
        call = f"dict(route={route(job.dialect, bool(request.stream))!a}, body={source}{more})"
        previous, run = call, run + (call != previous)
        groups[call, run].append(openings[0] if openings else "")
    lines = []
    for (call, _), openings in groups.items():
        if not openings[0]:
            lines.append(f"REQUESTS += [{call}]" + (f" * {len(openings)}" if len(openings) > 1 else ""))
            continue
        listed = "".join(f"\n    {', '.join(map(ascii, openings[n : n + 2]))}," for n in range(0, len(openings), 2))
        lines.append(f"for opening in [{listed}\n]:\n    REQUESTS.append({call})")
    return lines


def _script(job: Job, case: tuple[Request, ...], family: str, failure: Json, finding: str, attempts: int) -> str:
    expected = failure["outcome"] if family == "error" and failure["outcome"] in _SEEN_BY_CLIENT else family
    probe = encode(
        Request(index=0, messages=[{"role": "user", "content": "Say yes"}], output_tokens=4, stream=False, forced=True),
        job.dialect,
    )
    errors = {
        signature(text) for text in (failure["message"], failure["probe_message"]) if text and expected == "error"
    }
    return _template("repro.py.j2").render(
        finding=textwrap.wrap(f"The failure {finding}.", 95, drop_whitespace=False),
        requests=_request_lines(case, job),
        probe=f"dict(route={route(job.dialect, False)!a}, body={_literal(json.loads(probe.body or b''), None)})",
        expected=expected,
        errors=sorted(errors),
        mask=MASK,
        attempts=max(2, attempts),
        at_once=case[0].ceiling or len(case),
        timeouts=job.timeouts,
        triton=job.dialect.api == "triton",
        hangs_up=any(request.hang_up_tokens is not None for request in case),
    )


def _issue(fold: Fold, job: Job, case: tuple[Request, ...], failure: Json, finding: str, log: list[str]) -> str:
    return _template("issue.md.j2").render(
        title=clip(failure["server_said"] or failure["message"] or "Failure under load", 100),
        finding=finding,
        dialect=job.dialect,
        failure=failure,
        after=AFTER.get(failure["server_after"], "unknown"),
        version=__version__,
        log="\n".join(log[-30:]),
        server_cmd=fold.run["settings"].get("server_cmd"),
        command=shlex.join(["python", "repro.py", fold.run["settings"]["url"]]),
        case=case,
    )


@cache
def _template(name: str) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loadgen.report"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"py": ascii, "md": escaped, "fenced": fenced}
    return environment.get_template(name)


def write_reproducer(
    fold: Fold,
    job: Job,
    case: tuple[Request, ...],
    family: str,
    failure: Json,
    finding: str,
    attempts: int,
    log: list[str],
) -> None:
    write_atomically(fold.folder / "repro.py", _script(job, case, family, failure, finding, attempts))
    write_atomically(fold.folder / "issue.md", _issue(fold, job, case, failure, finding, log))

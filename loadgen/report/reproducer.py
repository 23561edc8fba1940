"""What shrink hands over: repro.py and issue.md."""

import shlex
import textwrap
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from loadgen.model.failure import MASK, Failure, signature
from loadgen.model.job import Job
from loadgen.model.record import SPOILT
from loadgen.model.request import Request
from loadgen.protocols.table import protocol_named
from loadgen.report.exports.markdown import escaped, fenced
from loadgen.report.script import probe_source, request_lines
from loadgen.report.words.reasons import AFTER
from loadgen.store.files import write_atomically
from loadgen.store.fold import Fold
from loadgen.text import clip
from loadgen.version import __version__

if TYPE_CHECKING:
    import jinja2

_FEWEST_ATTEMPTS = 2  # a script's timing is rougher than loadgen's
_FINDING_WIDTH = 95
_TITLE_WIDTH = 100
_LOG_LINES = 30


@dataclass(frozen=True)
class Reproducer:
    case: tuple[Request, ...]
    failure: Failure
    finding: str
    attempts: int  # that it may take to show
    log: list[str]


def write_reproducer(fold: Fold, job: Job, reproducer: Reproducer) -> None:
    write_atomically(fold.folder / "repro.py", _script(job, reproducer))
    write_atomically(fold.folder / "issue.md", _issue(fold, job, reproducer))


def _expected(failure: Failure) -> str:
    """The message of a spoilt answer is loadgen's, not the server's, so the script looks for the outcome."""
    if failure.family == "error" and failure.outcome in SPOILT:
        return failure.outcome
    return failure.family


def _script(job: Job, reproducer: Reproducer) -> str:
    case = reproducer.case
    failure = reproducer.failure
    expected = _expected(failure)
    messages = (failure.message, failure.probe_message) if expected == "error" else ()
    return _template("repro.py.j2").render(
        finding=textwrap.wrap(f"The failure {reproducer.finding}.", _FINDING_WIDTH, drop_whitespace=False),
        requests=request_lines(case, job),
        probe=probe_source(job),
        expected=expected,
        errors=sorted({signature(message) for message in messages if message}),
        mask=MASK,
        attempts=max(_FEWEST_ATTEMPTS, reproducer.attempts),
        at_once=case[0].ceiling or len(case),
        timeouts=job.timeouts,
        reading=protocol_named(job.dialect.api).script_lines,
        hangs_up=any(request.hang_up_tokens is not None for request in case),
    )


def _issue(fold: Fold, job: Job, reproducer: Reproducer) -> str:
    failure = reproducer.failure
    return _template("issue.md.j2").render(
        title=clip(failure.server_said or failure.message or "Failure under load", _TITLE_WIDTH),
        finding=reproducer.finding,
        dialect=job.dialect,
        failure=failure,
        after=AFTER.get(failure.server_after or "", "unknown"),
        version=__version__,
        log="\n".join(reproducer.log[-_LOG_LINES:]),
        server_cmd=fold.asked.server_cmd,
        command=shlex.join(["python", "repro.py", fold.asked.url]),
        case=reproducer.case,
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

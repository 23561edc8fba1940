"""What shrink hands over: repro.py and issue.md."""

import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from loadgen.model.failure import MASK, NAMED, Failure
from loadgen.model.job import Job
from loadgen.model.request import Request
from loadgen.protocols.encode import encode
from loadgen.protocols.table import protocol_named
from loadgen.report.exports.markdown import escaped, fenced
from loadgen.report.script import FORCED, probe_source, reference_source, request_lines
from loadgen.report.sought import Sought
from loadgen.report.words.reasons import AFTER
from loadgen.report.words.script_command import script_command
from loadgen.store.files import disk_error, write_atomically
from loadgen.store.fold import Fold
from loadgen.text import clip
from loadgen.version import __version__

if TYPE_CHECKING:
    import jinja2

SCRIPT = "repro.py"
_FEWEST_ATTEMPTS = 3
_ROUGHNESS = 2  # a script's timing is rougher than loadgen's, so it gets this many times the attempts
_UNLIMITED_TOKENS = 65_536  # stands in for the limit of a request that has none
_SHOWN_BY_ANY_REQUEST = ("empty", "garbage", "usage")
# What each request tells the script's `flaw`.
_FLAW_ARGUMENTS = {"stop": ("stops",), "usage": ("limit", "prompt"), "drift": ("canary",)}
_HANG_UP_ARGUMENTS = ("hang_up_tokens", "hang_up_s")
_FINDING_WIDTH = 95
_TITLE_WIDTH = 100
_LOG_LINES = 30


@dataclass(frozen=True)
class Reproducer:
    case: tuple[Request, ...]
    failure: Failure
    sought: Sought
    finding: str
    repeats: int  # attempts that it may take to show
    log: list[str]
    probe: Request
    patience_s: float  # for the probe's answer
    trial_s: float = 0.0  # how long the case took to fail
    witness: int | None = None  # for a wrong answer, the place of a request that went wrong and is fine alone
    irrelevant: tuple[str, ...] = ()  # what was tried and found not to matter
    title: str | None = None

    @property
    def attempts(self) -> int:
        """The script's. A wrong answer must show twice."""
        return max(_FEWEST_ATTEMPTS, _ROUGHNESS * self.repeats) * (2 if self.sought.compares else 1)


def write_reproducer(folder: Path, fold: Fold, job: Job, reproducer: Reproducer, seen: Collection[str] = ()) -> None:
    """`seen` names the scripts that have been seen to reproduce."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / SCRIPT, _script(job, reproducer))
        write_atomically(folder / "issue.md", _issue(fold, job, reproducer, SCRIPT in seen))
    except OSError as error:
        raise disk_error(error, folder) from None


def _script(job: Job, reproducer: Reproducer) -> str:
    case = reproducer.case
    sought = reproducer.sought
    check = sought.check
    protocol = protocol_named(job.dialect.api)
    forced = not check and "truncated" in sought.expected
    hangs_up = any(request.hang_up_tokens is not None or request.hang_up_s is not None for request in case)
    flaw_arguments = _FLAW_ARGUMENTS.get(check or "", ())
    optional = [*flaw_arguments, *(["forced"] if forced else []), *(_HANG_UP_ARGUMENTS if hangs_up else ())]
    has_reference = check in _SHOWN_BY_ANY_REQUEST
    return _template("repro.py.j2").render(
        finding=textwrap.wrap(f"The failure {reproducer.finding}.", _FINDING_WIDTH, drop_whitespace=False),
        requests=request_lines(case, job, FORCED if forced else check),
        probe=probe_source(job, reproducer.probe, reproducer.patience_s),
        reference=reference_source(job, reproducer.probe, check) if has_reference else None,
        expected=sought.expected,
        errors=bool(sought.errors),
        gapped=sought.gapped,
        mask=MASK,
        named=NAMED if any(re.search(NAMED, error.partition(": ")[2]) for error in sought.errors) else None,
        attempts=reproducer.attempts,
        at_once=case[0].ceiling or len(case),
        most_tokens=max(request.output_tokens or _UNLIMITED_TOKENS for request in case),
        timeouts=job.timeouts,
        family=protocol.family,
        needs_finish=protocol.gives_finish_reason,
        logprob_fields=protocol.logprob_fields,
        keywords=", ".join(["first_s=FIRST_TOKEN_S", "total_s=TOTAL_S", *(f"{name}=None" for name in optional)]),
        flaw_arguments="".join(f", {name}" for name in flaw_arguments),
        check=check,
        compares=sought.compares,
        lasting=reproducer.failure.lasting,
        forced=forced,
        keeps_text=bool(forced or check),
        malformed="malformed" in sought.expected,
        streams=any(request.stream for request in (*case, encode(reproducer.probe, job.dialect))),
        hangs_up=hangs_up,
        calibration=job.calibration,
        cumulative=job.dialect.cumulative_text,
        headers=bool(job.target.headers),
        login=job.target.headers.get("authorization", "").startswith("Basic "),
        insecure=job.target.insecure,
        proxy=bool(job.target.proxy),
        query=bool(job.target.query),
    )


def _issue(fold: Fold, job: Job, reproducer: Reproducer, confirmed: bool) -> str:
    failure = reproducer.failure
    return _template("issue.md.j2").render(
        title=clip(reproducer.title or failure.server_said or failure.message or "Failure under load", _TITLE_WIDTH),
        finding=reproducer.finding,
        dialect=job.dialect,
        failure=failure,
        after=AFTER.get(failure.server_after or "", "unknown"),
        version=__version__,
        log="\n".join(reproducer.log[-_LOG_LINES:]),
        server_cmd=fold.asked.server_cmd,
        command=script_command(SCRIPT, fold.run),
        case=reproducer.case,
        confirmed=confirmed,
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

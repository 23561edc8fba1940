"""Nothing is called a reproducer until its own script has reproduced."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import anyio

from loadgen.errors import Exit
from loadgen.model.endpoint import Job, Target
from loadgen.repro.case import Reproducer
from loadgen.repro.files import has_loop, write_reproducer
from loadgen.session.session import Session
from loadgen.store.folder import SCRIPT, SHELL_SCRIPT
from loadgen.text import one_line

RUNNING_SCRIPT = "running repro.py"

_SHOWED = "Reproduced"
_SAID = 300
# A script's limit only guards against one that never ends, so it is generous.
_START_S = 30
_SLOWER = 3
_PAUSES_S = 1  # of each attempt
_MOST_WRITTEN_OUT = 32  # requests, each on lines of its own, before a script is too long to read


class Ran(NamedTuple):
    reproduced: bool
    said: str | None  # None if it did not end in time


async def confirm(session: Session, job: Job, folder: Path, reproducer: Reproducer) -> Ran:
    """Run the scripts in `folder`, and have its issue.md say which of them reproduced."""
    state = session.recorder.state
    seconds = time_limit_s(reproducer)
    isolation = ["-P"] if job.target.is_grpc else ["-I", "-S"]  # with no package installed, unless it needs gRPC's
    python = [sys.executable, *isolation, str((folder / SCRIPT).absolute())]
    await _start_afresh(session, job)
    ran = await _run(session, job, python, seconds)
    for other in _other_forms(job, reproducer):
        if ran.reproduced:
            break
        reproducer = other
        write_reproducer(folder, state, job, reproducer)
        await _start_afresh(session, job)
        ran = await _run(session, job, python, seconds)
    if not ran.reproduced:
        return ran
    write_reproducer(folder, state, job, reproducer, seen=[SCRIPT])
    if (folder / SHELL_SCRIPT).exists() and _is_cheap(reproducer) and shutil.which("curl"):
        shown = (await _run(session, job, ["sh", str((folder / SHELL_SCRIPT).absolute())], seconds)).reproduced
        write_reproducer(folder, state, job, reproducer, [SCRIPT, SHELL_SCRIPT], with_shell=shown)
    return ran


def time_limit_s(reproducer: Reproducer) -> float:
    """Each attempt is a load and a probe. To compare answers, requests are also sent alone."""
    loads = reproducer.attempts + (len(reproducer.case) + reproducer.attempts if reproducer.sought.compares else 0)
    return _START_S + _SLOWER * loads * (reproducer.trial_s + _PAUSES_S) + 2 * reproducer.patience_s


def _other_forms(job: Job, reproducer: Reproducer) -> Iterator[Reproducer]:
    """To try when the usual script misses."""
    if _may_be_hidden(reproducer):
        yield replace(reproducer, trusts_witness=True)
    if len(reproducer.case) <= _MOST_WRITTEN_OUT and has_loop(job, reproducer):
        yield replace(reproducer, own_words=True)


def _may_be_hidden(reproducer: Reproducer) -> bool:
    """Trying the witness alone leaves it in the server's cache. Only drift has no other way to know what is right."""
    sought = reproducer.sought
    return reproducer.witness is not None and sought.compares and sought.check != "drift"


def _is_cheap(reproducer: Reproducer) -> bool:
    """To show it again takes no restart and no long wait: the server survives it, and has no history to forget."""
    failure = reproducer.failure
    return failure.lasting is False and failure.family != "hang" and len(reproducer.waves) == 1


async def _start_afresh(session: Session, job: Job) -> None:
    """As a script's reader will, where there is a way."""
    supervisor = session.supervisor
    if not await supervisor.recover(job, fresh=True):
        raise supervisor.not_recovered()
    supervisor.begin_trial()  # it is fresh no longer


async def _run(session: Session, job: Job, script: list[str], seconds: float) -> Ran:
    session.progress.doing(RUNNING_SCRIPT)
    command = [*script, _address(session.settings.url, job.target)]
    with anyio.move_on_after(seconds):
        done = await anyio.run_process(command, stdin=subprocess.DEVNULL, check=False, env=_environment(job.target))
        said = (done.stdout + done.stderr).decode(errors="replace")
        # Python exits 1 for an error of its own too.
        reproduced = done.returncode == Exit.FAILED and said.startswith(_SHOWED)
        return Ran(reproduced, one_line(session.recorder.redact(said), _SAID))
    return Ran(False, None)


async def leave_answering(session: Session, job: Job) -> None:
    """The script may have killed a server that outlives this run, and the user will want to run it again."""
    if not session.settings.server_cmd:
        await session.supervisor.probe(job, after_failure=False)
        await session.supervisor.recover(job)


def _address(url: str, target: Target) -> str:
    """The user's own, less the login and the query: other users can read a command line."""
    url = url.strip().strip("'\"")
    base = urlsplit(target.base)
    return f"{base.scheme}://{base.netloc}{urlsplit(url if '://' in url else f'//{url}').path}"


def _environment(target: Target) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LOADGEN_")}
    reach = {
        "LOADGEN_HEADERS": "\n".join(f"{name}: {value}" for name, value in target.headers.items()),
        "LOADGEN_QUERY": target.query,
        "LOADGEN_PROXY": target.proxy,
        "LOADGEN_INSECURE": "1" if target.insecure else None,
        "SSL_CERT_FILE": target.cacert,
    }
    return environment | {name: value for name, value in reach.items() if value}

"""What `shrink` and the hunt hand over: repro.py, repro.sh and issue.md."""

from collections.abc import Collection
from pathlib import Path

from loadgen.model.endpoint import Job
from loadgen.repro.calls import calls_of, loops_in, outline
from loadgen.repro.case import Reproducer
from loadgen.repro.issue import Sent, issue
from loadgen.repro.python import issue_over_grpc, python_script
from loadgen.repro.shell import shell_script
from loadgen.store.folder import ISSUE, SCRIPT, SHELL_SCRIPT, disk_error, write_atomically
from loadgen.store.state import RunState


def has_loop(job: Job, reproducer: Reproducer) -> bool:
    return any(loops_in(outline(calls_of(job, reproducer).waves)))


def write_reproducer(
    folder: Path, state: RunState, job: Job, reproducer: Reproducer, seen: Collection[str] = (), with_shell: bool = True
) -> None:
    """`seen` names the scripts that have been seen to reproduce."""
    calls = calls_of(job, reproducer)
    steps = outline(calls.waves, reproducer.own_words)
    files = {SCRIPT: python_script(job, reproducer, calls, steps)}
    if with_shell and not job.target.is_grpc and (shell := shell_script(job, reproducer, calls, steps)):
        files[SHELL_SCRIPT] = shell
    files[ISSUE] = issue(state, job, reproducer, Sent(calls, steps, list(files)), seen)
    if job.target.is_grpc:
        files[ISSUE] = issue_over_grpc(files[ISSUE], job.dialect)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if SHELL_SCRIPT not in files:  # an earlier case may have had one
            (folder / SHELL_SCRIPT).unlink(missing_ok=True)
        for name, content in files.items():
            write_atomically(folder / name, content)
    except OSError as error:
        raise disk_error(error, folder) from None

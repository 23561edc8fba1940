"""The parent of the server's command, run as a script.

It adopts whatever the command leaves behind, so a daemon stays its descendant and can be told from a stranger.
It prints the shell's pid and later its exit code. The command's output goes to its stderr.
Its stdin closes if loadgen is killed outright, and then it ends them all.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_S = 2.0  # for a clean shutdown


def _say(number: int) -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), b"%d\n" % number)


def _reap(shell: int) -> None:
    """Until no descendant is left."""
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == shell:
                _say(os.waitstatus_to_exitcode(status))


def _signal_all(group: int, number: signal.Signals) -> None:
    import psutil  # only now, so that a restart does not wait for it

    descendants = psutil.Process().children(recursive=True)
    with suppress(OSError):
        os.killpg(group, number)
    for process in descendants:
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) != group:
                process.send_signal(number)


def main(command: str) -> None:
    with suppress(AttributeError, OSError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    shell = subprocess.Popen(command, shell=True, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True)
    _say(shell.pid)
    with open(os.devnull, "w") as nowhere:  # so that the output ends when the server does
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
    reaper = threading.Thread(target=_reap, args=[shell.pid], daemon=True)
    reaper.start()
    sys.stdin.buffer.read()
    _signal_all(shell.pid, signal.SIGTERM)
    reaper.join(_PATIENCE_S)
    _signal_all(shell.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])

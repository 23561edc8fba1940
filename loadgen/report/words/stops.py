"""Why a run cannot go on, though the server is not to blame. Each of these is exit 3."""

from pathlib import Path

from loadgen.errors import Inconclusive, StopReason
from loadgen.model.record import Record
from loadgen.text import one_line
from loadgen.units import plural, show_duration

_OUTPUT_SHOWN = 300


def client_limit(error: Exception) -> Inconclusive:
    return Inconclusive(f"{error}.", "Check --proxy and the limit on open files.")


def out_of_resources(error: Exception) -> Inconclusive:
    hint = "Raise the limits on memory and open files (ulimit -Hn)."
    return Inconclusive(f"The client was the limit: {error!r}", hint)


def internal_error(error: Exception, trace: Path) -> Inconclusive:
    message = f"A bug in loadgen stopped the run: {error!r}"
    return Inconclusive(message, f"Please report it, with {trace}.", StopReason.INTERNAL_ERROR)


def unreachable(base: str, error: Exception, started_by_us: bool) -> Inconclusive:
    hint = "Check the host, the port and http:// or https://. If it is still starting, add --wait-ready 10m."
    if base.startswith("grpc"):
        hint = "Check that it is the gRPC port, and grpc:// or grpcs://. If it is still starting, add --wait-ready 10m."
    if started_by_us:
        hint = "Check that --server-cmd listens there, or raise --wait-ready. Its output is in server.log."
    return Inconclusive(f"Cannot reach {base}: {error}.", hint, StopReason.UNREACHABLE)


def never_ready(base: str, waited_s: float, said: str) -> Inconclusive:
    message = f"{base} was still not ready after {show_duration(waited_s)}: {said}"
    return Inconclusive(message, "Give it longer with --wait-ready.", StopReason.NEVER_READY)


def rate_limited(said: str) -> Inconclusive:
    message = f"Even one request is rate-limited: {one_line(said)}"
    return Inconclusive(message, "Wait, or use another key.", StopReason.QUOTA)


def preflight_excused(record: Record) -> Inconclusive:
    reason = record.excuse or StopReason.CLIENT_ERROR
    return Inconclusive(f"Preflight could not finish: {record.error}", reason=reason)


def limits_keep_changing() -> Inconclusive:
    message = "The server names a smaller limit each time that a request is made to fit."
    return Inconclusive(message, "State its window with --context-window.", StopReason.TOO_LONG)


def still_broken(said: str) -> Inconclusive:
    message = f"The server fails even a minimal request: {one_line(said)}"
    return Inconclusive(message, "Restart it, or pass --server-cmd or --restart-cmd.", StopReason.SERVER_NOT_RECOVERED)


def death_at_start(server_exit: str | None, last_words: str) -> str:
    if last_words:
        return f"the server {server_exit} at start-up: {last_words}"
    return f"the server {server_exit} at start-up"


def cannot_start(death: str) -> Inconclusive:
    return Inconclusive(f"Cannot go on: {death}", "Check --server-cmd.", StopReason.SERVER_NOT_RECOVERED)


def restart_failed(its_exit: str | None, output: str) -> Inconclusive:
    said = one_line(output[-_OUTPUT_SHOWN:], _OUTPUT_SHOWN)
    message = f"--restart-cmd {its_exit or 'did not finish'}. {said}".strip()
    return Inconclusive(message, "It should restart the server, then exit with 0.", StopReason.RESTART_FAILED)


def not_back_after_restart(last_line: str) -> Inconclusive:
    message = f"The server did not come back after a restart. {last_line}".strip()
    return Inconclusive(message, "Check the command, or raise --recovery-timeout.", StopReason.SERVER_NOT_RECOVERED)


def not_recovered(waited_s: float) -> Inconclusive:
    return Inconclusive(
        f"The server did not recover within {show_duration(waited_s)}.",
        "Let loadgen restart it with --server-cmd or --restart-cmd, or raise --recovery-timeout.",
        StopReason.SERVER_NOT_RECOVERED,
    )


def out_of_restarts() -> Inconclusive:
    return Inconclusive("The server needs another restart.", "Raise --max-restarts.", StopReason.MAX_RESTARTS)


def out_of_time() -> Inconclusive:
    return Inconclusive("The time budget ran out before the end.", "Raise --max-duration.", StopReason.MAX_DURATION)


def out_of_tokens() -> Inconclusive:
    message = "The token budget ran out before the end."
    return Inconclusive(message, "Raise --max-total-tokens.", StopReason.MAX_TOTAL_TOKENS)


def out_of_trials(trials: int) -> Inconclusive:
    return Inconclusive(f"Stopped after {plural(trials, 'trial')}.", "Raise --max-trials.", StopReason.MAX_TRIALS)


def not_reproduced(other_error: str | None, from_incident: bool) -> Inconclusive:
    message = "Could not reproduce the failure."
    if other_error:
        message += f" The server failed in a different way: {other_error}"
    hint = "It may be fixed, or rare. `loadgen replay --attempts 100` tries longer."
    if from_incident:
        hint += " If it depends on history, replay the whole run."
    return Inconclusive(message, hint, StopReason.NOT_REPRODUCED)

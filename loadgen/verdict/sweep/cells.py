"""What a ramp says about its cell, and what the cells say about the sweep."""

from loadgen.errors import StopReason
from loadgen.model.summary import Summary, Verdict
from loadgen.model.sweep import TO_DO, Cell, Status

_ENDED_OUTSIDE = (StopReason.INTERRUPTED, StopReason.KILLED)
_CUT_SHORT = (
    *_ENDED_OUTSIDE,
    StopReason.RUNNING,
    StopReason.MAX_DURATION,
    StopReason.MAX_RESTARTS,
    StopReason.MAX_TOTAL_TOKENS,
    StopReason.DISK_FULL,
)
_NEVER_FOUND = (StopReason.UNREACHABLE, StopReason.NEVER_READY)
_NO_SERVER = (*_NEVER_FOUND, StopReason.RESTART_FAILED, StopReason.SERVER_NOT_RECOVERED)
_NOT_THE_LEVEL = ("history", "pool")
_MEASURES = ("slo", "backlog")  # failures of a whole trial, which noise can turn


def status_of(ramp: Summary, command_varies: bool) -> Status:
    """A server that is not there is a result only where another configuration might be."""
    if ramp.stop_reason in _CUT_SHORT:
        return "unfinished"
    if ramp.failure and ramp.failure.reason == "startup":
        return "not_started"
    if ramp.stop_reason in _NO_SERVER and not ramp.trials and not ramp.failure:
        return "not_started" if command_varies else "unfinished"
    if ramp.stop_reason in _NEVER_FOUND:  # by a resume
        return "unfinished"
    if not ramp.highest_passing_level or ramp.stop_reason == StopReason.NO_USABLE_ANSWER:
        return "fails" if ramp.verdict == "failed" else "unclear"
    if _is_erratic(ramp):
        return "erratic"
    return "limit" if ramp.first_failing_level else "at_least"


def _is_erratic(ramp: Summary) -> bool:
    """An SLO that is missed only now and then is a noisy limit, and still a limit."""
    failure = ramp.failure
    if not failure:
        return False
    unexplained = ramp.stop_reason == StopReason.BOUNDARY_UNSTABLE and not failure.depends_on
    if unexplained or failure.depends_on == "chance":
        return failure.reason not in _MEASURES
    return failure.depends_on in _NOT_THE_LEVEL


def holds_for_any_workload(ramp: Summary, status: Status) -> bool:
    """It ended before any of its workload was sent, so the configuration's other cells would end alike."""
    failure = ramp.failure
    if failure and failure.reason == "control":
        return failure.depends_on != "chance"
    return status == "not_started"


def left_broken(ramp: Summary) -> bool:
    if ramp.trials:
        return ramp.trials[-1].server_after != "recovered"
    return ramp.failure is not None and ramp.failure.server_after != "recovered"


def cell_verdict(cell: Cell) -> Verdict:
    """As a part of the sweep, whose aim is to find limits. An unfinished ramp may yet pass a lower level."""
    if cell.status in TO_DO:
        return "inconclusive"
    if cell.highest_passing_level and cell.status != "unclear":
        return "passed"
    return "failed" if cell.verdict == "failed" else "inconclusive"


def sweep_verdict(cells: list[Cell], stop_reason: str) -> Verdict:
    verdicts = set(map(cell_verdict, cells))
    if "failed" in verdicts:
        return "failed"
    if stop_reason in _ENDED_OUTSIDE:
        return "interrupted"
    return "passed" if verdicts == {"passed"} else "inconclusive"

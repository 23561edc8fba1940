"""What a user is told when workers cannot be had, or are lost."""

from loadgen.errors import Inconclusive, UsageError
from loadgen.text import one_line
from loadgen.units import plural
from loadgen.version import __version__

_REASON = "worker_lost"


def no_answer(timeout_s: float) -> Inconclusive:
    return _lost(f"no answer in {timeout_s:g}s")


def call_failed(error: Exception) -> Inconclusive:
    return _lost(one_line(str(error)))


def _lost(why: str) -> Inconclusive:
    hint = "This says nothing about the server. Check that the workers have memory, a CPU each, and loadgen."
    return Inconclusive(f"A worker was lost: {why}", hint, reason=_REASON)


def other_version(version: str) -> Inconclusive:
    hint = f"Install loadgen {__version__} on every node."
    return Inconclusive(f"A worker runs loadgen {version}.", hint, reason=_REASON)


def ray_missing() -> UsageError:
    return UsageError("--ray needs Ray.", "Install loadgen with its extra: pip install '.[ray]' in its checkout.")


def ray_needs_a_cluster() -> UsageError:
    return UsageError("--ray joins a cluster that is already running.", "For this machine alone, use --workers N.")


def cannot_join(address: str, error: Exception) -> Inconclusive:
    message = f"Cannot join the Ray cluster at {address}: {one_line(str(error))}"
    hint = "Check the address and the cluster's token with `ray status`."
    return Inconclusive(message, hint, reason=_REASON)


def too_few_cpus(cpus: int) -> Inconclusive:
    hint = "Each worker needs one. Lower --workers, or add nodes."
    return Inconclusive(f"The Ray cluster has {plural(cpus, 'CPU')}.", hint, reason=_REASON)

"""What a planted bug does when it strikes."""

import os
import resource
import sys
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from loadgen.sim.generation import Flaw, Generation, Refusal
from loadgen.sim.state import Decay, State

_DEFAULT_SLOWDOWN = 3.0  # well clear of timing noise
_DEFAULT_DECAY_RATE = 0.2  # twice as slow after five seconds, so that a short soak shows it


class Strike(NamedTuple):
    """One occasion on which a bug's triggers held."""

    generation: Generation
    error: Refusal  # the engine's words for why
    amount: float


class Effect(NamedTuple):
    apply: Callable[[State, Strike], None]
    default_amount: float = 0.0  # where no `=F` follows its name


def _exit(state: State, strike: Strike) -> None:
    print(f"[engine] FATAL: Assertion failed: {strike.error.message}", file=sys.stderr, flush=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a search would leave a core file for every crash
    os.abort()


def _error(state: State, strike: Strike) -> None:
    strike.generation.error = strike.error


def _batch_error(state: State, strike: Strike) -> None:
    for generation in state.active:
        generation.error = strike.error


def _hang(state: State, strike: Strike) -> None:
    state.hung = True


def _dead(state: State, strike: Strike) -> None:
    print(f"[engine] ERROR: the engine loop panicked: {strike.error.message}", file=sys.stderr, flush=True)
    state.death = Refusal(500, f"The engine is dead: {strike.error.message}")


def _poison(state: State, strike: Strike) -> None:
    state.poisoned = True


def _slow(state: State, strike: Strike) -> None:
    state.slowdown = strike.amount


def _decay(state: State, strike: Strike) -> None:
    if state.decay is None:
        state.decay = Decay(since=monotonic(), rate=strike.amount)


def _leak(state: State, strike: Strike) -> None:
    neighbours = state.neighbours(strike.generation)
    if neighbours:
        other = neighbours[0]
        strike.generation.leaked = other.inputs[0] if other.inputs else other.words


def _spoil(flaw: Flaw) -> Effect:
    """Marks the one answer. The engine acts on the mark as it generates."""

    def apply(state: State, strike: Strike) -> None:
        strike.generation.flaws.add(flaw)

    return Effect(apply)


EFFECTS = {
    "exit": Effect(_exit),
    "error": Effect(_error),
    "batch-error": Effect(_batch_error),
    "cut": _spoil(Flaw.CUT),
    "short": _spoil(Flaw.SHORT),
    "drop": _spoil(Flaw.DROPPED),
    "hang": Effect(_hang),
    "dead": Effect(_dead),
    "queue-full": _spoil(Flaw.TURNED_AWAY),
    "slow": Effect(_slow, _DEFAULT_SLOWDOWN),
    "decay": Effect(_decay, _DEFAULT_DECAY_RATE),
    "leak": Effect(_leak),
    "garbage": _spoil(Flaw.GARBAGE),
    "empty": _spoil(Flaw.EMPTY),
    "salad": _spoil(Flaw.SALAD),
    "schema": _spoil(Flaw.SCHEMA),
    "choices": _spoil(Flaw.CHOICES),
    "logprobs": _spoil(Flaw.LOGPROBS),
    "nan": _spoil(Flaw.NAN),
    "stop": _spoil(Flaw.STOP),
    "usage": _spoil(Flaw.USAGE),
    "drift": _spoil(Flaw.DRIFT),
    "stall": _spoil(Flaw.STALLED),
    "poison": Effect(_poison),
}

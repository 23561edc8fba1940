"""The whole search: reproduce, reduce, and start again on fresh servers if wear misled it."""

from dataclasses import dataclass
from typing import Protocol

from loadgen.model.failure import Sighting
from loadgen.model.finding import Finding
from loadgen.model.result import TrialResult
from loadgen.search.bench import Bench
from loadgen.search.reproduce import Likeness
from loadgen.search.shrink.case import Case, Suspects
from loadgen.search.shrink.edits import Editor
from loadgen.search.shrink.finding import finding_of
from loadgen.search.shrink.oracle import Oracle
from loadgen.search.shrink.quotes import quotes_of, unquoted
from loadgen.search.shrink.reduce import Reducer, Reduction


@dataclass(frozen=True)
class Best:
    """The smallest case so far."""

    case: Case
    finding: Finding
    wanted: Sighting
    proof: TrialResult  # a trial in which it failed
    repeats: int  # attempts that it may take to show


@dataclass(frozen=True)
class Shrunk:
    best: Best | None  # None if the failure never showed
    other: Sighting | None  # a different failure that did

    @property
    def confirmed(self) -> bool:
        return bool(self.best and self.best.finding.reproduced)


class Onlooker(Protocol):
    def on_trial(self, result: TrialResult, case: Case, how: Likeness) -> None: ...
    def on_best(self, best: Best) -> None: ...
    def on_starting_afresh(self) -> None: ...


async def shrink(
    bench: Bench, wanted: Sighting, suspects: Suspects, editor: Editor, onlooker: Onlooker, fresh: bool = False
) -> Shrunk:
    """`fresh`: history is known to matter, so every trial gets a restarted server."""
    quotes = quotes_of(filter(None, (suspects.failed, *suspects.in_flight)))
    oracle = Oracle(bench, unquoted(wanted, quotes.masked_error), onlooker.on_trial, fresh)
    best: Best | None = None

    def keep(state: Reduction) -> None:
        nonlocal best
        if proof := oracle.proof(state.case):
            best = Best(state.case, finding_of(state, editor), oracle.wanted, proof, oracle.repeats)
            onlooker.on_best(best)

    reducer = Reducer(oracle, editor, keep)
    misled = await reducer.reproduces(suspects.case) and not await reducer.reduce(suspects)
    if misled and bench.can_restart and not fresh:
        onlooker.on_starting_afresh()
        oracle.start_afresh()
        case = await reducer.long_enough(suspects.case)
        if await reducer.reproduces(case):
            await reducer.reduce(Suspects(case))
    return Shrunk(best, oracle.other)

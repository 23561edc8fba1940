"""The ramp's search, as plain logic over "run this level, get its result"."""

from typing import NamedTuple, Protocol


class Result(NamedTuple):
    level: int
    failed: bool
    sent: int  # requests of this trial up to its first failure
    wear: tuple[int, int] = (0, 0)  # requests and tokens since the server started, at that moment
    fresh: bool = False  # the server had just started


class Bench(Protocol):
    async def level(self, phase: str, level: int, at_least: int = 0, fresh: bool = False) -> Result:
        """Run a trial of `at_least` requests, on a server that answers. Raises if that cannot be done."""
        ...

    def expect(self, trials: int, restarts: int) -> None: ...


class Conclusion(NamedTuple):
    stop_reason: str
    depends_on: str | None = None


def doubling(top: int) -> list[int]:
    return [*(1 << power for power in range((top - 1).bit_length())), top]


async def find_boundary(bench: Bench, levels: list[int], resolution: int = 1) -> Conclusion:
    low = 0
    for high in levels:
        if (first := await bench.level("climb", high)).failed:
            break
        low = high
    else:
        return Conclusion("max_concurrency")
    failures = [first]

    async def fails(phase: str, level: int, at_least: int = 0, fresh: bool = False) -> bool:
        if (result := await bench.level(phase, level, at_least, fresh)).failed:
            failures.append(result)
        return result.failed

    steps = ((high - low - 1) // resolution).bit_length()
    bench.expect(trials=steps + 3, restarts=steps // 2 + 3)
    if not await fails("retest", high, fresh=True):
        return await _diagnose(bench, failures)
    while high - low > (resolution if low else 1):
        middle = (low + high) // 2
        low, high = (low, middle) if await fails("bisect", middle) else (middle, high)
    if high < first.level and not await fails("confirm", high, fresh=True):
        return await _diagnose(bench, failures)
    if not low:
        # Every trial sends the same lengths, so a request that fails by itself fails at the same place.
        if len({result.sent for result in failures if result.level == 1}) == 1:
            return Conclusion("boundary_found", "request")
        return await _diagnose(bench, failures)
    # A level that passed only because its trial was short must not pose as the safe side. So it gets
    # several times the requests that any failure needed, and more if one came after the opening burst.
    needed = max(result.sent * (8 if result.sent > result.level else 3) for result in failures)
    if await fails("confirm", low, at_least=max(24, needed)):
        return await _diagnose(bench, failures)
    return Conclusion("boundary_found", "load")


async def _diagnose(bench: Bench, failures: list[Result]) -> Conclusion:
    """The level does not decide it alone. See whether a lower one fails too, given as much work."""
    level = max(1, min(result.level for result in failures) // 2)
    requests = max(16, 3 * max(result.wear[0] for result in failures))
    holds: list[Result] = []
    while len(holds) < 3:
        holds.append(hold := await bench.level("hold", level, requests, fresh=True))
        if not hold.failed:
            if len(holds) == 1 and len(failures) > 2:
                return Conclusion("boundary_unstable", "load")
            break
        # Wear from before loadgen came is unknown, so only a failure after a known start can be too early.
        known = [result for result in (*failures, *holds) if result.fresh]
        late = any(result.wear[0] > hold.wear[0] and not _as_much(result, hold) for result in failures)
        if not hold.fresh or late or not all(_as_much(result, hold) for result in known):
            break
        if len(holds) + _as_much(failures[0], hold) >= 3:
            return Conclusion("history", "history")
    return Conclusion("not_repeated", "chance")


def _as_much(one: Result, other: Result) -> bool:
    """About the same work, in requests or in tokens. A failure shows up to a level's worth of requests late."""
    higher = max(one, other, key=lambda result: result.wear[0])
    slack = 0.15 + higher.level / max(1, higher.wear[0])
    return any(abs(a - b) <= slack * max(a, b) for a, b in zip(one.wear, other.wear, strict=True))

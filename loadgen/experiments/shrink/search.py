"""The passes that make a failing case smaller. Plain logic over an oracle."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from loadgen.experiments.shrink.edits import PLAIN, Editor
from loadgen.experiments.shrink.oracle import Case, Oracle, is_burst
from loadgen.model import Request

_PRECISION = 1.03
_TEMPLATE_ROOM = 64
_FEW = 4  # up to this many requests are tuned one by one


def size(request: Request) -> int:
    return request.input_tokens + (request.output_tokens or 0)


def tidy(case: Iterable[Request]) -> Case:
    """Starts at zero, and keeps a ceiling only where it holds something back."""
    calls = list(case)
    start = min(request.at for request in calls)
    return tuple(
        replace(r, at=round(r.at - start, 3), ceiling=r.ceiling if (r.ceiling or 0) < len(calls) else None)
        for r in calls
    )


def together(case: Iterable[Request]) -> Case:
    return tidy(replace(request, at=0.0) for request in case)


class Search:
    """Always holds the smallest case that has failed the same way."""

    def __init__(self, case: Case, oracle: Oracle, editor: Editor, on_better: Callable[[Case], None]) -> None:
        self.history = [case]
        self.passes: dict[tuple[int, str], int] = {}  # (request, "input" or "output") -> the longest that passed
        self._oracle, self._editor, self._on_better = oracle, editor, on_better

    @property
    def best(self) -> Case:
        return self.history[-1]

    def accept(self, case: Case) -> None:
        self.history.append(case)
        self._on_better(case)

    async def offer(self, candidate: Iterable[Request]) -> bool:
        if not (calls := list(candidate)):
            return False
        if (case := tidy(calls)) == self.best:
            return True
        if failed := await self._oracle.fails(case):
            self.accept(case)
        return failed

    async def _each(self, edit: Callable[[Request], Request]) -> bool:
        """Try an edit on every request at once, and among a few, on each by itself."""
        if await self.offer(map(edit, self.best)):
            return True
        for place in range(len(self.best) if 1 < len(self.best) <= _FEW else 0):
            await self.offer(self._at(place, edit))
        return False

    def _at(self, place: int | None, edit: Callable[[Request], Request]) -> list[Request]:
        return [edit(request) if place in (n, None) else request for n, request in enumerate(self.best)]

    async def likely_cuts(self, failed: Request | None, in_flight: Case) -> None:
        """What reports show to be the usual culprits, smallest first."""
        pool = in_flight or self.best
        hang_ups = [request for request in self.best if request.hang_up_tokens is not None]
        longest = max(pool, key=lambda request: request.input_tokens)
        others = [request for request in pool if request is not longest]
        greediest = max(others, key=lambda request: (request.output_tokens or 0, -request.input_tokens), default=None)
        guesses: list[Sequence[Request | None]] = [[failed], hang_ups[-1:], [longest, greediest], list(in_flight)]
        for guess in guesses:
            if 0 < len(calls := [r for r in guess if r]) < len(self.best) and await self.offer(together(calls)):
                return

    async def simplify(self) -> None:
        editor = self._editor
        await self._timing()
        await self._shortest_prefix()
        # Making requests alike comes before delta debugging: interchangeable ones need no trial each.
        await self._plain_text()
        await self._parameters()
        if not await self.offer(map(editor.small, self.best)):
            await self._even_out()
        await self._delta_debug()
        await self._timing()
        await self._plain_text()
        await self._parameters()
        await self._lengths()
        await self._plain_text()
        await self._delta_debug()

    async def _timing(self) -> None:
        if len(self.best) > 1:
            # Never more at once than the original had: that would find failures of its own.
            await self.offer(together(self.best))

    async def is_sequential(self) -> bool:
        """Whether it fails one request at a time: history, not load."""
        return len(self.best) > 1 and await self.offer(replace(r, at=0.0, ceiling=1) for r in self.best)

    async def _shortest_prefix(self) -> None:
        calls = list(self.best)
        if is_burst(self.best):
            calls.sort(key=lambda request: (request.hang_up_tokens is None, -request.input_tokens, -size(request)))
        passing, failing = 0, len(calls)
        # An incident is often just one request over the limit, so look near the top first.
        middle = failing - 1
        while failing - passing > 1:
            passing, failing = (passing, middle) if await self.offer(calls[:middle]) else (middle, failing)
            middle = (passing + failing) // 2

    async def _delta_debug(self) -> None:
        chunk = max(1, len(self.best) // 2)
        while len(self.best) > 1:
            start = 0
            while start < len(self.best):
                if not await self.offer(self.best[:start] + self.best[start + chunk :]):
                    start += chunk
            if chunk == 1:
                return
            chunk //= 2

    async def _plain_text(self) -> None:
        calibration = self._editor.calibration

        def plain(request: Request) -> Request:
            tokens = request.input_tokens
            # The length of a user's text is a guess, so filler keeps clear of the window, unless that is one too.
            if request.own_text and (calibration.window_known or size(request) <= calibration.window):
                tokens = min(tokens, calibration.window - (request.output_tokens or 0) - _TEMPLATE_ROOM)
            return request if request.kind == PLAIN else self._editor.plain(request, tokens)

        await self._each(plain)

    async def _parameters(self) -> None:
        editor = self._editor
        if not await self._each(lambda request: replace(request, hang_up_tokens=None, hang_up_s=None)):
            await self._each(lambda r: replace(r, hang_up_tokens=1) if (r.hang_up_tokens or 0) > 1 and r.stream else r)
        names = {name for request in self.best for name in editor.options(request)} | {"model"}
        if not await self.offer(editor.without(request, names) for request in self.best):
            for name in sorted(names):
                await self._each(partial(editor.without, names={name}))

    async def _even_out(self) -> None:
        if len(self.best) > 2 and all(request.kind == PLAIN for request in self.best):
            prompt = -int(-fmean(request.input_tokens for request in self.best) // 1)
            answer = int(fmean(request.output_tokens or 0 for request in self.best))
            await self.offer(self._editor.with_output(self._editor.with_input(r, prompt), answer) for r in self.best)

    async def _lengths(self) -> None:
        alike = len({(request.input_tokens, request.output_tokens) for request in self.best}) == 1
        in_common = len(self.best) > _FEW or (alike and len(self.best) > 2)
        for place in [None] if in_common else range(len(self.best)):
            await self.offer(self._at(place, partial(self._editor.small, prompt=False)))
            await self.offer(self._at(place, partial(self._editor.small, answer=False)))
        for side in ("input", "output"):
            for place in [None] if in_common else range(len(self.best)):
                await self._threshold(place, side)

    async def _threshold(self, place: int | None, side: str) -> None:
        """Bisect one request's length, or a cap on all of them."""
        editor, chosen = self._editor, self.best if place is None else self.best[place : place + 1]
        if side == "input":
            low, high = editor.small_input, max(request.input_tokens for request in chosen)
        else:
            low, high = max(map(editor.small_output, chosen)), max(request.output_tokens or 0 for request in chosen)

        def capped(request: Request, tokens: int) -> Request:
            if side == "input":
                return editor.with_input(request, min(tokens, request.input_tokens))
            return editor.with_output(request, min(tokens, request.output_tokens or 0))

        if high <= low:
            return
        while high > max(low + 1, low * _PRECISION):
            middle = (low + high) // 2
            low, high = (
                (low, middle) if await self.offer(self._at(place, partial(capped, tokens=middle))) else (middle, high)
            )
        self.passes |= {(request.index, side): low for request in chosen}

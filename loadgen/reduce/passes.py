"""The passes that make a failing case smaller."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from loadgen.model.finding import Below
from loadgen.model.request import PLAIN, Request
from loadgen.reduce.case import Case, Editor, Suspects, is_burst, tidy, together, without
from loadgen.reduce.oracle import Oracle

Edit = Callable[[Request], Request]
_PRECISION = 1.03  # a threshold is found to within this factor. Each further halving costs a trial.
_TEMPLATE_ROOM = 64  # tokens that a chat template may add to a user's own text
_FEW = 4  # up to this many requests are tuned one by one


class Passes:
    """Always holds the smallest case that has failed the same way."""

    def __init__(self, case: Case, oracle: Oracle, editor: Editor, on_better: Callable[[Case], None]) -> None:
        self.history = [case]
        # By a request's index, the longest that was seen not to show the failure.
        self.short_inputs: dict[int, Below] = {}
        self.short_outputs: dict[int, Below] = {}
        self._oracle = oracle
        self._editor = editor
        self._on_better = on_better

    @property
    def best(self) -> Case:
        return self.history[-1]

    async def offer(self, candidate: Iterable[Request]) -> bool:
        calls = list(candidate)
        if not calls:
            return False
        case = tidy(calls)
        if case == self.best:
            return True
        if not await self._oracle.fails(case):
            return False
        self.history.append(case)
        self._on_better(case)
        return True

    async def likely_cuts(self, suspects: Suspects) -> None:
        """What public reports show to be the usual culprits, smallest first."""
        failed = [suspects.failed] if suspects.failed else []
        hang_ups = [request for request in self.best if request.hang_up_tokens is not None]
        guesses = [failed, hang_ups[-1:], _longest_and_greediest(suspects.in_flight or self.best), suspects.in_flight]
        for guess in guesses:
            if 0 < len(guess) < len(self.best) and await self.offer(together(map(_unwaiting, guess))):
                return

    async def simplify(self) -> None:
        await self._timing()
        await self._shortest_prefix()
        # Making requests alike comes before delta debugging: interchangeable ones need no trial each.
        await self._each(self._plain)
        await self._parameters()
        if not await self.offer(map(self._editor.small, self.best)):
            await self._even_out()
        await self._delta_debug()
        # Now that they are few, each can be simplified by itself.
        await self._timing()
        await self._each(self._plain)
        await self._parameters()
        await self._lengths()
        await self._each(self._plain)
        await self._delta_debug()

    async def is_sequential(self) -> bool:
        """Whether it fails one request at a time: history, not load."""
        one_by_one = (replace(request, at=0.0, ceiling=1, waits=False) for request in self.best)
        return len(self.best) > 1 and await self.offer(one_by_one)

    async def _each(self, edit: Edit) -> bool:
        """Try an edit on every request at once, and among a few, on each by itself."""
        if await self.offer(map(edit, self.best)):
            return True
        if 1 < len(self.best) <= _FEW:
            for place in range(len(self.best)):
                await self._edit_at([place], edit)
        return False

    async def _edit_at(self, places: Iterable[int], edit: Edit) -> bool:
        return await self.offer(self._edited_at(places, edit))

    def _edited_at(self, places: Iterable[int], edit: Edit) -> Case:
        edited = list(self.best)
        for place in places:
            edited[place] = edit(edited[place])
        return tidy(edited)

    async def _timing(self) -> None:
        if len(self.best) > 1:
            # The ceiling stays: more at once than the original had would find failures of its own.
            await self.offer(together(self.best))

    async def _shortest_prefix(self) -> None:
        calls = list(self.best)
        if is_burst(self.best):
            calls.sort(key=lambda request: (request.hang_up_tokens is None, -request.input_tokens, -request.tokens))
        passing = 0
        failing = len(calls)
        middle = failing - 1  # an incident is often just one request over the limit, so look near the top first
        while failing - passing > 1:
            if await self.offer(calls[:middle]):
                failing = middle
            else:
                passing = middle
            middle = (passing + failing) // 2

    async def _delta_debug(self) -> None:
        chunk = len(self.best) // 2
        while chunk and len(self.best) > 1:
            start = 0
            while start < len(self.best):
                if not await self.offer(without(self.best, range(start, start + chunk))):
                    start += chunk
            chunk //= 2

    def _plain(self, request: Request) -> Request:
        if request.kind == PLAIN:
            return request
        calibration = self._editor.calibration
        tokens = request.input_tokens
        # The length of a user's text is a guess, so filler keeps clear of the window, unless that is one too.
        guessed = request.own_text or request.estimated
        if guessed and (calibration.window_known or request.tokens <= calibration.window):
            tokens = min(tokens, calibration.window - request.answer_tokens - _TEMPLATE_ROOM)
        return self._editor.plain(request, tokens, request.index)

    async def _parameters(self) -> None:
        editor = self._editor
        if not await self._each(_without_hang_up):
            await self._each(_with_early_hang_up)
        await self._each(_without_pause)
        names = {"model"}.union(*map(editor.options, self.best))
        if not await self.offer(editor.without(request, names) for request in self.best):
            for name in sorted(names):
                await self._each(partial(editor.without, names={name}))
        await self._each(editor.on_usual_route)

    async def _even_out(self) -> None:
        """If only the sum matters, equal requests are interchangeable, and their lengths one number to tune."""
        if len(self.best) <= 2 or any(request.kind != PLAIN for request in self.best):
            return
        editor = self._editor
        prompt = math.ceil(fmean(request.input_tokens for request in self.best))
        answer = int(fmean(request.answer_tokens for request in self.best))
        await self.offer(editor.with_output(editor.with_input(request, prompt), answer) for request in self.best)

    async def _lengths(self) -> None:
        groups = self._tuned_together()
        for places in groups:
            await self._edit_at(places, self._editor.small_answer)
            await self._edit_at(places, self._editor.small_prompt)
        for places in groups:
            await self._shortest_input(places)
        for places in groups:
            await self._shortest_output(places)

    def _tuned_together(self) -> list[list[int]]:
        places = list(range(len(self.best)))
        alike = len({(request.input_tokens, request.output_tokens) for request in self.best}) == 1
        if len(places) > _FEW or (alike and len(places) > 2):
            return [places]
        return [[place] for place in places]

    async def _shortest_input(self, places: list[int]) -> None:
        chosen = [self.best[place] for place in places]
        longest = max(request.input_tokens for request in chosen)
        if below := await self._bisect(places, self._editor.capped_input, self._editor.small_input, longest):
            self.short_inputs |= {request.index: below for request in chosen}

    async def _shortest_output(self, places: list[int]) -> None:
        chosen = [self.best[place] for place in places]
        shortest = max(map(self._editor.small_output, chosen))
        longest = max(request.answer_tokens for request in chosen)
        if below := await self._bisect(places, self._editor.capped_output, shortest, longest):
            self.short_outputs |= {request.index: below for request in chosen}

    async def _bisect(self, places: list[int], capped: Callable[..., Request], low: int, high: int) -> Below | None:
        """The highest cap that does not show the failure, if the requests need more than `low`."""
        if high <= low:
            return None
        while high > max(low + 1, low * _PRECISION):
            middle = (low + high) // 2
            if await self._edit_at(places, partial(capped, tokens=middle)):
                high = middle
            else:
                low = middle
        score = self._oracle.score(self._edited_at(places, partial(capped, tokens=low)))
        return Below(low, score.instead) if score.attempts and not score.reproduced else None


def _longest_and_greediest(pool: Case) -> list[Request]:
    """The mixed-batch bug checks one request's prompt against another's limit."""
    longest = max(pool, key=lambda request: request.input_tokens)
    others = [request for request in pool if request is not longest]
    if not others:
        return [longest]
    return [longest, max(others, key=lambda request: (request.answer_tokens, -request.input_tokens))]


def _without_hang_up(request: Request) -> Request:
    return replace(request, hang_up_tokens=None, hang_up_s=None)


def _without_pause(request: Request) -> Request:
    return replace(request, read_pause_s=None)


def _unwaiting(request: Request) -> Request:
    return replace(request, waits=False)


def _with_early_hang_up(request: Request) -> Request:
    if request.stream and request.hang_up_tokens:
        return replace(request, hang_up_tokens=1)
    return request

"""From a recorded failure to a confirmed minimal case, and what the trials showed about it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from loadgen.experiments.shrink.edits import PLAIN, Editor
from loadgen.experiments.shrink.oracle import Case, Oracle, Score, is_burst
from loadgen.experiments.shrink.search import Search, size, tidy
from loadgen.model import Request

FIRST_TRIES = 12  # a failure that shows one time in three is missed less than once in a hundred
CONFIRMATIONS = 5


@dataclass
class Reduction:
    """Kept up to date, so that a run cut short still has something true to say."""

    case: Case = ()
    score: Score = field(default_factory=Score)
    finished: bool = False
    alone: str | None = None  # "pass", or "other" if one fails alone in a different way
    token_budget: bool = False
    passes: dict[tuple[int, str], int] = field(default_factory=dict)


class Reducer:
    def __init__(self, oracle: Oracle, editor: Editor, on_change: Callable[[Reduction], None]) -> None:
        self.state = Reduction()
        self._oracle, self._editor, self._on_change = oracle, editor, on_change

    async def reproduces(self, case: Case) -> bool:
        """Whether it fails at all, and how often."""
        oracle = self._oracle
        if not await oracle.fails(case, FIRST_TRIES):
            return False
        self._hold(case)
        score = oracle.score(case)
        while score.reproduced < (2 if score.reproduced == score.attempts else 4) and score.attempts < 2 * FIRST_TRIES:
            await oracle.attempt(case)
        if score.reproduced < score.attempts:
            oracle.learn_rate(score.reproduced, score.attempts)
        return True

    async def reduce(self, case: Case, failed: Request | None = None, in_flight: Case = ()) -> bool:
        """False if the small case would not fail again: earlier trials had worn the server."""
        oracle, search = self._oracle, Search(case, self._oracle, self._editor, self._hold)
        self.state.passes = search.passes
        await search.likely_cuts(failed, in_flight)
        for _ in range(3):
            await search.simplify()
            if await search.is_sequential():
                await search.simplify()
            score = await self._confirm(search.best)
            if score.reproduced == score.attempts or (oracle.repeats == 1 and await self._firm_up(search)):
                break
            if not score.reproduced and oracle.repeats == 1:
                return False
            if not oracle.learn_rate(score.reproduced, score.attempts) and score.reproduced:
                break
        while not self.state.score.reproduced and len(search.history) > 1:  # its one failure was luck
            search.history.pop()
            await self._confirm(search.best)
        await self._check_alone(search)
        self.state.token_budget = await self._is_token_budget(search.best)
        self.state.finished = True
        self._on_change(self.state)
        return bool(self.state.score.reproduced)

    def _hold(self, case: Case, score: Score | None = None) -> None:
        self.state.case, self.state.score = case, score or self._oracle.score(case)
        self._on_change(self.state)

    async def _confirm(self, case: Case, give_up_early: bool = False) -> Score:
        """Counted afresh: the attempt that made a case the best one is a biased sample."""
        score = Score()
        while score.attempts < max(CONFIRMATIONS, 2 * self._oracle.repeats):
            score.reproduced += await self._oracle.attempt(case)
            score.attempts += 1
            if give_up_early and score.reproduced < score.attempts:
                return score
        self._hold(case, score)
        return score

    async def _firm_up(self, search: Search) -> bool:
        """A case right at a threshold fails only sometimes. One a little larger makes a better reproducer."""
        editor, best = self._editor, search.best

        def padded(request: Request, prompt: float, answer: float) -> Request:
            larger = editor.with_input(request, round(request.input_tokens * prompt))
            larger = editor.with_output(larger, round((request.output_tokens or 0) * answer))
            return larger if size(larger) <= editor.calibration.window * 0.98 else request

        candidates = [tuple(padded(request, *by) for request in best) for by in ((1.04, 1.04), (1.15, 1.5), (1.15, 4))]
        for case in (*candidates, *[case for case in reversed(search.history[:-1]) if len(case) <= len(best) + 1][:3]):
            if case != best and (score := await self._confirm(case, give_up_early=True)).reproduced == score.attempts:
                search.history.append(case)
                return True
        return False

    async def _check_alone(self, search: Search) -> None:
        if len(search.best) == 1:
            return
        singles = [tidy([request]) for request in search.best]
        for single in singles:
            if await search.offer(single):
                await search.simplify()
                await self._confirm(search.best)
                return
        self.state.alone = "other" if any(self._oracle.score(single).other for single in singles) else "pass"

    async def _is_token_budget(self, case: Case) -> bool:
        """It is, if the same tokens spread over more requests fail too, and fewer tokens over as many pass."""
        editor, count = self._editor, len(case) + 1
        if not is_burst(case) or any(r.kind != PLAIN for r in case) or all(editor.small(r) == r for r in case):
            return False
        prompt, answer = sum(r.input_tokens for r in case), sum(r.output_tokens or 0 for r in case)

        def spread(prompts: float, answers: float) -> Case:
            model = editor.with_output(case[0], max(editor.small_output(case[0]), round(answers / count)))
            return tuple(editor.plain(model, -int(-prompts // count), place) for place in range(count))

        # The first spread keeps each answer as long, since shorter ones might no longer overlap.
        same, fewer = spread(prompt * 1.01, answer * count / len(case)), spread(prompt * 0.8, answer * 0.8)
        if size(same[0]) > max(editor.calibration.window, *map(size, case)) or len(case) == 1:
            return False
        return await self._oracle.fails(same) and not await self._oracle.fails(fewer)

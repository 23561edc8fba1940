"""From a recorded failure to a confirmed minimal case, and what the trials showed about it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from loadgen.model.executor import Executor, TrialResult
from loadgen.model.failure import Occurrence
from loadgen.model.finding import Below, Finding, Instead, Limit, Threshold, Timing, Traits
from loadgen.model.request import CANARY, PLAIN, Request, waves_of
from loadgen.reduce.case import Case, Editor, Suspects, is_burst, repeated, tidy, without
from loadgen.reduce.oracle import Likeness, Oracle, Score
from loadgen.reduce.passes import Passes
from loadgen.reduce.quotes import quotes_of, unquoted

# From a recorded failure to a confirmed minimal case, and what the trials showed about it.


FIRST_TRIES = 12  # a failure that shows one time in three is missed less than once in a hundred
_CONFIRMATIONS = 5
# Reproductions before the search starts: to believe that it always fails, or to estimate how often it does.
_TO_BELIEVE = 2
_TO_ESTIMATE = 4
_ROUNDS = 3  # of simplifying, each with more repeats than the last
_PADDINGS = ((1.04, 1.04), (1.15, 1.5), (1.15, 4))  # of the prompt and the answer, the slightest first
_PADDED_WINDOW = 0.98  # counts are not exact, and padding must not make a request invalid
_EARLIER_CASES = 3
_REPETITIONS = (1, 2, 4, 16, 64)  # few steps, since each costs restarts and the excess is soon cut off again
_LONGEST_HISTORY = 20_000  # requests, all of which are held in memory
_SAME_TOKENS = 1.01  # spreading rounds down
_FEWER_TOKENS = 0.8


@dataclass
class Reduction:
    """Kept up to date, so that a run cut short still has something true to say."""

    case: Case = ()
    score: Score = field(default_factory=Score)
    finished: bool = False
    alone: Instead | None = None
    one_fewer: Instead | None = None
    fewer_tokens: Instead | None = None  # set if it is a token budget
    short_inputs: dict[int, Below] = field(default_factory=dict)
    short_outputs: dict[int, Below] = field(default_factory=dict)


class Reducer:
    def __init__(self, oracle: Oracle, editor: Editor, on_change: Callable[[Reduction], None]) -> None:
        self.state = Reduction()
        self._oracle = oracle
        self._editor = editor
        self._on_change = on_change

    async def reproduces(self, case: Case) -> bool:
        """Whether it fails at all, and how often."""
        oracle = self._oracle
        if not await oracle.fails(case, FIRST_TRIES):
            return False
        self._hold(case)
        score = oracle.score(case)
        while score.reproduced < (_TO_BELIEVE if score.always else _TO_ESTIMATE) and score.attempts < 2 * FIRST_TRIES:
            await oracle.attempt(case)
        if not score.always:
            oracle.learn_rate(score)
        return True

    async def long_enough(self, case: Case) -> Case:
        """An incident may hold only the end of the history that a fresh server needs. Then it is sent many times."""
        for times in _REPETITIONS:
            longer = repeated(case, times)
            if len(longer) <= _LONGEST_HISTORY and await self._oracle.fails(longer, _TO_BELIEVE):
                return longer
        return case

    async def reduce(self, suspects: Suspects) -> bool:
        """False if the small case would not fail again: earlier trials had worn the server."""
        passes = Passes(suspects.case, self._oracle, self._editor, self._hold)
        self.state = Reduction(self.state.case, self.state.score)
        self.state.short_inputs = passes.short_inputs
        self.state.short_outputs = passes.short_outputs
        await passes.likely_cuts(suspects)
        if not await self._simplify(passes):
            return False
        while not self.state.score.reproduced and len(passes.history) > 1:  # its one failure was luck
            passes.history.pop()
            await self._confirm(passes.best)
        await self._check_alone(passes)
        self.state.one_fewer = self._with_one_fewer(passes.best)
        self.state.fewer_tokens = await self._under_token_budget(passes.best)
        self.state.finished = True
        self._on_change(self.state)
        return bool(self.state.score.reproduced)

    async def _simplify(self, passes: Passes) -> bool:
        """A result that fails only sometimes shows that candidates were given up too soon, so go round again."""
        oracle = self._oracle
        for _ in range(_ROUNDS):
            await passes.simplify()
            if await passes.is_sequential():
                await passes.simplify()
            score = await self._confirm(passes.best)
            seemed_certain = oracle.repeats == 1
            if score.always or (seemed_certain and await self._firm_up(passes)):
                break
            may_be_wear = oracle.can_restart and not oracle.fresh
            if not score.reproduced and (seemed_certain or may_be_wear):
                return False
            if not oracle.learn_rate(score) and score.reproduced:
                break
        return True

    def _hold(self, case: Case, score: Score | None = None) -> None:
        self.state.case = case
        self.state.score = score or self._oracle.score(case)
        self._on_change(self.state)

    async def _confirm(self, case: Case, give_up_early: bool = False) -> Score:
        """Counted afresh: the attempt that made a case the best one is a biased sample.

        Earlier trials may have done part of the work, so the first attempt gets a fresh server.
        Restarts are slow, so the others get one only once an attempt has missed.
        """
        score = Score()
        while score.attempts < max(_CONFIRMATIONS, 2 * self._oracle.repeats):
            score.reproduced += await self._oracle.attempt(case, fresh=not (score.attempts and score.always))
            score.fresh = self._oracle.score(case).fresh
            score.attempts += 1
            if give_up_early and not score.always:
                return score
        self._hold(case, score)
        return score

    async def _firm_up(self, passes: Passes) -> bool:
        """A case right at a threshold fails only sometimes. One a little larger makes a better reproducer."""
        best = passes.best
        padded = [tuple(self._padded(request, *factors) for request in best) for factors in _PADDINGS]
        earlier = [case for case in reversed(passes.history[:-1]) if len(case) <= len(best) + 1]
        for case in padded + earlier[:_EARLIER_CASES]:
            if case != best and (await self._confirm(case, give_up_early=True)).always:
                passes.history.append(case)
                return True
        return False

    def _padded(self, request: Request, prompt: float, answer: float) -> Request:
        editor = self._editor
        larger = editor.with_input(request, round(request.input_tokens * prompt))
        larger = editor.with_output(larger, round(request.answer_tokens * answer))
        return larger if larger.tokens <= editor.calibration.window * _PADDED_WINDOW else request

    async def _check_alone(self, passes: Passes) -> None:
        if len(passes.best) == 1:
            return
        singles = [tidy([request]) for request in passes.best]
        for single in singles:
            if await passes.offer(single):
                await passes.simplify()
                await self._confirm(passes.best)
                return
        self.state.alone = "other" if any(self._oracle.score(single).other for single in singles) else "pass"

    def _with_one_fewer(self, case: Case) -> Instead | None:
        """From the trials that the search has made. None if it made none."""
        if len(case) == 1 or not is_burst(case):
            return None
        scores = (self._oracle.score(tidy(without(case, range(place, place + 1)))) for place in range(len(case)))
        return next((score.instead for score in scores if score.attempts and not score.reproduced), None)

    async def _under_token_budget(self, case: Case) -> Instead | None:
        """It is one, if the same tokens spread over more requests fail too, and fewer tokens over as many do not."""
        if not self._needs_only_length(case):
            return None
        prompts = sum(request.input_tokens for request in case)
        answers = sum(request.answer_tokens for request in case)
        # The first spread keeps each answer as long, since shorter ones might no longer overlap.
        same = self._spread(case, prompts * _SAME_TOKENS, answers * (len(case) + 1) / len(case))
        fewer = self._spread(case, prompts * _FEWER_TOKENS, answers * _FEWER_TOKENS)
        if same[0].tokens > max(self._editor.calibration.window, *(request.tokens for request in case)):
            return None
        if not await self._oracle.fails(same) or await self._oracle.fails(fewer):
            return None
        return self._oracle.score(fewer).instead

    def _needs_only_length(self, case: Case) -> bool:
        if len(case) == 1 or not is_burst(case) or any(request.kind != PLAIN for request in case):
            return False
        return any(self._editor.small(request) != request for request in case)

    def _spread(self, case: Case, prompts: float, answers: float) -> Case:
        """Those tokens, over one request more."""
        editor = self._editor
        count = len(case) + 1
        model = editor.with_output(case[0], max(editor.small_output(case[0]), round(answers / count)))
        return tuple(editor.plain(model, math.ceil(prompts / count), index) for index in range(count))


# What a reduction's trials showed.


_ROUNDING_TOKENS = 2  # a prompt this little above the smallest is the smallest, counted another way


def finding_of(state: Reduction, editor: Editor) -> Finding:
    case = state.case
    traits = tuple(_traits(request, state, editor) for request in case)
    return Finding(
        requests=traits,
        prompt_tokens=sum(request.input_tokens for request in case),
        all_tokens=sum(request.tokens for request in case),
        timing=_timing(case),
        limit=_limit(state, traits, editor),
        under_limit=state.fewer_tokens or state.one_fewer,
        alone=state.alone,
        minimal=state.finished,
        attempts=state.score.attempts,
        reproduced=state.score.reproduced,
        only_worn=not (state.score.always or state.score.fresh),
    )


def _timing(case: Case) -> Timing:
    if is_burst(case):
        return "burst"
    waves = waves_of(case)
    if case[0].ceiling == 1 or len(waves) == len(case):
        return "sequence"
    return "waves" if len(waves) > 1 else "recorded"


def _limit(state: Reduction, traits: tuple[Traits, ...], editor: Editor) -> Limit | None:
    if state.fewer_tokens:
        return "tokens"
    case = state.case
    if not state.finished or len(case) == 1 or not is_burst(case):
        return None
    return "requests" if _only_their_number_matters(case, traits, editor) else None


def _only_their_number_matters(case: Case, traits: tuple[Traits, ...], editor: Editor) -> bool:
    """Answers may have to be long, for the requests to overlap. But then all alike."""
    small = all(editor.small_prompt(request) == request for request in case)
    bare = all(each == Traits(prompt=each.prompt, answer=each.answer) for each in traits)
    answers = {max(request.answer_tokens, editor.small_output(request)) for request in case}
    return small and bare and len(answers) == 1


def _traits(request: Request, state: Reduction, editor: Editor) -> Traits:
    if request.kind == CANARY:
        return Traits(canary=True)
    prompt = answer = None
    if request.input_tokens > editor.small_input + _ROUNDING_TOKENS:
        prompt = Threshold(request.input_tokens, state.short_inputs.get(request.index))
    if request.answer_tokens > editor.small_output(request):
        answer = Threshold(request.answer_tokens, state.short_outputs.get(request.index))
    options = editor.options(request)
    if adapter := editor.adapter(request):
        options["model"] = adapter
    if request.api:
        options["api"] = request.api
    if request.read_pause_s:
        options["read_pause_s"] = request.read_pause_s
    return Traits(
        prompt=prompt,
        answer=answer,
        options=tuple((name, json.dumps(value)) for name, value in options.items()),
        own_messages=None if request.kind == PLAIN else editor.messages(request),
        hang_up_tokens=request.hang_up_tokens,
        hangs_up_on_time=request.hang_up_s is not None,
    )


# The whole search: reproduce, reduce, and start again on fresh servers if wear misled it.


@dataclass(frozen=True)
class Best:
    """The smallest case so far."""

    case: Case
    finding: Finding
    wanted: Occurrence
    proof: TrialResult  # a trial in which it failed
    repeats: int  # attempts that it may take to show


@dataclass(frozen=True)
class Shrunk:
    best: Best | None  # None if the failure never showed
    other: Occurrence | None  # a different failure that did

    @property
    def confirmed(self) -> bool:
        return bool(self.best and self.best.finding.reproduced)


class ShrinkListener(Protocol):
    def on_trial(self, result: TrialResult, case: Case, how: Likeness) -> None: ...
    def on_best(self, best: Best) -> None: ...
    def on_starting_afresh(self) -> None: ...


async def shrink(
    executor: Executor,
    wanted: Occurrence,
    suspects: Suspects,
    editor: Editor,
    listener: ShrinkListener,
    fresh: bool = False,
) -> Shrunk:
    """`fresh`: history is known to matter, so every trial gets a restarted server."""
    quotes = quotes_of(filter(None, (suspects.failed, *suspects.in_flight)))
    oracle = Oracle(executor, unquoted(wanted, quotes.masked_error), listener.on_trial, fresh)
    best: Best | None = None

    def keep(state: Reduction) -> None:
        nonlocal best
        if proof := oracle.proof(state.case):
            best = Best(state.case, finding_of(state, editor), oracle.wanted, proof, oracle.repeats)
            listener.on_best(best)

    reducer = Reducer(oracle, editor, keep)
    misled = await reducer.reproduces(suspects.case) and not await reducer.reduce(suspects)
    if misled and executor.can_restart and not fresh:
        listener.on_starting_afresh()
        oracle.start_afresh()
        case = await reducer.long_enough(suspects.case)
        if await reducer.reproduces(case):
            await reducer.reduce(Suspects(case))
    return Shrunk(best, oracle.other)

"""What a reduction's trials showed."""

import json

from loadgen.model.finding import Finding, Limit, Threshold, Timing, Traits
from loadgen.model.request import CANARY, PLAIN, Request
from loadgen.model.waves import waves_of
from loadgen.search.shrink.case import Case, is_burst
from loadgen.search.shrink.edits import Editor
from loadgen.search.shrink.reduce import Reduction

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

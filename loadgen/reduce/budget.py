"""Tells a limit on the tokens in flight from a limit on requests, or on the length of one request."""

import math

from loadgen.reduce.case import Case, Editor, R
from loadgen.reduce.trials import CachedTest, Instead, P

_MORE_REQUESTS = 1.5  # the tokens are spread over this many times the requests
_FEWER_TOKENS = 0.8  # this share of the tokens should pass


async def check_token_budget(
    case: Case[R], test: CachedTest[R, P], editor: Editor[R], most_requests: int
) -> Instead | None:
    """Test whether a minimal case fails because of its total of tokens, however they are spread.

    If so, the same tokens in more requests fail too, and a fifth fewer tokens in as many requests do not.
    Return what that last case did, or None if the failure is not a token budget.
    """
    requests, *later_waves = case
    count = min(most_requests, max(len(requests) + 1, int(_MORE_REQUESTS * len(requests))))
    if later_waves or not 1 < len(requests) < count or all(editor.short(each) == each for each in requests):
        return None
    model = editor.without_delay(max(requests, key=editor.tokens))
    prompts = sum(map(editor.prompt_tokens, requests))
    answers = sum(map(editor.answer_tokens, requests))

    def spread(prompts: float, answers: float) -> Case[R]:
        request = editor.with_prompt(model, max(editor.small_prompt(model), math.ceil(prompts / count)))
        request = editor.with_answer(request, max(editor.small_answer(model), math.ceil(answers / count)))
        return editor.tidy([[request] * count])

    # The case may be right at the limit, so the spread case is a little over it.
    # Where the prompts hold the tokens, each answer stays as long as it was, or the requests might not overlap.
    over = editor.precision
    if not await test.fails(spread(prompts * over, answers * (count / len(requests) if prompts > answers else over))):
        return None
    fewer = spread(prompts * _FEWER_TOKENS, answers * _FEWER_TOKENS)
    await test.fails(fewer)
    return test.score(fewer).instead

"""What is said of the checks, and of the answers that they found wrong."""

from loadgen.units import plural

EXAMINING = "sending suspect answers again, alone and under load"

WHAT = {
    "empty": "it gave empty answers",
    "garbage": "its answers turned to garbage",
    "schema": "its answers broke their schema",
    "choices": "its answers lost choices",
    "logprobs": "its logprobs were missing or NaN",
    "stop": "its answers ran past a stop string",
    "usage": "its token counts were wrong",
    "crosstalk": "an answer held another request's text",
    "drift": "its answers were not those that it gives when idle",
    "vectors": "its vectors were missing, misshapen or not numbers",
}
WHY_OFF = {
    "switched_off": "--no-check-content was given",
    "not_asked": "it needs --check-content",
    "no_answer": "the idle server refused a canary, or said nothing to it",
    "unrepeatable": "the idle server does not repeat its own greedy answers",
    "reasons_first": "the model reasons before it answers, so rounding could change its whole answer",
    "no_text": "loadgen reads no text in this API's answers",
    "not_in_version": "the version that made this run did not have it",
}
_LOOKED = {
    "empty": "had no text",
    "garbage": "looped or made no sense",
    "schema": "broke a schema",
    "choices": "had fewer choices than asked",
    "logprobs": "lacked logprobs",
    "stop": "ran past a stop string",
    "usage": "had odd token counts",
    "drift": "differed from the idle server's",
    "vectors": "had vectors of zeros, or all alike",
}
# Runs of format 1 hold these.
_WARNED = {
    "degenerate": "degenerate, unlike the idle server's",
    "invalid_json": "not valid JSON under a schema",
}
_EXAMPLE = 120


def looked(check: str) -> str:
    return _LOOKED.get(check, "fell short of their forced length")


def not_blamed(check: str, count: int, example: str, habit: bool) -> str:
    if check not in _LOOKED:
        return f"{plural(count, 'answer')} {_WARNED.get(check, f'flagged by the {check} check')}, such as: {example}"
    why = "The idle server does that too" if habit else "Load was not shown to be the cause"
    return f"{plural(count, 'answer')} {_LOOKED[check]} ({example[:_EXAMPLE]}). {why}, so it is not counted."

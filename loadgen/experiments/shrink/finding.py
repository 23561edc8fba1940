"""What the trials showed, in words."""

import json
from collections import Counter

from loadgen.experiments.shrink.edits import PLAIN, Editor
from loadgen.experiments.shrink.oracle import is_burst
from loadgen.experiments.shrink.reduce import Reduction
from loadgen.experiments.shrink.search import size
from loadgen.model import Request
from loadgen.text import one_line
from loadgen.units import plural


def limit_of(state: Reduction, editor: Editor) -> str | None:
    """requests or tokens, where the trials showed a limit on one of them."""
    case = state.case
    if state.token_budget:
        return "tokens"
    bare = all(editor.small(r, answer=False) == r and not _traits(r, state, editor, lengths=False) for r in case)
    alike = len({max(request.output_tokens or 0, editor.small_output(request)) for request in case}) == 1
    return "requests" if state.finished and len(case) > 1 and is_burst(case) and bare and alike else None


def finding(state: Reduction, editor: Editor) -> str:
    """Reads on from "The failure"."""
    case, count, limit = state.case, len(state.case), limit_of(state, editor)
    prompts = sum(request.input_tokens for request in case)
    how = "at once" if is_burst(case) else "one after another" if case[0].ceiling == 1 else "on their recorded timing"
    if not state.finished:
        parts = [f"still shows with {plural(count, 'request')} of {prompts:,} prompt tokens in all"]
        parts.append("the search was cut short, so a smaller case may exist")
    elif limit == "tokens":
        parts = [
            f"is a token budget, not a limit on requests: it needs about {prompts:,} prompt tokens in flight "
            f"({sum(map(size, case)):,} with the answers), here as {count} requests at once",
            f"{count + 1} requests with as many tokens fail too, and pass with a fifth fewer",
        ]
    elif limit == "requests":
        parts = [f"is a limit on requests in flight: it needs {count} requests at once, however small their prompts"]
        parts.append(f"{count - 1} {'passes' if count == 2 else 'pass'}")
    elif count == 1:
        parts = [f"needs no load, as one request is enough: {_describe(case[0], state, editor)}"]
    else:
        groups = Counter(_describe(request, state, editor) for request in case)
        listed = [
            text if n == 1 else text.replace("one with", f"{n} with").replace("any small request", f"{n} small ones")
            for text, n in list(groups.items())[:4]
        ]
        listed += ["others"] if len(groups) > 4 else []
        parts = [f"needs {count} requests {how}: {', and '.join(listed)}"]
        if how == "one after another":
            parts.append("it depends on history, not on load")
    if state.alone:
        parts.append("each passes alone" if state.alone == "pass" else "alone, one of them fails in another way")
    return "; ".join([*parts, f"{state.score.reproduced} of {plural(state.score.attempts, 'attempt')}"])


def _describe(request: Request, state: Reduction, editor: Editor) -> str:
    traits = _traits(request, state, editor)
    return "one with " + " and ".join(traits) if traits else "any small request"


def _traits(request: Request, state: Reduction, editor: Editor, lengths: bool = True) -> list[str]:
    def passing(side: str) -> str:
        below = state.passes.get((request.index, side))
        return f" ({below:,} passes)" if below else ""

    traits = []
    if lengths and request.input_tokens > editor.small_input + 2:
        traits.append(f"a prompt of at least {request.input_tokens:,} tokens{passing('input')}")
    if lengths and (request.output_tokens or 0) > editor.small_output(request):
        traits.append(f"max_tokens of at least {request.output_tokens:,}{passing('output')}")
    options = editor.options(request) | ({"model": model} if (model := editor.model(request)) else {})
    traits += [one_line(f"{name}={json.dumps(value)}", 60) for name, value in options.items()]
    if request.kind != PLAIN:
        traits.append(f"a conversation of {n} messages" if (n := editor.messages(request)) > 1 else "its own text")
    if (after := request.hang_up_tokens) is not None:
        traits.append(f"a hang-up after {plural(after, 'token')}" if after else "a hang-up before the first token")
    return traits

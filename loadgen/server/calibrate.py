"""Learn from the idle server which fields it takes and how it counts."""

import re
from collections.abc import Awaitable, Callable

from loadgen.model import Calibration, Dialect, Record, Request
from loadgen.server.probe import CONTROL_WORDS, Prober, Solo
from loadgen.workload import prompts

CONTROL_TOKENS = 16
_FORCES = ("vllm", "llamacpp", "sglang", "tensorrt_llm", "triton", "loadgen")
_CANNOT_FORCE = ("tgi", "library", "ollama", "openai")  # they drop or refuse the fields
Send = Callable[[Request], Awaitable[Solo]]


def other_spelling(dialect: Dialect, refused: Record, api_chosen: bool) -> bool:
    """Change the dialect where the refusal of a control shows how. True if it changed."""
    said = refused.error or ""
    if dialect.api == "triton":
        if dialect.decoupled and "decoupled" in said and refused.stream:
            dialect.decoupled = dialect.stream = False
            return True
    elif "max_completion_tokens" in said and dialect.limit_field == "max_tokens":
        dialect.limit_field = "max_completion_tokens"
        return True
    elif dialect.api == "chat" and not api_chosen and not re.search("model.*(exist|found)", said, re.I):
        if refused.status in (404, 405) or re.search("chat.template|not a chat model", said, re.I):
            dialect.api = "completions"
            return True
    return False


async def negotiate(prober: Prober, send: Send, plain: Solo) -> Solo:
    """Switch on the usage and length-forcing fields that the server takes. Returns the last answer."""
    dialect, idle = prober.job.dialect, prober.job.calibration
    answer = plain
    if dialect.api != "triton":
        fields = (None,) if dialect.server in _CANNOT_FORCE else ("ignore_eos", "min_tokens", None)
        for usage, field in [(u, f) for u in ((True, False) if dialect.stream else (False,)) for f in fields]:
            dialect.usage_option, dialect.force_field = usage, field
            answer = await send(prober.control(CONTROL_TOKENS, forced=True)) if usage or field else plain
            refused = answer.record.outcome in ("rejected", "server_error") and not answer.record.output_tokens
            if not refused and (not answer.ok or not field or _full(answer)):
                break
    if answer.ok:
        # A model that ran to the limit unforced proves little: base and reasoning models do that anyway.
        talks_on = _full(plain) and (dialect.api == "completions" or answer.reasoned)
        idle.honours_length = (
            bool(dialect.force_field) and _full(answer) and (dialect.server in _FORCES or not talks_on)
        )
        record = answer.record
        idle.idle_ttft_s = (record.ttft_ms or (record.latency_ms or 0) / CONTROL_TOKENS) / 1000
        idle.idle_tpot_s = (record.tpot_ms or (record.latency_ms or 0) / CONTROL_TOKENS) / 1000
    return answer


def _full(answer: Solo) -> bool:
    return (answer.record.output_tokens or 0) >= CONTROL_TOKENS * (
        0.9 if answer.record.token_source == "server" else 0.7
    )


def ruler(prober: Prober, tokens: int) -> tuple[Request, int]:
    """A prompt long enough to measure tokens per word, and short enough to fit whatever they are."""
    words, index = max(CONTROL_WORDS + 20, tokens // 3), next(prober.indexes)
    message = {"role": "user", "content": prompts.prompt(prober.job.seed, index, words)}
    return Request(
        index=index,
        kind="ruler",
        messages=[message],
        input_tokens=words,
        output_tokens=2,
        forced=True,
        params=prober.params,
    ), words


def fit_counts(calibration: Calibration, control_tokens: int, words: int, tokens: int) -> None:
    """Two counted prompts give the template's overhead and the tokens in a word."""
    added = words - CONTROL_WORDS
    ratio = (tokens - control_tokens) / added
    if not 0.5 <= ratio <= 4:  # its counts do not follow the prompt
        return
    # The first word has no space before it, and may be two or three tokens.
    if abs(tokens - control_tokens - added) <= 2:
        calibration.overhead = max(0, control_tokens - CONTROL_WORDS, tokens - words)
    else:
        calibration.tokens_per_word = round(ratio, 4)
        calibration.overhead = max(0, round(tokens - words * ratio))

"""Logprobs, in the form of the chat API or of the older completions API."""

from itertools import zip_longest
from typing import Any

from loadgen.protocols.answer import Token
from loadgen.protocols.discovery import field, objects


def read_logprobs(said: Any) -> list[Token]:
    if steps := objects(field(said, "content")):
        return [_token(step.get("token"), step.get("logprob"), _pairs(step.get("top_logprobs"))) for step in steps]
    columns = [_as_list(field(said, name)) for name in ("tokens", "token_logprobs", "top_logprobs")]
    return [_token(text, logprob, rivals) for text, logprob, rivals in zip_longest(*columns)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _pairs(rivals: Any) -> dict[str, Any]:
    return {str(rival.get("token")): rival.get("logprob") for rival in reversed(objects(rivals))}


def _token(text: Any, logprob: Any, rivals: Any) -> Token:
    text = text if isinstance(text, str) else ""
    known = ({text: logprob} | (rivals if isinstance(rivals, dict) else {})).items()
    return Token(
        text=text,
        logprob=logprob if isinstance(logprob, int | float) else None,
        rivals={rival: value for rival, value in known if isinstance(value, int | float)},
    )

"""The two arguments of every check: what the request asked for, and what the server replied."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from loadgen.model.answers import IdleAnswer
from loadgen.protocols.answer import Token, Usage, Vectors

_VECTOR_DIGITS = 5  # far finer than any comparison of two embeddings


@dataclass
class Expected:
    """What one request asks of its answer, whatever its protocol."""

    prompt_tokens: int = 0
    prompt_is_estimate: bool = False
    max_tokens: int = 0  # 0 if there is no limit
    choices: int = 1
    logprobs: bool = False
    stops: Sequence[str] = ()
    schema: Any = None  # the JSON Schema that the content must follow
    tools: Sequence[dict[str, Any]] = ()  # as the chat API lists them
    body: bytes = b""  # the request as it was sent
    find_markers: Callable[[str], Iterable[str]] | None = None  # finds the words that identify a prompt
    idle: IdleAnswer | None = None  # the idle server's answer to the same request


@dataclass
class FunctionCall:
    name: str = ""
    arguments: str = ""


@dataclass
class Completion:
    """This is one choice of a reply, put together from all of its chunks."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[FunctionCall] = field(default_factory=list)
    finish_reason: str | None = None
    chunks: int = 0  # that had text
    reasoning_chunks: int = 0
    tokens: list[Token] = field(default_factory=list)  # the first ones that came with a logprob
    logprob_count: int = 0
    has_nan: bool = False  # among its logprobs
    vector: Sequence[Any] = ()  # the embeddings of the first inputs, end to end

    @property
    def output(self) -> str:
        """The content. If there is none, it is the tool calls' arguments, the reasoning or the embeddings."""
        if self.vector:
            return json.dumps([round(each, _VECTOR_DIGITS) if type(each) is float else each for each in self.vector])
        return self.content or "".join(call.arguments for call in self.tool_calls) or self.reasoning


class Reply:
    """This is a whole answer, in the same form for every protocol, streamed or not."""

    def __init__(
        self, completions: list[Completion], usage: Usage, chunks: int, vectors: Vectors | None, has_choices: bool
    ) -> None:
        self.completions = completions
        self.first = completions[0] if completions else Completion()
        self.usage = usage
        self.chunks = chunks  # that carried a token, even one with no text
        self.vectors = vectors
        self.has_choices = has_choices  # False if the protocol ignores `n`
        self.texts: list[str] = []  # every content, reasoning and tool call that is not empty
        for completion in completions:
            self.texts += filter(None, (completion.content, completion.reasoning))
            for call in completion.tool_calls:
                if call.arguments:
                    self.texts.append(call.arguments)

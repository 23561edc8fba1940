"""An answer as blocks of thought, text or a call, and the stream that opens and closes each in turn."""

import json
from abc import abstractmethod
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from loadgen.sim.apis.base import Call, Event, Json, text_of
from loadgen.sim.generation import Choice
from loadgen.sim.language import Token


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


class Block(NamedTuple):
    place: int  # among the blocks
    kind: Kind
    start: int  # the step of its first token
    tokens: list[Token]

    @property
    def text(self) -> str:
        return text_of(self.tokens)

    @property
    def arguments(self) -> Json:
        """For an API that sends them as an object, which cannot be half of one."""
        try:
            return dict(json.loads(self.text))
        except ValueError:
            return {}


def blocks_of(choice: Choice) -> list[Block]:
    blocks: list[Block] = []
    start = 0
    for thought, run in groupby(choice.tokens, key=lambda token: token.thought):
        tokens = list(run)
        kind = Kind.TEXT
        if thought:
            kind = Kind.THOUGHT
        elif choice.tool and tokens[0].text.startswith("{"):  # a server's parser passes on what is no call as text
            kind = Kind.CALL
        blocks.append(Block(len(blocks), kind, start, tokens))
        start += len(tokens)
    return blocks


class BlockCall(Call):
    """It has one choice. A stream's opening goes out with the first token, as on llama.cpp and Ollama."""

    @property
    def choice(self) -> Choice:
        return self.generation.choices[0]

    @cached_property
    def blocks(self) -> list[Block]:
        return blocks_of(self.choice)

    def token(self, index: int, step: int) -> list[Event]:
        block = next(block for block in reversed(self.blocks) if block.start <= step)
        events: list[Event] = []
        if step == block.start:
            events += self._leave(block.place)
            events += self.open_block(block)
        return events + self.delta(block, self.choice.tokens[step])

    def ending(self) -> list[Event]:
        if not self.stream:
            return [self.whole(self.blocks, finished=True)]
        return self._leave(len(self.blocks)) + self.closing()

    def unfinished(self) -> list[Event]:
        made = self.choice._replace(tokens=self.choice.tokens[: self.generation.steps])
        return [self.whole(blocks_of(made), finished=False)]

    def _leave(self, blocks_sent: int) -> list[Event]:
        if not blocks_sent:
            return self.opening()
        return self.close_block(self.blocks[blocks_sent - 1])

    def opening(self) -> list[Event]:
        return []

    def open_block(self, block: Block) -> list[Event]:
        return []

    @abstractmethod
    def delta(self, block: Block, token: Token) -> list[Event]: ...

    @abstractmethod
    def close_block(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def closing(self) -> list[Event]: ...

    @abstractmethod
    def whole(self, blocks: list[Block], finished: bool) -> Json:
        """The body of an answer that is not streamed."""

"""What the chat and completions protocols share."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.protocols.discovery import Discovery, Pages, Route
from loadgen.protocols.messages import flatten
from loadgen.protocols.openai import models, tokenizer
from loadgen.protocols.openai.events import OpenAiAnswer
from loadgen.protocols.protocol import Protocol

_FORCE_FIELDS = ("ignore_eos", "min_tokens")


class OpenAi(Protocol):
    suffix: str  # its route, after the root
    family = "openai"
    limit_fields = ("max_completion_tokens", "max_tokens")
    minimum_fields = ("min_tokens",)

    def read_path(self, path: str) -> Route | None:
        found = re.fullmatch(rf"(.*?)(/v1)?({self.suffix}|/models)?", path)
        if not found or found[1] == path:
            return None
        return Route(prefix=found[1], root=found[2] or "")

    async def is_served(self, pages: Pages, route: Route) -> bool:
        return bool(await models.listed(pages, route))

    async def discover(self, pages: Pages, route: Route, model: str | None) -> Discovery:
        return await models.discover(pages, route, Dialect(api=self.name, root=models.root_of(route), model=model))

    def path(self, dialect: Dialect, stream: bool) -> str:
        return dialect.root + self.suffix

    def build(self, request: Request, dialect: Dialect, stream: bool) -> Json:
        body: Json = {"model": dialect.model} if dialect.model else {}
        body[self.prompt_field] = request.messages if self.has_roles else flatten(request.messages)
        body[dialect.limit_field] = request.output_tokens
        body["stream"] = stream
        if stream and dialect.usage_option:
            body["stream_options"] = {"include_usage": True}
        if request.forced and dialect.force_field:
            body[dialect.force_field] = True if dialect.force_field == "ignore_eos" else request.output_tokens
        return body | request.params

    def answer(self, request: Request, dialect: Dialect) -> OpenAiAnswer:
        return OpenAiAnswer(request)

    def adapted(self, dialect: Dialect, refused: Record, named: bool) -> Dialect | None:
        if "max_completion_tokens" in refused.said and dialect.limit_field == "max_tokens":
            return replace(dialect, limit_field="max_completion_tokens")
        return None

    async def tokenize(self, pages: Pages, dialect: Dialect, text: str) -> list[int]:
        return await tokenizer.tokenize(pages, dialect, text)

    def richer(self, dialect: Dialect) -> Iterator[Dialect]:
        if dialect.stream:  # an answer that is not streamed has its counts without asking
            for field in (*_FORCE_FIELDS, None):
                yield replace(dialect, usage_option=True, force_field=field)
        for field in _FORCE_FIELDS:
            yield replace(dialect, force_field=field)

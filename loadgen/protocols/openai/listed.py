"""A route that stands beside /v1/models."""

import re

from loadgen.model.endpoint import Dialect
from loadgen.protocols.discovery import Discovery, Pages, Route
from loadgen.protocols.openai import models, tokenizer
from loadgen.protocols.protocol import Protocol


class Listed(Protocol):
    suffix: str  # its route, after the root

    def read_path(self, path: str) -> Route | None:
        found = re.fullmatch(rf"(.*?)(/v1)?({self.suffix}|/models)?", path)
        if not found or found[1] == path:
            return None
        return Route(prefix=found[1], root=found[2] or "")

    async def discover(self, pages: Pages, route: Route, model: str | None) -> Discovery:
        dialect = Dialect(api=self.name, root=models.root_of(route), model=model)
        return await models.discover(pages, route, self.first_spelling(dialect), embeds=self.answers_with == "vectors")

    def path(self, dialect: Dialect, stream: bool) -> str:
        return dialect.root + self.suffix

    async def tokenize(self, pages: Pages, dialect: Dialect, text: str) -> list[int]:
        return await tokenizer.tokenize(pages, dialect, text)

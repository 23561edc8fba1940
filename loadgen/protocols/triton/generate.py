"""/v2/models/NAME/generate and generate_stream"""

import re
from urllib.parse import unquote

from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer
from loadgen.protocols.chat_terms import NEED_ROLES
from loadgen.protocols.discovery import Discovery, Pages, Route
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.triton import inputs, models
from loadgen.protocols.triton.events import TritonAnswer
from loadgen.text import one_line

_PATH = re.compile(
    r"(?P<prefix>.*?)/v2(?:/models(?:/(?P<model>[^/]+)(?P<version>/versions/[^/]+)?"
    r"(?:/(?P<route>generate_stream|generate|infer|config|ready))?)?|/health/(?:ready|live))?"
)
_STREAMS = {"generate": False, "generate_stream": True}
_WRITTEN = ("text_input", "max_tokens", "stream")  # loadgen gives every request these
_ONLY_TEXT = (*NEED_ROLES, "response_format", "logit_bias", "n")  # it answers with one text, and nothing else
_OPENAI_ONLY = ("model", "response_format")  # Triton would take them as parameters, and ignore them


class Generate(Protocol):
    name = "triton"
    family = "triton"
    example_path = "/v2/models/NAME/generate"
    prompt_field = "text_input"
    is_usual = True
    limit_fields = ("max_tokens", "sampling_param_max_tokens", "max_new_tokens")
    minimum_fields = inputs.MINIMUMS
    gives_finish_reason = False
    streams_by_route = True

    def read_path(self, path: str) -> Route | None:
        found = _PATH.fullmatch(path)
        if not found:
            return None
        prefix, model, version, route = found.groups(default="")
        if not model:
            return Route(prefix)
        return Route(prefix, f"/v2/models/{model}{version}", unquote(model), _STREAMS.get(route))

    async def is_served(self, pages: Pages, route: Route) -> bool:
        return (await pages.optional("/v2")).status == 200

    async def discover(self, pages: Pages, route: Route, model: str | None) -> Discovery:
        return await models.discover(pages, route, Dialect(api=self.name, server="triton", model=model))

    def path(self, dialect: Dialect, stream: bool) -> str:
        return dialect.root + ("/generate_stream" if stream else "/generate")

    def build(self, request: Request, dialect: Dialect, stream: bool) -> Json:
        return inputs.fill(request, dialect, stream)

    def answer(self, request: Request, dialect: Dialect) -> TritonAnswer:
        return TritonAnswer(request, dialect)

    def having_read(self, dialect: Dialect, answer: Answer) -> Dialect:
        if isinstance(answer, TritonAnswer) and dialect.cumulative_text is None:
            dialect = replace(dialect, cumulative_text=answer.repeats_text())
        if isinstance(answer, TritonAnswer) and dialect.cumulative_counts is None:
            dialect = replace(dialect, cumulative_counts=answer.repeats_counts())
        return dialect

    def takes(self, name: str, dialect: Dialect) -> bool:
        return name not in _ONLY_TEXT

    def greedy(self, body: Json, dialect: Dialect) -> Json:
        return inputs.greedy(body, dialect.inputs)

    def model_in(self, body: Json) -> str | None:
        return None  # the path names it

    def health_paths(self, dialect: Dialect) -> list[str]:
        return ["/v2/health/live", "/v2/health/ready", f"{dialect.root}/ready"]

    def adapted(self, dialect: Dialect, refused: Record, named: bool) -> Dialect | None:
        if dialect.decoupled and refused.stream and "decoupled" in refused.said:
            return replace(dialect, decoupled=False, stream=False)
        return None

    def required(self, dialect: Dialect, params: list[Json], verbatim: bool) -> Json:
        if self.prompt_field not in dialect.inputs:
            takes = one_line(", ".join(dialect.inputs))
            message = f"The model {dialect.model} takes {takes}, not text_input."
            raise UsageError(message, "Name the ensemble with --model.")
        given = {name: value for fields in params for name, value in fields.items()}
        if not verbatim:
            _refuse_foreign(given, dialect)
        return {name: value for name, value in given.items() if dialect.inputs.get(name) and name not in _WRITTEN}


def _refuse_foreign(given: Json, dialect: Dialect) -> None:
    for name in _OPENAI_ONLY:
        if name in given and name not in dialect.inputs:
            raise UsageError(f"Triton's generate endpoint has no `{name}` field.", "Use an OpenAI endpoint for it.")

"""Ask Triton for its models and their inputs."""

from urllib.parse import quote

from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.protocols.discovery import (
    NOT_UP_YET,
    Discovery,
    NotReady,
    Pages,
    Route,
    Unauthorized,
    field,
    label,
    objects,
    some_of,
    words_of,
)
from loadgen.protocols.triton.inputs import force_field

_PREFERRED = ("ensemble", "tensorrt_llm_bls", "vllm_model", "tensorrt_llm")  # the makers' own names for the front
_CLASSIC_INPUTS = {"text_input": True, "max_tokens": True, "stream": False}
_MODELS_ASKED = 100  # each costs a request


async def discover(pages: Pages, route: Route, dialect: Dialect) -> Discovery:
    about = await pages.needed("/v2")
    if about.status in NOT_UP_YET:
        raise NotReady(words_of(about))
    if about.status in (401, 403):
        raise Unauthorized(words_of(about))
    index = objects((await pages.optional("/v2/repository/index", b"")).json())
    _check_loaded(index, dialect.model)
    model = dialect.model or await _choose(pages, index)
    root = route.root if route.root and model == route.model else _root(model)
    dialect = replace(dialect, model=model, root=root, version=label(field(about.json(), "version")))
    dialect = await _with_inputs(pages, dialect)
    return Discovery(replace(dialect, force_field=force_field(dialect.inputs)), models=tuple(_names(index)))


def _root(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def _names(index: list[Json]) -> list[str]:
    """Each version of a model has an entry of its own."""
    return list(dict.fromkeys(str(entry.get("name")) for entry in index))


def _check_loaded(index: list[Json], model: str | None) -> None:
    for entry in index:
        if entry.get("state") == "LOADING" and model in (None, entry.get("name")):
            raise NotReady(f"the model {entry.get('name')} is loading")


async def _with_inputs(pages: Pages, dialect: Dialect) -> Dialect:
    config = (await pages.optional(f"{dialect.root}/config")).json()
    if declared := objects(field(config, "input")):
        inputs = {str(entry.get("name")): not entry.get("optional") for entry in declared}
        decoupled = bool(field(field(config, "model_transaction_policy"), "decoupled"))
        return replace(dialect, inputs=inputs, decoupled=decoupled)
    if names := await _input_names(pages, dialect.root):
        return replace(dialect, inputs=dict.fromkeys(names, False))
    # A gateway passes only the generate routes. A wrong name shows at the first request.
    return replace(dialect, inputs=dict(_CLASSIC_INPUTS))


async def _input_names(pages: Pages, root: str) -> list[str]:
    return _names(objects(field((await pages.optional(root)).json(), "inputs")))


async def _choose(pages: Pages, index: list[Json]) -> str:
    """An LLM is several models, such as a tokenizer and an engine. The one to test takes text."""
    ready = _names([entry for entry in index if entry.get("state", "READY") == "READY"])
    able = [name for name in ready[:_MODELS_ASKED] if "text_input" in await _input_names(pages, _root(name))]
    return _likeliest(able or ready)


def _likeliest(names: list[str]) -> str:
    for name in _PREFERRED:
        if name in names:
            return name
    if len(names) == 1:
        return names[0]
    listing = f"It serves {some_of(names)}." if names else "It does not list them."
    raise UsageError(f"Cannot tell which of Triton's models to test. {listing}", "Name one with --model.")

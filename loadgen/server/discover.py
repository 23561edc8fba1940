"""Ask the server what it is: its API, its model, its context window."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote

from loadgen.errors import UsageError
from loadgen.model import Api, Dialect, Json
from loadgen.net.client import Http, Page
from loadgen.net.url import Address
from loadgen.protocols import triton
from loadgen.protocols.faults import fault_in_body
from loadgen.text import one_line

KEY_HINT = "Pass a valid key with --api-key or LOADGEN_API_KEY, or its header with -H."
_PREFERRED = ("ensemble", "tensorrt_llm_bls", "vllm_model", "tensorrt_llm")
_WINDOWS = ("max_model_len", "context_length", "max_context_length", "context_window", "n_ctx")
_CLASSIC_INPUTS = {"text_input": True, "max_tokens": True, "stream": False}


class NotReady(Exception):
    """The server is there, and says that it cannot serve yet."""


class Discovery(NamedTuple):
    dialect: Dialect
    window: int | None = None
    models: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


async def discover(http: Http, address: Address, api: Api | None, model: str | None) -> Discovery:
    """Raises `httpx.HTTPError` while the server cannot be reached."""
    if api == "triton":
        return await _triton(http, address, model)
    root = "/v1" if address.root is None else address.root
    page = await http.fetch(f"{root}/models")
    if page.status in (502, 503, 504):
        raise NotReady(_words(page))
    listed = _objects(_field(page.json(), "data"))
    if not (listed or api or address.openai) and (await http.try_fetch("/v2")).status == 200:
        return await _triton(http, address, model)
    return await _openai(http, Dialect(api=api or "chat", root=root, model=model), listed)


async def _openai(http: Http, dialect: Dialect, listed: list[Json]) -> Discovery:
    names = [str(entry.get("id")) for entry in listed]
    notices = []
    if not dialect.model and names:
        dialect.model = next((name for name in names if not re.search("embed|rerank|whisper", name)), names[0])
        if len(names) > 1:
            notices.append(f"The server lists {len(names)} models; using {dialect.model}. --model picks another.")
    entry = next((entry for entry in listed if entry.get("id") == dialect.model), listed[0] if listed else {})
    if names and dialect.model not in names:
        notices.append(f"The server does not list {dialect.model}; it lists {_some(names)}.")
    dialect.server = _text(entry.get("owned_by"))
    if dialect.server == "llamacpp":
        dialect.version = _text(_field((await http.try_fetch("/props")).json(), "build_info"))
    elif route := {"vllm": "/version", "sglang": "/server_info", "library": "/api/version"}.get(str(dialect.server)):
        dialect.version = _text(_field((await http.try_fetch(route)).json(), "version"))
    window = _window(entry) or _window(entry.get("meta"))
    if not window and listed:  # older llama.cpp, and TGI
        props, info = (await http.try_fetch("/props")).json(), (await http.try_fetch("/info")).json()
        window = _window(_field(props, "default_generation_settings"))
        if isinstance(total := _field(info, "max_total_tokens"), int):
            window, dialect.server, dialect.version = total, "tgi", _text(info.get("version"))
    return Discovery(dialect, window, tuple(names), tuple(notices))


async def _triton(http: Http, address: Address, model: str | None) -> Discovery:
    about = await http.fetch("/v2")
    if about.status in (502, 503, 504):
        raise NotReady(_words(about))
    if about.status in (401, 403):
        raise UsageError(f"The server refused the credentials. {_words(about)}", KEY_HINT)
    index = _objects((await http.try_fetch("/v2/repository/index", b"")).json())
    names = list(dict.fromkeys(str(entry.get("name")) for entry in index))
    for entry in index:
        if entry.get("state") == "LOADING" and model in (None, entry.get("name")):
            raise NotReady(f"the model {entry.get('name')} is loading")
    model = model or await _choose(http, [str(e.get("name")) for e in index if e.get("state", "READY") == "READY"])
    root = address.root if address.root and model == address.model else f"/v2/models/{quote(model, safe='')}"
    dialect = Dialect(api="triton", model=model, root=root, server="triton")
    dialect.version = _text(_field(about.json(), "version"))
    config = (await http.try_fetch(f"{root}/config")).json()
    if inputs := _objects(_field(config, "input")):
        dialect.inputs = {str(entry.get("name")): not entry.get("optional") for entry in inputs}
        dialect.decoupled = bool(_field(_field(config, "model_transaction_policy"), "decoupled"))
    elif inputs := _objects(_field((await http.try_fetch(root)).json(), "inputs")):
        dialect.inputs = {str(entry.get("name")): False for entry in inputs}
    else:  # a gateway that passes only the generate routes; a wrong name shows at the first request
        dialect.inputs = dict(_CLASSIC_INPUTS)
    dialect.force_field = triton.force_field(dialect)
    return Discovery(dialect, None, tuple(names))


async def _choose(http: Http, names: list[str]) -> str:
    able = []
    for name in list(dict.fromkeys(names))[:100]:
        about = (await http.try_fetch(f"/v2/models/{quote(name, safe='')}")).json()
        if any(entry.get("name") == "text_input" for entry in _objects(_field(about, "inputs"))):
            able.append(name)
    if chosen := next((name for name in _PREFERRED if name in (able or names)), None):
        return chosen
    if len(able or names) == 1:
        return (able or names)[0]
    listing = f"It serves {_some(able or names)}." if names else "It does not list them."
    raise UsageError(f"Cannot tell which of Triton's models to test. {listing}", "Name one with --model.")


async def health(http: Http, dialect: Dialect) -> dict[str, int | None]:
    """What the health routes say. It is recorded, and decides nothing."""
    routes = (
        ["/v2/health/live", "/v2/health/ready", f"{dialect.root}/ready"] if dialect.api == "triton" else ["/health"]
    )
    return {route: (await http.try_fetch(route, timeout=1.0)).status or None for route in routes}


def _words(page: Page) -> str:
    return one_line(f"HTTP {page.status}: {fault_in_body(bytes(page.body)).message}".rstrip(": "))


def _some(names: list[str]) -> str:
    return one_line(", ".join(names[:12]) + (", …" if len(names) > 12 else ""), 400)


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(value: Any) -> str | None:
    return one_line(value, 80) if isinstance(value, str) else None


def _window(fields: Any) -> int | None:
    return next((n for name in _WINDOWS if type(n := _field(fields, name)) is int and n >= 32), None)

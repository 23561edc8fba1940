"""What a pasted URL means."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import httpx

from loadgen.errors import UsageError
from loadgen.model import Api

_TRITON = re.compile(
    r"(?P<prefix>.*?)/v2(?:/models(?:/(?P<model>[^/]+)(?P<version>/versions/[^/]+)?"
    r"(?:/(?P<route>generate_stream|generate|infer|config|ready))?)?|/health/(?:ready|live))?"
)
_OPENAI = re.compile(r"(?P<prefix>.*?)(?P<root>/v1)?(?P<route>/chat/completions|/completions|/models)?")
_UNSUPPORTED = ("/embeddings", "/responses", "/rerank", "/v1/messages", "/api/chat", "/api/generate")


class Address(NamedTuple):
    base: str
    query: str
    login: str | None = None  # user:password
    api: Api | None = None
    openai: bool = False  # the path says so, though maybe not which API
    root: str | None = None
    model: str | None = None
    stream: bool | None = None


def parse_url(text: str) -> Address:
    text = text.strip().strip("'\"")
    example = "Give the server's address, such as localhost:8000 or https://host/v1."
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        host = url.netloc.rpartition("@")[2]
        valid = bool(url.hostname) and url.port != 0 and not re.search(r"\s", text)
        httpx.URL(f"http://{host}{url.path}")
        (url.hostname or "").encode("idna")
    except (ValueError, httpx.InvalidURL):
        valid = False
    if not valid:
        raise UsageError("The URL's host or port is not valid.", example)
    if url.scheme not in ("http", "https"):
        raise UsageError(f"loadgen speaks HTTP and HTTPS, not {url.scheme}.", example)
    path = url.path.rstrip("/")
    if path.endswith(_UNSUPPORTED):
        raise UsageError(
            f"{path} is not an endpoint that loadgen can test.",
            "Use /v1/chat/completions, /v1/completions or Triton's /v2/models/NAME/generate.",
        )
    origin = f"{url.scheme}://{host}"
    login = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username is not None else None
    if found := _TRITON.fullmatch(path):
        model = found["model"]
        root = f"/v2/models/{model}{found['version'] or ''}" if model else None
        stream = {"generate": False, "generate_stream": True}.get(found["route"])
        base = origin + found["prefix"]
        return Address(base, url.query, login, "triton", False, root, model and unquote(model), stream)
    found = _OPENAI.fullmatch(path)
    assert found  # every part is optional
    apis: dict[str, Api] = {"/chat/completions": "chat", "/completions": "completions"}
    openai = bool(found["root"] or found["route"])
    root = (found["root"] or "") if openai else None
    return Address(origin + found["prefix"], url.query, login, apis.get(found["route"]), openai, root)

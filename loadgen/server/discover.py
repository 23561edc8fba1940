"""Finds out where the server is and what it is: its protocol, its model and its context window."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.config.options import Settings
from loadgen.config.secrets import screen_settings, secrets_in_environment
from loadgen.errors import Unfit, UsageError
from loadgen.model.endpoint import ASSUMED_WINDOW, Calibration, Dialect, Endpoint, Target
from loadgen.model.format import Health, Json
from loadgen.model.trial import OUTPUT_TOKENS
from loadgen.net.client import Http, Page
from loadgen.protocols.address import Address, as_reached, parse_url
from loadgen.protocols.bodies import PROMPTS, is_streamed
from loadgen.protocols.discovery import Discovery, some_of
from loadgen.protocols.messages import IMAGES
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.table import DEFAULT, NAMES, PROTOCOLS, RAW, protocol_named, protocols_for
from loadgen.text import either, one_line
from loadgen.workload.workloads import BodyWorkload, DataWorkload, ProfileWorkload, Workload

_OWN_HEADERS = ("content-length", "transfer-encoding", "accept-encoding")  # a pasted one would break the framing


def basic_auth(login: str) -> str:
    return "Basic " + b64encode(login.encode()).decode()


def make_target(settings: Settings) -> Target:
    address = parse_url(settings.url, settings.api)
    protocol = protocol_named(settings.api or next(iter(address.apis), DEFAULT.name))
    headers = protocol.headers(settings.api_key) | _headers(settings, address.login)
    secrets = screen_settings(settings).secrets
    if not settings.ray:  # a target travels to its workers, and these must not leave the machine
        secrets += secrets_in_environment(settings)
    if address.login:
        secrets.append(basic_auth(address.login).removeprefix("Basic "))
    return Target(
        base=address.base,
        query=address.query,
        headers=headers,
        cacert=settings.cacert,
        insecure=settings.insecure,
        proxy=settings.proxy,
        secrets=secrets,
    )


def _headers(settings: Settings, login: str | None) -> dict[str, str]:
    headers = {}
    if login:
        headers["authorization"] = basic_auth(login)
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    for line in settings.header:
        name, _, value = line.partition(":")
        if name.lower() not in _OWN_HEADERS:
            headers[name.lower()] = value.strip()
    return headers


_HEALTH_S = 1.0  # it decides nothing, so it is not worth a wait


class DiscoveryRequest(NamedTuple):
    """What is known of the server before it is asked."""

    address: Address
    api: str | None
    model: str | None


def make_query(settings: Settings, able: Sequence[str] = (), usual_model: str | None = None) -> DiscoveryRequest:
    """Combine the flag, the URL and the requests, which may each name the protocol and must agree.

    `able` lists the protocols that can send the requests, the likeliest first. If it is empty, any can.
    """
    address = parse_url(settings.url, settings.api)
    able = [as_reached(api, address) for api in able]
    claims = {"flag": [settings.api] if settings.api else [], "url": address.apis, "body": able}
    made = {who: apis for who, apis in claims.items() if apis}
    agreed = [name for name in able or NAMES if all(name in apis for apis in made.values())]
    if not agreed:
        raise protocols_differ({who: apis[0] for who, apis in made.items()})
    is_named = bool(able) or len(agreed) == 1
    return DiscoveryRequest(
        address, agreed[0] if is_named else None, settings.model or address.route.model or usual_model
    )


class _Pages:
    """Fetches each of the server's pages once, however many protocols ask for it."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self._seen: dict[str, Page] = {}

    async def needed(self, path: str) -> Page:
        if path not in self._seen:
            self._seen[path] = await self._http.fetch(path)
        return self._seen[path]

    async def optional(self, path: str, body: bytes | None = None) -> Page:
        return self._seen.get(path) or await self._http.try_fetch(path, body)


async def discover(http: Http, query: DiscoveryRequest) -> Discovery:
    """Ask the server what it is. This raises `httpx.HTTPError` while the server cannot be reached."""
    pages = _Pages(http)
    protocol = await _protocol(pages, query)
    return await protocol.discover(pages, query.address.route, query.model)


async def _protocol(pages: _Pages, query: DiscoveryRequest) -> Protocol:
    if query.api:
        return protocol_named(query.api)
    if query.address.apis:
        return protocol_named(query.address.apis[0])
    for protocol in PROTOCOLS:
        if await protocol.is_served(pages, query.address.route):
            return protocol
    return DEFAULT  # a gateway may pass nothing but the generating route


async def tokenize(http: Http, dialect: Dialect, text: str) -> list[int]:
    return await protocol_named(dialect.api).tokenize(_Pages(http), dialect, text)


async def health(http: Http, dialect: Dialect) -> Health:
    """Return the statuses of the health routes. They are recorded, and decide nothing."""
    paths = protocol_named(dialect.api).health_paths(dialect)
    return {path: (await http.try_fetch(path, timeout=_HEALTH_S)).status or None for path in paths}


# Without a place for one of these, a workload tests something else than it says.
_ESSENTIAL_FIELDS = ("n", "logprobs", "response_format", "tools", "stop")


def able_to_send(settings: Settings, body: Json) -> list[str]:
    """Return the protocols that could take this body, the likeliest first."""
    if settings.api == RAW.name:
        return [RAW.name]
    able = protocols_for(body)
    if not able:
        message = f"That is not a request body that loadgen knows: it has no {either(PROMPTS)}."
        raise UsageError(message, "For any other route, add --api raw. A file of several requests goes to --data.")
    names = [protocol.name for protocol in able]
    is_named = settings.api or len(parse_url(settings.url).apis) == 1
    if not (is_named or able[0].is_usual or able[0].is_marked(body)):
        raise UsageError(f"The body could be for {either(names)}.", "Name one with --api, or give the route's URL.")
    return names


def check_suits(settings: Settings, workload: Workload, protocol: Protocol) -> None:
    if protocol is RAW and not isinstance(workload, BodyWorkload):
        raise UsageError("--api raw cannot write requests.", "Give one with --body FILE or --curl FILE.")
    if protocol.answers_with != "vectors":
        if settings.batch_size:
            raise Unfit("--batch-size is for embeddings.", "Add --api embeddings, or drop it.")
    elif settings.batch_size and isinstance(workload, BodyWorkload):
        raise UsageError("--batch-size cannot be combined with a body.", "List the inputs in the body instead.")
    elif settings.stream or settings.axis == OUTPUT_TOKENS.name:
        raise embeddings_have_no_answer("--stream" if settings.stream else f"--axis {settings.axis}")


def check_carries(dialect: Dialect, workload: Workload) -> None:
    """Refuse a profile with tools or images if the protocol has no place for them."""
    if not isinstance(workload, ProfileWorkload):
        return
    protocol = protocol_named(dialect.api)
    for kind in workload.profile.written:
        for name, has in (("tools", kind.tools), (IMAGES, kind.images)):
            if has and kind.weight and not protocol.takes(name, dialect):
                raise Unfit(
                    f"The {dialect.api} API has no place for the {name} of {kind.name}.",
                    "Use a chat API, or another profile.",
                )


def unplaced_fields(dialect: Dialect, workload: Workload) -> Iterator[str]:
    protocol = protocol_named(dialect.api)
    if isinstance(workload, BodyWorkload):
        return
    given = {name for fields in workload.params() for name in fields}
    for name in sorted(given):
        if "." in name and name not in dialect.inputs:
            yield dot_is_no_path(name)
    if protocol.chat_fields is None:
        return
    if unplaced := [name for name in _ESSENTIAL_FIELDS if name in given and not protocol.takes(name, dialect)]:
        yield no_place_for(unplaced, dialect.api)


def discovery_request(settings: Settings, workload: Workload) -> DiscoveryRequest:
    if isinstance(workload, BodyWorkload):
        query = _query_for_body(settings, workload.fields)
    else:
        query = _query_for_mix(settings, workload.own_bodies())
    check_suits(settings, workload, protocol_named(query.api or DEFAULT.name))
    return query


def _query_for_body(settings: Settings, body: Json) -> DiscoveryRequest:
    query = make_query(settings, able_to_send(settings, body))
    named = protocol_named(query.api or DEFAULT.name).model_in(body | settings.param)
    if settings.model and named is not None and named != settings.model:
        message = f"The body asks for the model {one_line(named)}, and is sent unchanged."
        raise UsageError(message, "Drop --model, or change the body with --param model=NAME in its place.")
    return query._replace(model=query.model or named)


def _query_for_mix(settings: Settings, bodies: list[Json]) -> DiscoveryRequest:
    """A profile's bodies are all for one protocol. They may ask different models, so --model can be none of theirs."""
    if not bodies:
        return make_query(settings)
    query = make_query(settings, able_to_send(settings, bodies[0]))
    named = map(protocol_named(query.api or DEFAULT.name).model_in, bodies)
    return query._replace(model=query.model or next(filter(None, named), None))


def agree(
    settings: Settings, query: DiscoveryRequest, found: Discovery, workload: Workload
) -> tuple[Endpoint, Workload]:
    """Combine what the server says of itself with what the user asked for."""
    dialect = _preferred(found.dialect, query, workload)
    protocol = protocol_named(dialect.api)
    stream = query.address.route.stream if settings.stream is None else settings.stream
    if protocol.answers_with == "vectors":
        dialect = replace(dialect, batch_size=settings.batch_size or 1)
        stream = False
    if isinstance(workload, BodyWorkload):
        workload = workload.varied(settings.param, dialect)  # only the server can say where it keeps an option
        written = is_streamed(workload.fields, protocol.streams_unasked) and not dialect.batch_size
        if stream is None:
            stream = written
        elif stream != written and not protocol.streams_by_route:
            hint = "Change it with --param stream=true or --param stream=false instead."
            raise Unfit("The body is sent unchanged, and its own `stream` says otherwise.", hint)
        workload = workload.but(stream=stream)
    window = stated_window(settings, workload) or found.window
    required = protocol.required(dialect, workload.params(), isinstance(workload, BodyWorkload))
    dialect = replace(dialect, stream=dialect.decoupled if stream is None else stream, required=required)
    if bodies := workload.own_bodies():
        dialect = protocol.for_body(dialect, bodies[0])
    endpoint = Endpoint(
        dialect=protocol.for_body(dialect, workload.fields) if isinstance(workload, BodyWorkload) else dialect,
        calibration=replace(calibration_for(window), max_prompt=found.max_prompt),
        models=found.models,
        adapters=found.adapters,
    )
    return endpoint, workload


def stated_window(settings: Settings, workload: Workload) -> int | None:
    return workload.window or settings.context_window


def calibration_for(window: int | None) -> Calibration:
    return Calibration(window=window or ASSUMED_WINDOW, window_known=bool(window))


def limit_notices(settings: Settings, found: Discovery, workload: Workload) -> Iterator[str]:
    if not found.dialect.decoupled:
        yield f"The model {found.dialect.model} is not decoupled, so it cannot stream and has no TTFT."
    yield from unplaced_fields(found.dialect, workload)
    asked = stated_window(settings, workload)
    if asked:
        if settings.context_window not in (None, asked):
            yield f"The profile's context_window of {asked:,} comes before --context-window."
        if found.window and asked > found.window:
            yield f"The window is set to {asked:,} tokens, but the server says {found.window:,}."


def model_notices(found: Discovery) -> Iterator[str]:
    if found.guessed:
        yield f"The server lists {len(found.models)} models; using {found.dialect.model}. --model picks another."
    if found.unlisted:
        yield f"The server does not list {found.dialect.model}; it lists {some_of(found.models)}."


def _preferred(dialect: Dialect, query: DiscoveryRequest, workload: Workload) -> Dialect:
    """A file of bodies goes to the route that they were written for, where the server has it."""
    if query.api or not isinstance(workload, DataWorkload) or not workload.head.api:
        return dialect
    if protocol_named(workload.head.api).family == protocol_named(dialect.api).family:
        return replace(dialect, api=workload.head.api)
    return dialect


def embeddings_have_no_answer(option: str) -> UsageError:
    return Unfit(f"Embeddings have no tokens to stream or count, so {option} means nothing.", "Drop it.")


def no_place_for(fields: list[str], api: str) -> str:
    return f"The {api} API has no {either(fields)}. It is sent all the same, and the server may ignore it."


def dot_is_no_path(name: str) -> str:
    return f"`{name}` is sent as one name: a dot reaches only into a body of your own. Give the whole object as JSON."


def protocols_differ(claims: dict[str, str]) -> UsageError:
    """`claims` has the protocol that each of "flag", "url" and "body" names."""
    speakers = {"flag": "--api", "url": "the URL", "body": "the request body"}
    said = ", but ".join(f"{speakers[who]} is for {api}" for who, api in claims.items())
    return UsageError(f"The protocols differ: {said}.", "Give just the server's host and port.")

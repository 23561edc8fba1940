"""The plain data that the packages hand each other."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

FORMAT = 1
Json = dict[str, Any]
Api = Literal["chat", "completions", "triton"]

# A request's index is `block * BLOCK + position`. Each trial has its own block, so its prompts are new,
# while lengths follow the position alone, so a level that is tried again gets the same mix.
BLOCK = 10**9

# Outcomes are plain strings, so that readers accept ones they do not know.
BLAMELESS = frozenset({"ok", "cancelled", "client_error"})
BROKEN = frozenset({"disconnected", "unreachable"})
SILENT = frozenset({"stalled", "timeout"})
FAILURES = BROKEN | SILENT | {"throttled", "rejected", "server_error", "truncated", "empty", "malformed", "corrupted"}


class FollowUp(Struct):
    """What the user says next in a conversation."""

    text: str
    input_tokens: int
    output_tokens: int
    delay_s: float = 0.0


class Request(Struct, kw_only=True):
    """One request: `messages` and `params` until it is encoded, then `body`."""

    index: int
    kind: str = "default"
    varied: str | None = None  # the `key=value` pairs that were drawn for it
    turn: int = 0
    messages: list[Json] = []
    params: Json = {}
    body: bytes | None = None
    stream: bool | None = None
    input_tokens: int = 0
    output_tokens: int | None = None
    forced: bool = False  # the answer should reach output_tokens
    own_text: bool = False  # the user's text, so input_tokens is an estimate
    clipped: bool = False
    hang_up_tokens: int | None = None
    hang_up_s: float | None = None
    follow_ups: list[FollowUp] = []
    at: float = 0.0  # seconds into a timed trial
    ceiling: int | None = None  # in a timed trial, wait while this many are in flight


class Record(Struct, kw_only=True, gc=False):
    """How one request ended: a line of requests.jsonl."""

    format: int = FORMAT
    trial: int = 0
    index: int
    turn: int = 0
    kind: str = "default"
    varied: str | None = None
    intended_s: float | None = None
    start_s: float
    end_s: float
    outcome: str
    status: int | None = None
    error: str | None = None
    excuse: str | None = None  # why a failure is not the server's: slow, quota or too_long
    warning: str | None = None
    finish_reason: str | None = None
    stream: bool = True
    reused: bool = False
    resent: bool = False
    clipped: bool = False
    asked_input_tokens: int = 0
    asked_output_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    token_source: str = "estimate"
    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    tpot_ms: float | None = None
    latency_ms: float | None = None
    silent_s: float | None = None
    in_flight: int = 0
    prompt_tokens_in_flight: int = 0

    @property
    def onset_s(self) -> float:
        """When it went wrong. A hang begins long before it is noticed."""
        return self.end_s - (self.silent_s or 0.0)


class Target(Struct, kw_only=True):
    """Where to connect. It holds secrets and is never stored."""

    base: str  # scheme, host and path prefix
    query: str = ""
    headers: dict[str, str] = {}
    cacert: str | None = None
    insecure: bool = False
    proxy: str | None = None
    secrets: list[str] = []

    def url(self, path: str) -> str:
        return self.base + path + (f"?{self.query}" if self.query else "")


class Dialect(Struct, kw_only=True):
    """What this server takes."""

    api: Api = "chat"
    model: str | None = None
    server: str | None = None
    version: str | None = None
    root: str = "/v1"  # what comes before the route: /v1, or /v2/models/NAME
    stream: bool = True
    limit_field: str = "max_tokens"
    force_field: str | None = None
    usage_option: bool = False
    inputs: dict[str, bool] = {}  # Triton: input name -> whether it is required
    decoupled: bool = True


class Calibration(Struct, kw_only=True):
    """What preflight learned of the idle server."""

    window: Annotated[int, Meta(ge=1)] = 8192
    window_known: bool = False
    overhead: Annotated[int, Meta(ge=0)] = 0  # tokens that the chat template adds
    tokens_per_word: Annotated[float, Meta(ge=0.1)] = 1.0
    honours_length: bool = False
    idle_ttft_s: float = 0.04
    idle_tpot_s: float = 0.02
    idle_warnings: list[str] = []


class Timeouts(Struct, kw_only=True):
    stall: float = 60.0
    first_token: float = 600.0
    total: float = 1800.0
    defaults: frozenset[str] = frozenset()  # those that the user did not set


class Job(Struct, kw_only=True):
    """All that a sender needs, in this process or another."""

    target: Target
    dialect: Dialect
    calibration: Calibration
    timeouts: Timeouts
    seed: int = 0
    check_content: bool = False
    origin: float = 0.0  # the run's start on the monotonic clock


class Skipped(Struct):
    """Something that was asked for and not sent."""

    reason: str  # bad_row, empty_row, too_long or cap
    detail: str = ""


class Source(Protocol):
    """Requests as a pure function of their index."""

    def requests(self, first: int, part: int, parts: int) -> Iterator[Request | Skipped]:
        """Every `parts`th request from index `first + part` on."""
        ...


class Trial(Struct, kw_only=True):
    """One stretch of load. With `parts` above 1, the share that one worker sends."""

    number: int = 0
    phase: str
    first_index: int = 0
    concurrency: int | None = None  # a closed loop; otherwise `rate` or each request's `at` sets the pace
    rate: float | None = None
    arrivals: str = "poisson"
    max_in_flight: int = 4096
    requests: int | None = None
    whole_conversations: bool = False  # later turns do not count towards `requests`
    duration: float | None = None
    grace: float | None = None
    part: int = 0
    parts: int = 1

    def share(self, total: int) -> int:
        return len(range(self.part, total, self.parts))


class Sent(Struct, gc=False):
    request: Request
    at: float


class Ended(Struct, gc=False):
    record: Record
    gaps: list[float]  # milliseconds between the chunks of an ok answer
    unsent: Request | None = None  # the request, when it never reached the wire


class Pulse(Struct):
    """The client's own health over about a second."""

    lag_ms: float
    cpu: float
    seconds: float


LoadEvent = Sent | Ended | Pulse | Skipped

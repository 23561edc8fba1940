"""What went wrong, what was left of the server, and when two failures are the same one."""

import re
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from loadgen.model.answers import Seen
from loadgen.model.endpoint import Calibration, Dialect
from loadgen.model.format import FORMAT, Health, Json, Metrics
from loadgen.model.record import BROKEN, SILENT

# What went wrong, what was left of the server, and when two failures are the same one.


Family = Literal["crash", "hang", "drop", "error", "slo", "decay"]

MASK = (
    r'(?<=marker ")[a-z ]+'
    r"|(?:\b(?:id|ID)[=:] ?|cmpl-|\breq[-_])[\w<>-]+"
    r"|(?<![\w-])(?:[a-zA-Z_-]*\d[\w.:-]*(?<![.:])|[a-f]{8,}\b)"
)
_MASK = re.compile(MASK)
_CODE = r"(?:-?\d{1,5}|0x[\da-f]{1,8}|e\d{1,5})(?![\w/%-]|[.:,]\d)"
_CODE_NAME = r"(?<![a-z])(?:code|returncode|errno|status|signal|http|xid|ret|rc)"
_NAMING = (
    rf"(?:error|\berr|{_CODE_NAME})(?: ?= ?| [#(]?|\(){_CODE}",  # CUDA error 700
    # After a colon a sentence may begin, as in "error: 512 tokens are too many".
    rf"""(?:\berror|{_CODE_NAME})["']?: ?["']?{_CODE}(?! [a-z<>=!])""",
    r"\.(?:c|cc|cpp|cu|cuh|h|hpp|py|rs|go|java|js|mm?)(?::|\(|\W{0,2} line )\d+",  # a place in the source
)
NAMED = f"(?i)({'|'.join(_NAMING)})"  # numbers that name an error, and so do not vary
_NAMED = re.compile(NAMED)
# The start of a message names the error. Its end is often the prompt, or a stack that varies.
_MESSAGE_READ = 400
_SIGNATURE_KEPT = 200
_SURELY_KEPT = 150  # of a signature, however much of it was masked


def signature(message: str | None) -> str:
    """A message with its changing parts masked."""
    parts = _NAMED.split((message or "")[:_MESSAGE_READ])
    parts[::2] = [_MASK.sub("#", part) for part in parts[::2]]
    return " ".join("".join(parts).split())[:_SIGNATURE_KEPT]


def _is_older_form(stored: str, words: str) -> bool:
    """Earlier versions masked every number, and incidents hold the signatures that they made."""
    return bool(_NAMED.search(words)) and not _NAMED.search(stored) and _blurred(stored) == _blurred(words)


def _blurred(words: str) -> str:
    return _MASK.sub("#", words.replace("#", "0"))[:_SURELY_KEPT]


class Aftermath(Struct, kw_only=True):
    """What a probe found."""

    state: str | None = None  # recovered, throttled, erroring, hung or down; None if there was no probe
    outcome: str | None = None
    message: str | None = None
    health: Health | None = None
    server_exit: str | None = None
    log_tail: list[str] = []


class Key(NamedTuple):
    """A failure's identity, for grouping. A part that could not be seen is None."""

    family: Family
    lasting: bool | None = None  # the server did not recover. Probes vary, so only an alias asks for this.
    exit: str | None = None
    words: str | None = None  # the signature of the error, or of a crash's last words

    def agrees_with(self, other: "Key") -> bool:
        """A server run elsewhere shows no exit and no log, so only the parts that both know can differ."""
        if self.words and other.words and _is_older_form(self.words, other.words):
            other = other._replace(words=self.words)
        known = (pair for pair in zip(self, other, strict=True) if None not in pair)
        return all(mine == theirs for mine, theirs in known)


class Failure(Struct, kw_only=True):
    """The `failure` of a summary or an incident."""

    outcome: str | None = None
    message: str | None = None
    check: str | None = None
    excerpt: str | None = None
    status: int | None = None
    headers: dict[str, str] | None = None
    kind: str | None = None
    varied: str | None = None
    at_s: float | None = None
    in_flight: int | None = None
    prompt_tokens_in_flight: int | None = None
    server_after: str | None = None
    probe_message: str | None = None
    health: Health | None = None
    server_exit: str | None = None
    server_said: str | None = None
    log_tail: list[str] = []
    reason: str | None = None
    concurrency: int | None = None
    depends_on: str | None = None
    metrics: Metrics | None = None
    incident: str | None = None

    @property
    def family(self) -> Family:
        # One crash shows as a reset, a close or a refusal, by luck. So the probe decides, not the outcome.
        if self.server_after == "down":
            return "crash"
        if self.outcome == "slo":
            return "slo"
        if self.outcome == "decay":
            return "decay"
        return _family_of(self.outcome)

    @property
    def lasting(self) -> bool | None:
        """Whether the server stayed broken. None if it was not probed."""
        return None if self.server_after is None else self.server_after != "recovered"

    @property
    def key(self) -> Key:
        if self.family == "crash":
            return Key("crash", exit=signature(self.server_exit) or None, words=signature(self.server_said) or None)
        if self.family in ("slo", "decay"):
            return Key(self.family)
        return self.symptom

    @property
    def symptom(self) -> Key:
        """What the request itself met, whatever the probe found afterwards."""
        family = _family_of(self.outcome)
        return Key(family, words=signature(self.message) if family == "error" else None)


def _family_of(outcome: str | None) -> Family:
    if outcome in SILENT:
        return "hang"
    if outcome in BROKEN:
        return "drop"
    return "error"


class Sighting(NamedTuple):
    """One occurrence of a failure, with the other errors of the same moment."""

    failure: Failure
    other_signatures: frozenset[str] = frozenset()
    other_outcomes: frozenset[str] = frozenset()

    @property
    def signatures(self) -> frozenset[str]:
        messages = (self.failure.message, self.failure.probe_message)
        own = {signature(message) for message in messages if message}
        others = {stored for stored in self.other_signatures if not any(_is_older_form(stored, new) for new in own)}
        return frozenset(own | others)

    @property
    def aliases(self) -> frozenset[Key]:
        """Its key, and the others under which the same bug may show."""
        failure = self.failure
        key = failure.key
        if key.family == "error" and failure.lasting:  # a dead engine words its first error and its later ones apart
            return self._errors() | {key}
        if key.family == "drop" and failure.lasting is None:  # never probed, so it may have been a crash
            return frozenset({key, Key("crash")})
        return frozenset({key})

    def shows(self, wanted: "Sighting") -> bool:
        """Whether this is a reproduction of `wanted`. A different failure never counts as one."""
        if _exited_sooner_or_later(self.failure, wanted.failure):
            return True
        return any(alias.agrees_with(key) for alias in wanted.aliases for key in self._present())

    def completed_by(self, again: "Sighting") -> "Sighting":
        """With the exit and last words of a reproduction, so that later ones are held to those too."""
        mine = self.failure
        theirs = again.failure
        failure = replace(
            mine,
            server_after=mine.server_after or theirs.server_after,
            server_exit=mine.server_exit or theirs.server_exit,
            server_said=mine.server_said or theirs.server_said,
        )
        return self._replace(failure=failure)

    def _errors(self) -> frozenset[Key]:
        return frozenset(Key("error", self.failure.lasting, words=words) for words in self.signatures)

    def _present(self) -> frozenset[Key]:
        """Which request fails first is luck, so any may be the one sought. A crash explains all of them."""
        failure = self.failure
        if failure.family == "crash":
            return frozenset({failure.key})
        unanswered = self.other_outcomes & (SILENT | BROKEN)
        own = failure.key._replace(lasting=failure.lasting)
        return self._errors() | {own} | {Key(_family_of(outcome)) for outcome in unanswered}


def _exited_sooner_or_later(one: Failure, other: Failure) -> bool:
    """A server that has hung, or whose engine has died, may exit before the probe or after it."""
    if (one.family == "crash") == (other.family == "crash") or one.symptom != other.symptom:
        return False
    family = one.symptom.family
    return family == "hang" or (family == "error" and bool(one.lasting and other.lasting))


# incident.json: the requests around a failure, whole enough to send again elsewhere.


# An incident may come from a stranger, so its numbers are held to what a run could have written.
_Count = Annotated[int, Meta(ge=0, le=1 << 31)]
_Time = Annotated[float, Meta(ge=0, le=1e9)]


class Witness(NamedTuple):
    """A request that goes into an incident."""

    seen: Seen
    role: str  # failed (the first to), overlap or lead_up


class IncidentRequest(Struct, kw_only=True):
    body: str  # a file in the incident's folder
    offset_s: _Time  # from the start of its wave, where there are several
    waits: bool = False
    api: str | None = None
    role: str = "overlap"
    kind: str = "default"
    stream: bool = False
    input_tokens: _Count = 0
    output_tokens: _Count | None = None
    forced: bool = False
    own_text: bool = False
    estimated: bool = False
    fits: bool = False
    read_pause_s: _Time | None = None
    hang_up_tokens: _Count | None = None
    hang_up_s: _Time | None = None
    outcome: str | None = None  # null while it is still in flight
    error: str | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None


class IncidentFailure(Failure, kw_only=True):
    offset_s: float | None = None  # from the incident's first request


class Incident(Struct, kw_only=True):
    format: int = FORMAT
    loadgen: str = ""
    started: str = ""
    failure: IncidentFailure
    signatures: list[str] = []  # of the errors that counted
    dialect: Dialect
    calibration: Calibration
    seed: int = 0
    judging: Json = {}  # the user's options, parsed again as any others are
    concurrency: Annotated[int, Meta(ge=1)] | None = None
    holds_user_prompts: bool = False
    notice: str | None = None
    complete: bool = True  # false if overlapping requests were lost to the size limit
    requests: Annotated[list[IncidentRequest], Meta(min_length=1)]

"""What went wrong, what was left of the server, and when two failures are the same one."""

import re
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from loadgen.model.format import Health, Metrics
from loadgen.model.record import BROKEN, SILENT

Family = Literal["crash", "hang", "drop", "error", "slo", "decay"]

# repro.py embeds this pattern, so it must mean the same to any Python 3.
MASK = (
    r'(?<=marker ")[a-z ]+'
    r"|(?:\b(?:id|ID)[=:] ?|cmpl-|\breq[-_])[\w<>-]+"
    r"|(?<![\w-])(?:[a-zA-Z_-]*\d[\w.:-]*(?<![.:])|[a-f]{8,}\b)"
)
_MASK = re.compile(MASK)
# The start of a message names the error. Its end is often the prompt, or a stack that varies.
_MESSAGE_READ = 400
_SIGNATURE_KEPT = 200


def signature(message: str | None) -> str:
    """A message with its changing parts masked."""
    masked = _MASK.sub("#", (message or "")[:_MESSAGE_READ])
    return " ".join(masked.split())[:_SIGNATURE_KEPT]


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
    lasting: bool | None = None  # the server did not recover by itself
    exit: str | None = None
    words: str | None = None  # the signature of the error, or of a crash's last words

    def agrees_with(self, other: "Key") -> bool:
        """A server run elsewhere shows no exit and no log, so only the parts that both know can differ."""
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
    def key(self) -> Key:
        lasting = None if self.server_after is None else self.server_after != "recovered"
        if self.family == "crash":
            return Key("crash", lasting, signature(self.server_exit) or None, signature(self.server_said) or None)
        if self.family == "error":
            return Key("error", lasting, words=signature(self.message))
        return Key(self.family, lasting)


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
        return self.other_signatures | {signature(message) for message in messages if message}

    @property
    def aliases(self) -> frozenset[Key]:
        """Its key, and the others under which the same bug may show."""
        key = self.failure.key
        if key.family == "error" and key.lasting:  # a dead engine words its first error and its later ones apart
            return self._errors() | {key}
        if key.family == "drop" and key.lasting is None:  # never probed, so it may have been a crash
            return frozenset({key, Key("crash")})
        return frozenset({key})

    def shows(self, wanted: "Sighting") -> bool:
        """Whether this is a reproduction of `wanted`. A different failure never counts as one."""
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
        return frozenset(Key("error", self.failure.key.lasting, words=words) for words in self.signatures)

    def _present(self) -> frozenset[Key]:
        """Which request fails first is luck, so any may be the one sought. A crash explains all of them."""
        key = self.failure.key
        if key.family == "crash":
            return frozenset({key})
        unanswered = self.other_outcomes & (SILENT | BROKEN)
        return self._errors() | {key} | {Key(_family_of(outcome), key.lasting) for outcome in unanswered}

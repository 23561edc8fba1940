"""The identity of a failure. Every command and every script uses it to tell whether two failures are the same."""

from msgspec import Struct, field

from loadgen.error_text import is_specific, same_error, signature
from loadgen.model.record import BAD_ANSWERS, BROKEN, SILENT, base_name
from loadgen.model.spec import RequestSpec

ANSWER = "answer"  # a hunt's family for an answer that a check suspects, and that a healthy model may give too


class FailureSignature(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """How a failure shows, without what varies from one time to the next."""

    family: str  # crash, hang, drop, error or answer; or else the outcome, such as truncated
    words: str = ""  # the signature of the server's error or of its log's fatal line, or the name of a check
    lasting: bool | None = False  # the server stayed broken; None if that is unknown or does not matter
    exit: str = ""  # how a crashed server ended, if loadgen started it
    # Where answers stay wrong until a restart, a request that shows it.
    test_request: RequestSpec | None = field(default=None, name="sentinel")

    @property
    def name(self) -> str:
        """The check that a suspect answer failed, or else the family."""
        return base_name(self.words) if self.family == ANSWER else self.family

    @property
    def is_specific(self) -> bool:
        """True if its words name one bug, so that it is the same bug wherever it shows."""
        return self.family != ANSWER and is_specific(self.words)

    def matches(self, wanted: "FailureSignature") -> bool:
        """Return True if this failure is the one that is wanted.

        Only the parts that both know can differ. For example, a server on another machine shows no exit and no log.
        """
        if self.family != wanted.family or {self.lasting, wanted.lasting} == {True, False}:
            return False
        if self.exit and wanted.exit and self.exit != wanted.exit:
            return False
        is_unknown = self.family != "error" and not (self.words and wanted.words)
        return is_unknown or same_error(self.words, wanted.words)


def request_signature(outcome: str | None, error: str | None, check: str | None = None) -> FailureSignature:
    """Return the signature of what one request met, on a server that survived it."""
    if outcome in SILENT:
        return FailureSignature(family="hang")
    if outcome in BROKEN:
        return FailureSignature(family="drop")
    if outcome in BAD_ANSWERS:
        return FailureSignature(family=outcome, words=check or "")
    return FailureSignature(family="error", words=signature(error))


def crash_signature(fatal_line: str | None, server_exit: str | None = None) -> FailureSignature:
    return FailureSignature(family="crash", words=signature(fatal_line), lasting=True, exit=signature(server_exit))

"""Turns the results of a hunt's requests into the failures that they show."""

from collections import Counter
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import NamedTuple

from loadgen.error_text import signature
from loadgen.model.answers import Flaws
from loadgen.model.executor import ServerCheck
from loadgen.model.record import BROKEN, REFUSED, SILENT, Record
from loadgen.model.request import Request
from loadgen.model.signature import ANSWER, FailureSignature, crash_signature, request_signature
from loadgen.model.spec import RequestSpec
from loadgen.protocols.reader import is_forced_short
from loadgen.workload.features.table import BY_NAME, is_forced_past_end

SHORT = "short"  # stands for a check: the answer fell short of its forced length
# After its JSON has closed, an answer that may not end holds padding, or end tokens that are counted and not shown.
_PAST_THE_END = frozenset({"garbage/marks", "garbage/loop", "schema", "usage"})


class SpecResult(NamedTuple):
    """The result of one request, with the spec that it was written from."""

    spec: RequestSpec
    request: Request
    record: Record
    all_flaws: Flaws  # also those that its features explain
    text: str

    @property
    def flaws(self) -> list[str]:
        """The checks that it failed, which a healthy model may fail too. The first likely causes the others."""
        found = [SHORT] if is_forced_short(self.record) else list(self.all_flaws)
        excused = {
            check for feature_value in self.spec.feature_values for check in BY_NAME[feature_value.feature].excuses
        }
        if is_forced_past_end(self.spec):
            excused |= _PAST_THE_END
        return [check for check in found if check not in excused]

    @property
    def is_answered(self) -> bool:
        return self.record.outcome == "ok" or self.is_doubtful

    @property
    def is_doubtful(self) -> bool:
        """True if it fell short of a forced length, which only a recheck can count against the server."""
        return is_forced_short(self.record)


class Observation(NamedTuple):
    """A failure, and the request that showed it."""

    symptom: FailureSignature
    result: SpecResult | None  # None where only the probe showed it


def symptoms_of(
    results: list[SpecResult], server_check: ServerCheck | None, counts: Callable[[Record], bool]
) -> list[Observation]:
    """Return each failure with the first request that showed it, commonest first. A lost server explains all else."""
    in_order = sorted(results, key=lambda result: result.record.onset_s)
    failed = [result for result in in_order if counts(result.record) and not result.is_doubtful]
    if server_check and server_check.after.state != "recovered":
        return [_loss(failed, server_check)]
    shown: dict[FailureSignature, Observation] = {}
    errors = list(_errors(failed))
    for each in (*errors, *_flaws(in_order)):
        shown.setdefault(each.symptom, each)
    often = Counter(each.symptom for each in errors)
    return sorted(shown.values(), key=lambda each: -often[each.symptom])


def _loss(failed: list[SpecResult], server_check: ServerCheck) -> Observation:
    after = server_check.after
    silent = next((result for result in failed if result.record.outcome in SILENT), None)
    if after.state == "hung" or (silent and after.state == "down"):  # giving up on a hang may be what killed it
        return Observation(FailureSignature(family="hang", lasting=True), silent)
    if after.state == "down":
        broken = next((result for result in failed if result.record.outcome in BROKEN), None)
        return Observation(crash_signature(server_check.last_words), broken)
    # A dead engine words its first error in many ways, and the later ones alike.
    words = signature(after.message) if after.outcome in REFUSED else ""
    alike = next((result for result in failed if result.record.outcome == after.outcome), None)
    return Observation(FailureSignature(family="error", words=words, lasting=True), alike)


def _errors(failed: list[SpecResult]) -> Iterator[Observation]:
    for result in failed:
        record = result.record
        if record.status != HTTPStatus.TOO_MANY_REQUESTS:
            yield Observation(request_signature(record.outcome, record.error), result)


def _flaws(results: list[SpecResult]) -> Iterator[Observation]:
    for result in results:
        if flaws := result.flaws:
            yield Observation(FailureSignature(family=ANSWER, words=flaws[0]), result)

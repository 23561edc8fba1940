"""What an attempt showed, and when two failures look alike."""

from collections import Counter
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import NamedTuple

from loadgen.commands.hunt.server import Remains
from loadgen.error_text import signature
from loadgen.model.answers import Heard
from loadgen.model.record import BROKEN, REFUSED, SILENT, Record
from loadgen.model.signature import ANSWER, FailureSignature, crash_signature, request_signature
from loadgen.model.spec import RequestSpec
from loadgen.protocols.reader import is_forced_short
from loadgen.workload.features.table import BY_NAME, is_overdriven

SHORT = "short"  # stands for a check: the answer fell short of its forced length
# After its JSON has closed, an answer that may not end holds padding, or end tokens that are counted and not shown.
_PAST_THE_END = frozenset({"garbage/marks", "garbage/loop", "schema", "usage"})


class Shot(NamedTuple):
    """One request of an attempt."""

    spec: RequestSpec
    heard: Heard

    @property
    def record(self) -> Record:
        return self.heard.record

    @property
    def flaws(self) -> list[str]:
        """What a healthy model might do too. The first is the likeliest cause of the others."""
        found = [SHORT] if is_forced_short(self.record) else list(self.heard.flaws)
        excused = {
            check for feature_value in self.spec.feature_values for check in BY_NAME[feature_value.feature].excuses
        }
        if is_overdriven(self.spec):
            excused |= _PAST_THE_END
        return [check for check in found if check not in excused]

    @property
    def is_answered(self) -> bool:
        return self.record.outcome == "ok" or self.is_doubtful

    @property
    def is_doubtful(self) -> bool:
        """Its outcome is a failure, but of a sort that only a comparison can hold against the server."""
        return is_forced_short(self.record)


class Observation(NamedTuple):
    symptom: FailureSignature
    shot: Shot | None  # None where only the probe showed it


def symptoms_of(shots: list[Shot], remains: Remains | None, counts: Callable[[Record], bool]) -> list[Observation]:
    """Each with the first request to show it, the commonest error first. A server that was lost explains all else."""
    in_order = sorted(shots, key=lambda shot: shot.record.onset_s)
    failed = [shot for shot in in_order if counts(shot.record) and not shot.is_doubtful]
    if remains and remains.after.state != "recovered":
        return [_loss(failed, remains)]
    shown: dict[FailureSignature, Observation] = {}
    errors = list(_errors(failed))
    for each in (*errors, *_flaws(in_order)):
        shown.setdefault(each.symptom, each)
    often = Counter(each.symptom for each in errors)
    return sorted(shown.values(), key=lambda each: -often[each.symptom])


def _loss(failed: list[Shot], remains: Remains) -> Observation:
    after = remains.after
    silent = next((shot for shot in failed if shot.record.outcome in SILENT), None)
    if after.state == "hung" or (silent and after.state == "down"):  # giving up on a hang may be what killed it
        return Observation(FailureSignature(family="hang", lasting=True), silent)
    if after.state == "down":
        broken = next((shot for shot in failed if shot.record.outcome in BROKEN), None)
        return Observation(crash_signature(remains.last_words), broken)
    # A dead engine words its first error in many ways, and the later ones alike.
    words = signature(after.message) if after.outcome in REFUSED else ""
    alike = next((shot for shot in failed if shot.record.outcome == after.outcome), None)
    return Observation(FailureSignature(family="error", words=words, lasting=True), alike)


def _errors(failed: list[Shot]) -> Iterator[Observation]:
    for shot in failed:
        record = shot.record
        if record.status != HTTPStatus.TOO_MANY_REQUESTS:
            yield Observation(request_signature(record.outcome, record.error), shot)


def _flaws(shots: list[Shot]) -> Iterator[Observation]:
    for shot in shots:
        if flaws := shot.flaws:
            yield Observation(FailureSignature(family=ANSWER, words=flaws[0]), shot)

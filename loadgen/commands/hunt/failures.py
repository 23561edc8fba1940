"""What an attempt showed, and when two failures look alike."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from http import HTTPStatus
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.commands.hunt.server import Remains
from loadgen.model.answers import Heard
from loadgen.model.failure import signature
from loadgen.model.record import BROKEN, REFUSED, SILENT, Record
from loadgen.model.spec import RequestSpec, Symptom
from loadgen.protocols.reader import is_forced_short
from loadgen.workload.features.table import BY_NAME, is_overdriven

ANSWER = "answer"  # the family that a healthy model may cause too
SHORT = "short"  # stands for a check: the answer fell short of its forced length
# After its JSON has closed, an answer that may not end holds padding, or end tokens that are counted and not shown.
_PAST_THE_END = frozenset({"garbage/marks", "garbage/loop", "schema", "usage"})
# Any bug could be reported in these words.
_GENERIC_WORDS = """
a aborted about above administrator after again an and api assertion asyncenginedeaderror asyncllmengine already
backend background bad be been body called cause center check code connection contact core could crashed dead detail
details died down dumped during encountered engine enginecore enginedeaderror err error errored exception exit exited
exiting failed failure fatal fault for frontend gateway generate generation had happened has help http id if in
inference instance internal internalservererror is issue it later log logs loop message more no not occurred of on
output our persists please proc problem process processing queue received request response retry root runner runtime
runtimeerror see segmentation server service shutdown shutting signal something sorry stack std stopped support
terminate terminated terminating that the this throwing to trace try type unavailable unexpected unexpectedly unknown
upstream us was we went what while with worker wrong you your
"""
_GENERIC = frozenset(_GENERIC_WORDS.split())
_FEWEST_TELLING = 2  # words
_FEWEST_IN_SENTENCE = 4
# A colon, then a token and its masked id. A word that stands alone there may well be an exception's name.
_QUOTING = re.compile(r"(.*?):(?: \S+)? \(#\)")
_SHORTEST_STEM = 20  # characters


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
    symptom: Symptom
    shot: Shot | None  # None where only the probe showed it


def symptoms_of(shots: list[Shot], remains: Remains | None, counts: Callable[[Record], bool]) -> list[Observation]:
    """Each with the first request to show it, the commonest error first. A server that was lost explains all else."""
    in_order = sorted(shots, key=lambda shot: shot.record.onset_s)
    failed = [shot for shot in in_order if counts(shot.record) and not shot.is_doubtful]
    if remains and remains.after.state != "recovered":
        return [_loss(failed, remains)]
    shown: dict[Symptom, Observation] = {}
    errors = list(_errors(failed))
    for each in (*errors, *_flaws(in_order)):
        shown.setdefault(each.symptom, each)
    often = Counter(each.symptom for each in errors)
    return sorted(shown.values(), key=lambda each: -often[each.symptom])


def _loss(failed: list[Shot], remains: Remains) -> Observation:
    after = remains.after
    silent = next((shot for shot in failed if shot.record.outcome in SILENT), None)
    if after.state == "hung" or (silent and after.state == "down"):  # giving up on a hang may be what killed it
        return Observation(Symptom(family="hang", lasting=True), silent)
    if after.state == "down":
        broken = next((shot for shot in failed if shot.record.outcome in BROKEN), None)
        return Observation(Symptom(family="crash", words=signature(remains.last_words), lasting=True), broken)
    # A dead engine words its first error in many ways, and the later ones alike.
    words = signature(after.message) if after.outcome in REFUSED else ""
    alike = next((shot for shot in failed if shot.record.outcome == after.outcome), None)
    return Observation(Symptom(family="error", words=words, lasting=True), alike)


def _errors(failed: list[Shot]) -> Iterator[Observation]:
    for shot in failed:
        record = shot.record
        if record.outcome in SILENT:
            yield Observation(Symptom(family="hang"), shot)
        elif record.outcome in BROKEN:
            yield Observation(Symptom(family="drop"), shot)
        elif record.outcome not in REFUSED:
            yield Observation(Symptom(family=record.outcome), shot)
        elif record.status != HTTPStatus.TOO_MANY_REQUESTS:
            yield Observation(Symptom(family="error", words=signature(record.error)), shot)


def _flaws(shots: list[Shot]) -> Iterator[Observation]:
    for shot in shots:
        if flaws := shot.flaws:
            yield Observation(Symptom(family=ANSWER, words=flaws[0]), shot)


def looks_like(seen: Symptom, wanted: Symptom) -> bool:
    if (seen.family, seen.lasting) != (wanted.family, wanted.lasting):
        return False
    if seen.family == "crash" and not (seen.words and wanted.words):  # a log is not always there, or flushed
        return True
    if len(wanted.words) >= _SHORTEST_STEM and seen.words.startswith(wanted.words):
        return True
    return _unquoted(seen.words) == _unquoted(wanted.words)


def _unquoted(words: str) -> str:
    """A whole sentence may end on the token that it choked on. After a mere label, the end is the error itself."""
    quoting = _QUOTING.fullmatch(words)
    return quoting[1] if quoting and len(_own_words(quoting[1])) >= _FEWEST_IN_SENTENCE else words


def _own_words(words: str) -> set[str]:
    return set(re.findall("[a-z]{2,}", words.lower())) - _GENERIC


def common_stem(one: Symptom, other: Symptom) -> Symptom | None:
    """For an error that goes on to quote the prompt or the answer."""
    pairs = zip(one.words.split(), other.words.split(), strict=False)
    stem = " ".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    if (one.family, one.lasting) != (other.family, other.lasting) or len(stem) < _SHORTEST_STEM:
        return None
    return replace(one, words=stem)


def is_telling(symptom: Symptom) -> bool:
    """Whether its words name one bug, so that it is that bug wherever it shows."""
    return symptom.family != ANSWER and is_particular(symptom.words)


def is_particular(words: str) -> bool:
    return len(_own_words(words)) >= _FEWEST_TELLING

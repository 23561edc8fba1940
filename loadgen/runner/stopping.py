"""When a trial stops sending before its end."""

import math
from collections.abc import Callable

from loadgen.model.record import SILENT, Record
from loadgen.model.trial import Trial
from loadgen.store.rules import Rules
from loadgen.store.tally import Tally
from loadgen.verdict.judge import failure_is_certain
from loadgen.verdict.margins import is_clear_miss

StopRule = Callable[[Tally, Record], bool]  # asked as each request ends
# With no ok request between them. One timeout or refusal may be that request's own.
_HOPELESS_ERRORS = 100
_HOPELESS_SILENCES = 2
_LOOKS_APART = 1.2  # times the requests: each look costs time, and is one more chance for luck
_REFILL_S = 3.0  # a rate limit turns hundreds away between two requests that it lets through


def usual_rule(trial: Trial, rules: Rules) -> StopRule:
    if trial.decisive_from and trial.requests:
        return _UntilClear(rules, trial.decisive_from, trial.requests)
    if trial.stop_at_failure:
        return lambda tally, _: failure_is_certain(tally, rules)
    return _Hopeless(rules)


class _UntilClear:
    """A full trial of a ramp also stops once its miss is beyond doubt."""

    def __init__(self, rules: Rules, first_look: int, full_size: int) -> None:
        self._rules = rules
        self._next_look = first_look
        self._full_size = full_size

    def __call__(self, tally: Tally, record: Record) -> bool:
        if failure_is_certain(tally, self._rules):
            return True
        if tally.stats.requests < self._next_look:
            return False
        self._next_look = math.ceil(_LOOKS_APART * tally.stats.requests)
        return is_clear_miss(tally, self._rules, self._full_size)


class _Hopeless:
    """A run goes on through errors, to count them. This stops it when the server has plainly gone."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._errors = 0
        self._silences = 0

    def __call__(self, tally: Tally, record: Record) -> bool:
        if record.outcome == "throttled" and record.end_s < max(tally.first_s, tally.service.advanced_s) + _REFILL_S:
            return False
        if record.outcome == "ok":
            self._errors = 0
            self._silences = 0
        elif self._rules.counts(record):
            self._errors += 1
            self._silences += record.outcome in SILENT or record.outcome == "unreachable"
        gone = self._silences >= _HOPELESS_SILENCES or self._errors >= _HOPELESS_ERRORS
        return gone and failure_is_certain(tally, self._rules)

"""When a trial stops sending before its end."""

from collections.abc import Callable

from loadgen.model.record import SILENT, Record
from loadgen.model.trial import Trial
from loadgen.store.rules import Rules
from loadgen.store.tally import Tally
from loadgen.verdict.judge import failure_is_certain

StopRule = Callable[[Tally, Record], bool]  # asked as each request ends
# With no ok request between them. One timeout or refusal may be that request's own.
_HOPELESS_ERRORS = 100
_HOPELESS_SILENCES = 2
_REFILL_S = 3.0  # a rate limit turns hundreds away between two requests that it lets through


def usual_rule(trial: Trial, rules: Rules) -> StopRule:
    if trial.stop_at_failure:
        return lambda tally, _: failure_is_certain(tally, rules)
    return _Hopeless(rules)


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

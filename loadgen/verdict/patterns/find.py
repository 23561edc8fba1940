"""The one pattern that explains most of a run's errors, if there is one."""

from collections import Counter
from typing import NamedTuple

from loadgen.model.pattern import Pattern, RateLimit
from loadgen.model.record import Record
from loadgen.protocols.gateways import says_full, says_no_upstream, says_rate_limit
from loadgen.store.fold import Fold
from loadgen.verdict.patterns.pool import find_dead_pool
from loadgen.verdict.patterns.rate import find_rate_limit
from loadgen.verdict.patterns.timeout import find_fixed_timeout

_MOST = 0.8  # of the errors: a pattern that explains fewer would hide the rest
_REPEATED = 2


class Explained(NamedTuple):
    pattern: Pattern
    errors: list[Record]  # a sample of those that it explains

    @property
    def example(self) -> Record:
        """The first of the commonest sort."""
        [(commonest, _)] = Counter((record.outcome, record.status) for record in self.errors).most_common(1)
        return next(record for record in self.errors if (record.outcome, record.status) == commonest)

    def covers(self, outcome: str | None, status: int | None) -> bool:
        return any((record.outcome, record.status) == (outcome, status) for record in self.errors)


def may_be_rate_limited(record: Record) -> bool:
    return record.outcome == "throttled" and not (says_full(record.said) or lacks_upstream(record))


def lacks_upstream(record: Record) -> bool:
    return record.status is not None and says_no_upstream(record.status, record.said)


def explain_errors(fold: Fold) -> Explained | None:
    idle = fold.preflight_records
    served = [record for record in idle if record.outcome == "ok"] + fold.samples.ok.items
    if fold.preflight_failure and not fold.trials:
        errors = [record for record in idle if record.outcome == fold.preflight_failure.record.outcome]
        return _timed_out(errors, served) or _refused_when_idle(fold.preflight_failure.record, served)
    errors = fold.samples.errors
    return _timed_out(errors, served) or _turned_away(fold, errors)


def _timed_out(errors: list[Record], served: list[Record]) -> Explained | None:
    found = find_fixed_timeout(errors, served)
    return Explained(*found) if found and len(found[1]) >= _MOST * len(errors) else None


def _refused_when_idle(refusal: Record, served: list[Record]) -> Explained | None:
    """Nothing else was in flight, so a server that had just answered and now says "too many" counts them over time."""
    if served and may_be_rate_limited(refusal) and says_rate_limit(refusal.status, refusal.said):
        return Explained(RateLimit(requests_per_s=None), [refusal])
    return None


def _turned_away(fold: Fold, errors: list[Record]) -> Explained | None:
    episode = fold.samples.episode
    if not episode or not errors:
        return None
    refusals = [record for record in errors if may_be_rate_limited(record)]
    alone = sum(record.in_flight == 1 for record in refusals) >= _REPEATED
    if len(refusals) >= _MOST * len(errors) and (limit := find_rate_limit(episode, alone)):
        return Explained(limit, refusals)
    unserved = [record for record in errors if lacks_upstream(record)]
    if len(unserved) >= _MOST * len(errors) and (pool := find_dead_pool(fold, episode)):
        return Explained(pool, unserved)
    return None

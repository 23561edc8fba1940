"""A ramp stops at its first error, which cannot show a rate limit or a dead pool. This lets the errors run on."""

from contextlib import suppress

from loadgen.errors import Inconclusive
from loadgen.model.request import Source
from loadgen.model.trial import Phase, Trial
from loadgen.runner.bench import ServerBench
from loadgen.runner.session import Session
from loadgen.store.stats import figure
from loadgen.verdict.patterns.find import lacks_upstream, may_be_rate_limited
from loadgen.verdict.run import judge_run

_SOUNDING = Phase("sound", captured=False)
_SECONDS = 4.0  # a limit that is counted by the second runs out at least three times
_ROUNDS = 6  # for each user, where answers are slow
_LONGEST_S = 30.0
_FEWEST_USERS = 8  # each waits after a refusal, so fewer would leave some of the allowance unused


async def sound_out(session: Session, bench: ServerBench, source: Source) -> None:
    fold = session.recorder.fold
    worst = judge_run(fold).worst
    record = worst.judgement.record if worst else None
    if not (worst and record and (may_be_rate_limited(record) or lacks_upstream(record))):
        return
    probe = worst.tally.probe
    if session.supervisor.state in ("down", "hung") or (probe and probe.server_exit):
        return
    settings = session.settings
    allowed = int(max(settings.levels)) if settings.levels else settings.max_concurrency
    users = max(worst.level, min(max(2 * worst.level, _FEWEST_USERS), allowed, settings.max_concurrency))
    latency_s = (figure(fold.totals().latency, "p50") or 0) / 1000
    seconds = min(max(_SECONDS, _ROUNDS * latency_s), _LONGEST_S)
    with suppress(Inconclusive):  # the ramp has its answer, whatever stops this
        await bench.run(Trial(phase=_SOUNDING, concurrency=users, duration=seconds), source, lambda *_: False)

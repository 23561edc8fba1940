"""A server with slots and a queue, in virtual time. Its trials go through the real fold, stop rules and judge."""

import heapq
import math
import random
from itertools import count

from loadgen.errors import StopReason
from loadgen.load.arrivals import arrival_times
from loadgen.model import events
from loadgen.model.axis import AXES
from loadgen.model.result import TrialResult
from loadgen.report.stories.ramp import RampStory
from loadgen.report.summary import summarize
from loadgen.runner.stopping import usual_rule
from loadgen.search.boundary import find_boundary
from loadgen.search.ladder import Ladder
from loadgen.verdict.margins import may_not_repeat
from loadgen.verdict.ramp import judge_in_run
from loadgen.verdict.samples import enough_requests
from tests.journals import new_fold, record


class QueueBench:
    """`service(rng, running)` gives a request's seconds in its slot. Its first token comes at their end."""

    can_restart = True

    def __init__(self, slots, service, seed=0, queue=math.inf, **settings):
        self.fold = new_fold("ramp", **settings)
        self._slots = slots
        self._room = slots + queue
        self._service = service
        self._rng = random.Random(seed)

    def ramp(self, **ladder):
        """Nothing here waits, so it needs no event loop."""
        usual = {"axis": AXES[self.fold.asked.axis], "enough": enough_requests(self.fold.rules.slos)}
        try:
            find_boundary(self, None, Ladder(**usual | ladder), id).send(None)
        except StopIteration as done:
            conclusion = done.value
        self.fold.add_event(events.Concluded(values=events.Conclusions(depends_on=conclusion.depends_on)))
        self.fold.add_event(events.End(stop_reason=conclusion.stop_reason))
        return summarize(self.fold, RampStory())

    async def run(self, trial, source):
        fold = self.fold
        trial.number = len(fold.trials) + 1
        load = {name: getattr(trial, name) for name in ("concurrency", "rate", "requests", "full_size")}
        fold.add_event(events.TrialStart(trial=trial.number, phase=trial.phase.name, first_index=0, **load))
        tally = fold.trials[trial.number]
        fold.add_event(self._send(trial, tally))
        fold.add_event(events.Probe(trial=trial.number, state="recovered"))
        judgement = judge_in_run(fold, tally)
        return TrialResult(
            tally.start, tally.end, tally.probe, judgement, close=may_not_repeat(tally, fold.rules, judgement)
        )

    def _send(self, trial, tally):
        rule = usual_rule(trial, self.fold.rules)
        times = arrival_times(trial.arrivals, trial.rate, str(self._rng.random())) if trial.rate else None
        free_at = [0.0] * self._slots
        open_ones = []
        stopped = None
        now = 0.0
        for sent in count():
            if times:
                now = next(times)
            elif len(open_ones) == trial.concurrency:
                now = open_ones[0][0]
            while open_ones and open_ones[0][0] <= now:
                *_, ended = heapq.heappop(open_ones)
                self.fold.add_record(ended)
                stopped = stopped or (StopReason.FAILURE if rule(tally, ended) else None)
            if stopped or sent == trial.requests:
                break
            if len(open_ones) >= self._room:
                refused = record(trial=trial.number, outcome="throttled", error="full", start_s=now, end_s=now)
                heapq.heappush(open_ones, (now, sent, refused))
                continue
            end = max(now, free_at[0]) + self._service(self._rng, min(self._slots, len(open_ones) + 1))
            heapq.heapreplace(free_at, end)
            ms = 1000 * (end - now)
            timing = {"start_s": now, "end_s": end, "ttft_ms": ms, "latency_ms": ms, "in_flight": len(open_ones) + 1}
            heapq.heappush(open_ones, (end, sent, record(trial=trial.number, backlog=len(open_ones), **timing)))
        for *_, ended in sorted(open_ones):
            self.fold.add_record(ended)
        return events.TrialEnd(trial=trial.number, sent=sent, stopped=stopped)

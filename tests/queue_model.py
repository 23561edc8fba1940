"""A server with slots and a queue, in virtual time. Its trials go through the real fold, stop rules and judge."""

import heapq
import math
import random
from itertools import count

from loadgen.commands.ramp.levels import Ladder
from loadgen.commands.ramp.search import find_boundary
from loadgen.commands.ramp.view import RampReport
from loadgen.errors import StopReason
from loadgen.load.loops import arrival_times
from loadgen.model import events
from loadgen.model.executor import TrialResult
from loadgen.model.trial import AXES
from loadgen.report.summary import summarize
from loadgen.session.sending import usual_rule
from loadgen.verdict.ramp import judge_in_run, may_not_repeat
from loadgen.verdict.slos import enough_requests
from tests.journals import new_state, record


class QueueBench:
    """`service(rng, running)` gives a request's seconds in its slot. Its first token comes at their end."""

    can_restart = True

    def __init__(self, slots, service, seed=0, queue=math.inf, **settings):
        self.state = new_state("ramp", **settings)
        self._slots = slots
        self._room = slots + queue
        self._service = service
        self._rng = random.Random(seed)

    def ramp(self, **ladder):
        """Nothing here waits, so it needs no event loop."""
        usual = {"axis": AXES[self.state.asked.axis], "enough": enough_requests(self.state.rules.slos)}
        try:
            find_boundary(self, None, Ladder(**usual | ladder), id).send(None)
        except StopIteration as done:
            conclusion = done.value
        self.state.add_event(events.Concluded(values=events.Conclusions(depends_on=conclusion.depends_on)))
        self.state.add_event(events.End(stop_reason=conclusion.stop_reason))
        return summarize(self.state, RampReport())

    async def run(self, trial, source):
        state = self.state
        trial.number = len(state.trials) + 1
        load = {name: getattr(trial, name) for name in ("concurrency", "rate", "requests", "full_size")}
        state.add_event(events.TrialStart(trial=trial.number, phase=trial.phase.name, first_index=0, **load))
        trial_stats = state.trials[trial.number]
        state.add_event(self._send(trial, trial_stats))
        state.add_event(events.Probe(trial=trial.number, state="recovered"))
        judgement = judge_in_run(state, trial_stats)
        return TrialResult(
            trial_stats.start,
            trial_stats.end,
            trial_stats.probe,
            judgement,
            close=may_not_repeat(trial_stats, state.rules, judgement),
        )

    def _send(self, trial, trial_stats):
        rule = usual_rule(trial, self.state.rules)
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
                self.state.add_record(ended)
                stopped = stopped or (StopReason.FAILURE if rule(trial_stats, ended) else None)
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
            self.state.add_record(ended)
        return events.TrialEnd(trial=trial.number, sent=sent, stopped=stopped)

"""Servers with one planted fault each, request by request in virtual time, for the ramp's search."""

import heapq
import random
from dataclasses import dataclass
from itertools import count, islice

from loadgen.commands.ramp.levels import Ladder, doubling
from loadgen.commands.ramp.search import find_boundary
from loadgen.model.answers import Seen
from loadgen.model.events import TrialEnd, TrialStart
from loadgen.model.executor import TrialResult
from loadgen.model.judgement import Judgement, SloMissed
from loadgen.model.record import Record
from loadgen.model.request import BLOCK, Request
from loadgen.model.trial import WorkDone
from tests.fake_executor import occurrence

PREFLIGHT = 5


class Mix:
    """As in a profile, what a request is like follows its position."""

    def __init__(self, seed):
        self._rng = random.Random(f"mix {seed}")
        self._drawn = []

    def requests(self, first, part=0, parts=1):
        for index in count(first + part, parts):
            while len(self._drawn) <= index % BLOCK:
                self._drawn.append((self._rng.randint(50, 1000), self._rng.choice([None, 1])))
            tokens, hang_up = self._drawn[index % BLOCK]
            yield Request(index=index, input_tokens=tokens, hang_up_tokens=hang_up)


@dataclass
class Worn:
    requests: int = PREFLIGHT
    tokens: int = 0
    hang_ups: int = 0
    seconds: float = 0.0


class ModelBench:
    """`fault(bench, request)` is asked as each request arrives. A fault that `kills` fails all in flight.

    With an `slo`, the fault only makes that request miss it.
    """

    def __init__(self, fault, seed=0, kills=False, can_restart=True, in_order=False, slo=None):
        self.slo = slo
        self.fault = fault
        self.kills = kills
        self.can_restart = can_restart
        self.in_order = in_order
        self.rng = random.Random(f"server {seed}")
        self.source = Mix(seed)
        self.worn = Worn()
        self.open = []
        self.position = 0
        self.restarts = 0
        self.results = []

    def search(self, through=None, **ladder):
        """Nothing here waits, so it needs no event loop."""
        ladder.setdefault("levels", doubling(256))
        try:
            find_boundary(through or self, self.source, Ladder(**ladder), id).send(None)
        except StopIteration as done:
            return done.value

    async def run(self, trial, source):
        died = self.kills and self.results and self.results[-1].failed  # a supervisor brings it back
        fresh = bool(died or (self.can_restart and (trial.fresh or not self.results)))
        if fresh:
            self.worn = Worn()
            self.restarts += 1
        number = len(self.results) + 1
        first = number * BLOCK + (self.position if self.in_order else 0)
        sent, failed = self._send(islice(source.requests(first, 0, 1), trial.requests), trial.concurrency)
        self.position = max(self.position, *(seen.request.index % BLOCK + 1 for seen in sent))
        start = TrialStart(
            trial=number, fresh=fresh, phase=trial.phase.name, first_index=first, concurrency=trial.concurrency
        )
        end = TrialEnd(trial=number, work_done=WorkDone(self.worn.requests, self.worn.tokens), sent=len(sent))
        judgement = Judgement("failed", "errors", record=failed) if failed else Judgement("passed")
        if self.slo and (slowest := max(seen.record.ttft_ms for seen in sent)):
            judgement = Judgement("failed", "slo", SloMissed(self.slo, slowest))
        self.results.append(TrialResult(start, end, None, judgement, occurrence() if failed else None, sent))
        return self.results[-1]

    def _send(self, requests, level):
        self.open = []
        sent = []
        failed = None
        now = self.worn.seconds
        for request in requests:
            if len(self.open) == level:
                if failed:
                    break
                now = heapq.heappop(self.open)[0]
            ends = now + self.rng.uniform(0.8, 1.2)
            record = Record(index=request.index, start_s=now, end_s=ends, outcome="ok")
            sent.append(Seen(request, now, record))
            heapq.heappush(self.open, (ends, len(sent), sent[-1]))
            self._wear(request, now)
            if self.slo:
                record.ttft_ms = 2 * self.slo.limit * self.fault(self, request)
            elif not failed and self.fault(self, request):
                failed = self.rng.choice(self.open)[2].record if self.kills else record
                failed.end_s = now + 0.01
        self.worn.seconds = max(self.open)[0]
        return sent, failed

    def _wear(self, request, now):
        self.worn.requests += 1
        self.worn.tokens += request.input_tokens
        self.worn.hang_ups += bool(request.hang_up_tokens)
        self.worn.seconds = now


def limit(rng):
    most = rng.randint(1, 100)
    return lambda executor, _: len(executor.open) > most


def noisy_limit(rng):
    """Above the limit, only some requests fail."""
    most = rng.randint(1, 60)
    share = rng.choice([0.05, 0.2, 0.5])
    return lambda executor, _: len(executor.open) > most and executor.rng.random() < share


def token_budget(rng):
    most = rng.randint(1500, 25_000)
    return lambda executor, _: sum(seen.request.input_tokens for *_, seen in executor.open) > most


def poison(one_in):
    def plant(rng):
        low = rng.randint(50, 900)
        return lambda _, request: low <= request.input_tokens < low + 950 // one_in

    return plant


def wear(measure, least, most):
    def plant(rng):
        lasts = least * (most / least) ** rng.random()
        return lambda executor, _: getattr(executor.worn, measure) > lasts

    return plant


def chance(rate):
    return lambda _: lambda executor, _: executor.rng.random() < rate


FAULTS = {
    "limit": ("load", limit),
    "noisy limit": ("load", noisy_limit),
    "token budget": ("load", token_budget),
    "poison 1 in 10": ("request", poison(10)),
    "poison 1 in 100": ("request", poison(100)),
    "wear by requests": ("history", wear("requests", 12, 1000)),
    "wear by tokens": ("history", wear("tokens", 4000, 500_000)),
    "wear by hang-ups": ("history", wear("hang_ups", 3, 300)),
    "wear by time": ("history", wear("seconds", 6, 24)),
    **{f"chance {rate:.1%}": ("chance", chance(rate)) for rate in (0.005, 0.02, 0.1, 0.3)},
}


def planted(name, seed):
    """A bench with that fault. The seed also picks how it fails, whether it can be restarted, and the workload."""
    cause, plant = FAULTS[name]
    kills, can_restart = [(True, True), (True, False), (False, True), (False, False)][seed % 4]
    kills |= cause == "history" and not can_restart  # otherwise it would fail for good, and end the ramp
    fault = plant(random.Random(f"fault {seed}"))
    return ModelBench(fault, seed, kills, can_restart, in_order=seed % 8 >= 4)

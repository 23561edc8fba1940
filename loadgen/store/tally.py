"""All that the journal holds of one trial."""

import math
from collections import Counter

from fastdigest import TDigest

from loadgen.model.events import ClientPulse, FirstFailure, Probe, TrialEnd, TrialStart
from loadgen.model.record import BLAMELESS, SILENT, Record
from loadgen.model.trial import RAMP_PHASES, Phase, phase_named
from loadgen.store.backlog import Backlog
from loadgen.store.lags import Lags
from loadgen.store.service import Service
from loadgen.store.shortfall import Shortfall
from loadgen.store.stats import Stats
from loadgen.store.survival import Survival

BUSY_CPU = 0.9  # of a core: above this, reads queue behind other work
BUSY_LAG_MS = 200  # a delay that would show in any timing
_SHORTEST_PULSE_S = 0.5  # over less, the CPU clock is too coarse
# The client is the limit after this long with a full core, or after half of a shorter trial.
LONG_BUSY_S = 10
_LEAST_BUSY_S = 2  # an opening burst alone can take this long
_WAITING_SHARE = 0.25  # of its users' time. A process that is starved of CPU is the limit long before it fills a core.
_LEAST_WAITED_S = 1.0  # less may be one hiccup in a brief trial
_LATENESS_CENTROIDS = 100


def fills_core(pulse: ClientPulse) -> bool:
    return pulse.cpu >= BUSY_CPU and pulse.seconds >= _SHORTEST_PULSE_S


class Tally:
    """A soak's stretches of load between outages add up to one."""

    def __init__(self, start: TrialStart) -> None:
        self.start = start  # of its first stretch
        self.end: TrialEnd | None = None
        self.probe: Probe | None = None
        self.onset: FirstFailure | None = None
        self.stats = Stats()
        self.first_failure: Record | None = None
        self.first_allowed: Record | None = None
        self.first_excused: dict[str, Record] = {}  # by excuse, or "client"
        self.survival = Survival()
        self.service = Service()
        # Only a ramp's trials are judged by these.
        self.backlog = Backlog(start.t, start.rate) if start.rate and self.phase in RAMP_PHASES else None
        self.shortfall = Shortfall() if start.length else None
        self.overdue = 0
        self.longest_overdue: Record | None = None
        self.first_s = math.inf
        self.last_s = 0.0
        self.last_ok_s = 0.0
        self.last_hang_s = 0.0  # when the last request that failed by its silence was given up
        self.pauses: list[tuple[float, float]] = []  # from and to, for an inquest
        self.lateness = TDigest(_LATENESS_CENTROIDS)
        self.skipped: Counter[str] = Counter()
        self.lags = Lags()
        self.cpu = 0.0
        self.busy_s = 0.0
        self.watched_s = 0.0
        self.waited_s = 0.0  # by each user of a closed loop, for the client to get to its answers
        self.kernel_clock = False
        self.batched = False
        self.superseded = False  # it was sent again, with more workers

    @property
    def phase(self) -> Phase:
        return phase_named(self.start.phase)

    @property
    def seconds(self) -> float:
        paused_s = sum(end - start for start, end in self.pauses if end < self.last_s)
        # Nobody thinks after the last request. Without that lull, the rate of a short trial would be too high.
        return max(0.0, self.last_s - self.first_s - paused_s + self.start.lull_s)

    @property
    def lag_ms(self) -> float:
        return self.lags.worst_ms

    @property
    def cpu_bound(self) -> bool:
        return self.busy_s >= min(LONG_BUSY_S, max(_LEAST_BUSY_S, self.watched_s / 2))

    @property
    def kept_users_waiting(self) -> bool:
        return self.seconds > 0 and self.waited_s >= max(_LEAST_WAITED_S, _WAITING_SHARE * self.seconds)

    @property
    def waited_share(self) -> float:
        return min(1.0, self.waited_s / max(self.seconds, self.watched_s))

    @property
    def saturated(self) -> bool:
        return self.cpu_bound or self.kept_users_waiting or self.lag_ms >= BUSY_LAG_MS

    def add(self, record: Record, failed: bool, good: bool) -> None:
        self.stats.add(record, failed, good)
        self.service.add(record)
        if self.backlog:
            self.backlog.add(record)
        if self.shortfall:
            self.shortfall.add(record)
        if record.outcome == "ok" and self.survival.last_errors:
            self.survival.add_ok(record)
        if record.overdue:
            self._add_overdue(record)
        self.first_s = min(self.first_s, record.start_s)
        self.last_s = max(self.last_s, record.end_s)
        if record.outcome == "ok":
            self.last_ok_s = max(self.last_ok_s, record.end_s)
        elif failed and record.outcome in SILENT:
            self.last_hang_s = max(self.last_hang_s, record.end_s)
        if record.intended_s is not None and record.latency_ms is not None:
            self.lateness.update(max(0.0, record.start_s - record.intended_s) * 1000)

    def _add_overdue(self, record: Record) -> None:
        self.overdue += 1
        self.longest_overdue = max(self.longest_overdue or record, record, key=lambda each: each.silent_s or 0.0)

    def add_error(self, record: Record, failed: bool) -> None:
        if not record.excuse and record.outcome not in BLAMELESS:
            self.survival.add_error(record)
        if failed:
            self.first_failure = self.first_failure or record
        elif record.excuse:
            self.first_excused.setdefault(record.excuse, record)
        elif record.outcome in BLAMELESS:
            self.first_excused.setdefault("client", record)
        else:
            self.first_allowed = self.first_allowed or record

    def add_pulse(self, pulse: ClientPulse) -> None:
        self.lags.add(pulse.lag_ms)
        self.watched_s += pulse.seconds
        self.kernel_clock |= pulse.kernel_clock
        self.batched |= pulse.batched
        if self.start.concurrency:
            # An answer that lay unread during a pause may seem to have come after it, so the pause itself counts.
            paused_s = pulse.lag_ms / 1000 if pulse.lag_ms >= BUSY_LAG_MS else 0.0
            self.waited_s += max(paused_s, pulse.waited_s / self.start.concurrency)
        if pulse.seconds >= _SHORTEST_PULSE_S:
            self.cpu = max(self.cpu, pulse.cpu)
        if fills_core(pulse):
            self.busy_s += pulse.seconds

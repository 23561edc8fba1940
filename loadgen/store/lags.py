"""How long the client's event loop was held up, pulse by pulse, in bounded memory."""

import math
from dataclasses import dataclass, field

NOTICEABLE_LAG_MS = 20  # the monitor's own tick
_WORST_KEPT = 32  # more long lags than this are no accident, and the shortest of them stands for the rest
_FEWEST_FOR_A_HABIT = 3  # pulses


@dataclass
class Lags:
    worst: list[float] = field(default_factory=list)  # the longest first
    total_ms: float = 0.0  # of the noticeable ones
    pulses: int = 0

    @property
    def worst_ms(self) -> float:
        return self.worst[0] if self.worst else 0.0

    @property
    def usual_ms(self) -> float:
        """The lag that at least half of the pulses had."""
        if self.pulses < _FEWEST_FOR_A_HABIT:
            return 0.0
        return min(self.worst[: self.pulses // 2 + 1][-1], self.total_ms / self.pulses)

    def reached_by(self, share: float) -> float:
        """The lag that this share of the pulses had. Beyond those that are kept, only the noticeable ones count."""
        count = max(1, math.ceil(share * self.pulses))
        return self.worst[count - 1] if count <= len(self.worst) else min(self.total_ms / count, self.worst_ms)

    def add(self, lag_ms: float) -> None:
        self.merge(Lags([lag_ms], lag_ms if lag_ms >= NOTICEABLE_LAG_MS else 0.0, pulses=1))

    def merge(self, other: "Lags") -> None:
        self.worst = sorted(self.worst + other.worst, reverse=True)[:_WORST_KEPT]
        self.total_ms += other.total_ms
        self.pulses += other.pulses

"""Counts and t-digests over any set of records, in bounded memory."""

from collections import Counter

from fastdigest import TDigest

from loadgen.model import Json, Record

MEASURES = ("ttft_ms", "tpot_ms", "itl_ms", "latency_ms")


def stored_digest(digest: TDigest) -> Json:
    """A form that both fastdigest and the `tdigest` package load."""
    stored: Json = dict(digest.to_dict())
    return stored | {"centroids": [{"m": round(c["m"], 3), "c": int(c["c"])} for c in stored["centroids"]]}


def figure(digest: TDigest, statistic: str) -> float | None:
    if digest.is_empty():
        return None
    if statistic in ("mean", "max"):
        return digest.mean() if statistic == "mean" else digest.max()
    return digest.percentile(float(statistic[1:]))


def figures(digest: TDigest) -> Json | None:
    if digest.is_empty():
        return None
    return {name: round(figure(digest, name) or 0.0, 3) for name in ("mean", "p50", "p90", "p99", "max")}


class Stats:
    """Timings and tokens hold ok requests only."""

    def __init__(self, centroids: int = 300) -> None:
        self.outcomes: Counter[str] = Counter()
        self.failures = 0  # those that count against the server
        self.judged = 0  # requests that could have
        self.good = 0  # ok, and within every SLO
        self.input_tokens = self.output_tokens = self.asked_input_tokens = self.cached_tokens = 0
        self.counted = 0  # ok requests whose tokens the server counted
        self.digests = {name: TDigest(centroids) for name in MEASURES}
        self.peak_in_flight = self.peak_prompt_tokens = 0

    @property
    def requests(self) -> int:
        return self.outcomes.total()

    @property
    def ok(self) -> int:
        return self.outcomes["ok"]

    def add(self, record: Record, failed: bool, good: bool) -> None:
        outcome = record.outcome
        self.outcomes[outcome] += 1
        if record.in_flight > self.peak_in_flight:
            self.peak_in_flight = record.in_flight
        if record.prompt_tokens_in_flight > self.peak_prompt_tokens:
            self.peak_prompt_tokens = record.prompt_tokens_in_flight
        if outcome != "ok":
            self.failures += failed
            self.judged += outcome not in ("cancelled", "client_error") and not record.excuse
            return
        self.judged += 1
        self.good += good
        self.counted += record.token_source == "server"
        self.input_tokens += record.input_tokens or 0
        self.output_tokens += record.output_tokens or 0
        self.asked_input_tokens += record.asked_input_tokens
        self.cached_tokens += record.cached_tokens or 0
        digests = self.digests
        if record.ttft_ms is not None:
            digests["ttft_ms"].update(record.ttft_ms)
        if record.tpot_ms is not None:
            digests["tpot_ms"].update(record.tpot_ms)
        if record.latency_ms is not None:
            digests["latency_ms"].update(record.latency_ms)

    def merge(self, other: "Stats") -> None:
        self.outcomes += other.outcomes
        for name, value in vars(other).items():
            if isinstance(value, int):
                mine = getattr(self, name)
                setattr(self, name, max(mine, value) if name.startswith("peak") else mine + value)
        for name, digest in other.digests.items():
            self.digests[name].merge_inplace(digest)

    def rates(self, seconds: float) -> dict[str, float | None]:
        counts = {"requests_per_s": self.ok, "output_tokens_per_s": self.output_tokens, "goodput_per_s": self.good}
        return {name: round(n / seconds, 3) if self.ok and seconds > 0 else None for name, n in counts.items()}

    def summary(self, seconds: float, has_slo: bool = False) -> Json:
        source = "server" if self.counted == self.ok else "mixed" if self.counted else "estimate"
        return {
            "requests": self.requests,
            "outcomes": dict(self.outcomes.most_common()),
            "failures": self.failures,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "asked_input_tokens": self.asked_input_tokens,
            "cached_tokens": self.cached_tokens,
            "token_source": source if self.ok else None,
            **self.rates(seconds),
            **({} if has_slo else {"goodput_per_s": None}),
            **{name: figures(digest) for name, digest in self.digests.items()},
        }

"""Whether a trial passed. Never pass a server that failed; never blame one that did not."""

import math
from typing import NamedTuple

from loadgen.model import Json, Record
from loadgen.results.fold import Rules, Tally
from loadgen.results.stats import figure
from loadgen.results.timeline import Bucket, Timeline
from loadgen.slo import Slo
from loadgen.units import plural, show_duration

WORKERS_HINT = "Spread the load with --workers N."
_LATE_MS = 250


class Judgement(NamedTuple):
    verdict: str  # passed, failed, inconclusive or interrupted
    reason: str = ""
    message: str = ""
    hint: str = ""
    record: Record | None = None
    at_s: float | None = None


def failure_is_certain(tally: Tally, rules: Rules) -> bool:
    """No requests still to come could bring the error rate back within bounds."""
    stats, planned = tally.stats, tally.plan.get("requests")
    if not rules.max_error_rate or not stats.failures:
        return bool(stats.failures)
    if planned and not tally.plan.get("whole_conversations"):
        return bool(stats.failures > rules.max_error_rate * planned)
    return _beyond_chance(stats.failures, stats.judged, rules.max_error_rate)


def judge(tally: Tally, rules: Rules) -> Judgement:
    stats, probe, first = tally.stats, tally.probe, tally.first
    stopped = tally.end.get("stopped") if tally.end else "interrupted"
    over = stats.failures > rules.max_error_rate * stats.judged + 1e-9
    if over and (stopped in (None, "failure") or failure_is_certain(tally, rules)):
        return Judgement("failed", "errors", record=first["failure"])
    if probe and probe["state"] != "recovered" and not probe.get("excuse"):
        return Judgement("failed", "probe", record=first.get("failure") or first.get("allowed"))
    if doubt := _doubt(tally):
        return doubt
    if stopped not in (None, "failure"):
        return Judgement("interrupted" if stopped == "interrupted" else "inconclusive", stopped)
    if not stats.ok and (record := first.get("failure") or first.get("allowed")):
        return Judgement("failed", "errors", record=record)
    # A replayed hang-up has no ok request to show; the probe after it speaks for the server.
    if not stats.ok and not (stats.requests and tally.plan.get("phase") in ("replay", "shrink") and probe):
        return Judgement(
            "inconclusive",
            "no_ok_request",
            "No request ran to its end, so nothing shows that the server works.",
            "Let some requests finish: lower the share that cancels, or raise --grace or --context-window.",
        )
    return _judge_slos(tally, rules) or _undelivered(tally) or Judgement("passed")


def _doubt(tally: Tally) -> Judgement | None:
    first, probe = tally.first, tally.probe or {}
    if "client" in first or probe.get("excuse") == "client":
        said = first["client"].error if "client" in first else probe.get("message")
        hint = f"Raise the hard limit on open files (ulimit -Hn), or check the proxy. {WORKERS_HINT}"
        return Judgement("inconclusive", "client_error", f"The client was the limit: {said}.", hint)
    if "quota" in first or probe.get("excuse") == "quota":
        said = first["quota"].error if "quota" in first else probe.get("message")
        return Judgement("inconclusive", "quota", f"A quota or the key ran out: {said}", "Use a key with room.")
    if "slow" in first:
        return Judgement(
            "inconclusive",
            "slow",
            f"The server is slow, not broken: {first['slow'].error}, while it kept working.",
            "Set --first-token-timeout and --timeout yourself: higher to wait, or as they are to call this a failure.",
        )
    return None


def _undelivered(tally: Tally) -> Judgement | None:
    asked, peak = tally.plan.get("concurrency") or 0, tally.stats.peak_in_flight
    if peak < asked:
        return Judgement(
            "inconclusive",
            "level_not_reached",
            f"Only {peak:,} of {asked:,} requests were ever in flight together.",
            "Send more requests, or longer ones.",
        )
    if dropped := tally.skipped["cap"]:
        return Judgement(
            "inconclusive",
            "in_flight_cap",
            f"The cap on requests in flight held back {plural(dropped, 'request')}, so the load was not delivered.",
            "Raise --max-in-flight, or lower the rate.",
        )
    if (late := figure(tally.lateness, "p90") or 0) > _LATE_MS and tally.plan.get("phase") != "shrink":
        message = f"The schedule was not kept: one request in ten left over {show_duration(late / 1000)} late."
        return Judgement("inconclusive", "client_saturated", message, WORKERS_HINT)
    return None


def slo_value(slo: Slo, tally: Tally) -> float | None:
    if slo.statistic:
        return figure(tally.stats.digests[slo.metric], slo.statistic)
    return tally.stats.rates(tally.seconds)[slo.metric]


def _judge_slos(tally: Tally, rules: Rules) -> Judgement | None:
    doubt = None
    for slo in rules.slos:
        value = slo_value(slo, tally)
        if value is None:
            message = f"The SLO {slo.text} has no samples, so it cannot pass."
            doubt = Judgement("inconclusive", "slo_unmeasured", message, "It needs streamed answers of 2+ tokens.")
        elif not slo.holds(value):
            message = f"{slo.text} was missed: {slo.show(value)}"
            if not _may_be_the_client(slo, value, tally.lag_ms, tally.cpu_bound):
                return Judgement("failed", "slo", message)
            message += f", but loadgen was held up for {show_duration(tally.lag_ms / 1000)}, which could explain that."
            hint = WORKERS_HINT if tally.cpu_bound else "Run it again on a quieter machine."
            doubt = Judgement("inconclusive", "client_saturated", message, hint)
    return doubt


def _may_be_the_client(slo: Slo, value: float, lag_ms: float, cpu_bound: bool) -> bool:
    if not slo.statistic:
        return cpu_bound
    # A read waits at most about one lag. With the core full, the sampled lag understates it.
    return (cpu_bound or lag_ms >= 20) and slo.holds(value - (4 if cpu_bound else 1.5) * lag_ms)


def _beyond_chance(bad: float, of: int, rate: float) -> bool:
    """More than `rate` allows, by so much that luck does it less than once in a thousand (Chernoff)."""
    expected = of * rate
    if bad <= expected or not expected:
        return bad > expected
    return bad * math.log(bad / expected) - (bad - expected) > 7


def judge_windows(windows: Timeline, rules: Rules) -> Judgement | None:
    """The first window of a soak that fails by itself, so that a bad stretch is not averaged away."""
    for place, window in enumerate(windows.buckets):
        if window.failures and _beyond_chance(window.failures, window.judged, rules.max_error_rate):
            return Judgement("failed", "errors", record=window.first_failure)
        for slo in rules.slos:
            if (value := _window_miss(slo, window)) is not None:
                at = windows.start_of(place)
                message = f"{slo.text} was missed in the window from {show_duration(at)}: {slo.show(value)}"
                return Judgement("failed", "slo", message, at_s=at)
    return None


def _window_miss(slo: Slo, window: Bucket) -> float | None:
    if not slo.statistic or (value := figure(digest := window.digests[slo.metric], slo.statistic)) is None:
        return None
    if slo.holds(value) or _may_be_the_client(slo, value, window.peak_lag_ms, bool(window.busy_pulses)):
        return None
    if slo.statistic == "mean":
        return (
            value
            if digest.n_values >= 5 and slo.holds(value - 3 * digest.std() / digest.n_values**0.5) is False
            else None
        )
    allowed = 0.0 if slo.statistic == "max" else 1 - float(slo.statistic[1:]) / 100
    return value if _beyond_chance((1 - digest.cdf(slo.limit)) * digest.n_values, digest.n_values, allowed) else None


def excluded_rate(clean: int) -> float:
    """The failure rate that this many clean requests exclude, with 95% confidence."""
    return 1 - math.pow(0.05, 1 / clean)


def ruled_out(stats: Json) -> float | None:
    clean = stats["outcomes"].get("ok", 0)
    return round(excluded_rate(clean), 6) if clean and not stats["failures"] else None

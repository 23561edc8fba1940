"""Two runs side by side, and whether the later one is worse beyond tolerance and noise."""

import math
from collections import defaultdict
from typing import NamedTuple

from fastdigest import TDigest

from loadgen.errors import Exit
from loadgen.model import FORMAT, Json
from loadgen.results.fold import Fold
from loadgen.results.judge import judge
from loadgen.results.stats import Stats
from loadgen.results.summary import summarize
from loadgen.text import one_line
from loadgen.units import show_change

_FLOOR_MS = {"ttft_ms": 10.0, "tpot_ms": 0.5, "latency_ms": 20.0}  # smaller changes are scheduling noise
_MIN_SAMPLES = 6
_Z = 3.0
_WORKLOAD = ("stream", "output_tokens", "param", "rate", "arrivals", "rounds", "level_duration", "speed")


class Level(NamedTuple):
    stats: Stats
    seconds: float
    verdict: str
    saturated: bool


def levels(fold: Fold) -> dict[float, Level]:
    """Trials merged by their load, in rising order. An open loop's load is its rate."""
    grouped = defaultdict(list)
    for tally in fold.trials.values():
        grouped[tally.plan.get("concurrency") or tally.plan.get("rate") or 0].append(tally)
    merged = {}
    for load, tallies in sorted(grouped.items()):
        stats, verdicts = Stats(), {judge(tally, fold.rules).verdict for tally in tallies}
        for tally in tallies:
            stats.merge(tally.stats)
        verdict = "failed" if "failed" in verdicts else "passed" if "passed" in verdicts else verdicts.pop()
        merged[load] = Level(stats, sum(t.seconds for t in tallies), verdict, any(t.saturated for t in tallies))
    return merged


def compare_runs(before: Fold, after: Fold, tolerance: float) -> Json:
    old, new = summarize(before), summarize(after)
    old_levels, new_levels = levels(before), levels(after)
    rows = [_row(load, old_levels[load], new_levels[load], tolerance) for load in old_levels if load in new_levels]
    known = {(row["outcome"], row["signature"]) for row in old["errors"]}
    new_errors = [row for row in new["errors"] if (row["outcome"], row["signature"]) not in known]
    regressions = _breaking(old, new, tolerance) + [text for row in rows for text in row["regressions"]]
    # A server that now goes further meets new errors at its new limit. That is no regression.
    further = (new["first_failing_concurrency"] or 0) > (old["first_failing_concurrency"] or math.inf) or _untried(
        old, new
    )
    if new["verdict"] == old["verdict"] == "failed" and not further and not _same_crash(old, new):
        regressions += [f"New error: {one_line(str(row['example']))}" for row in new_errors if row["counted"]][:3]
    warnings = _differences(before, after)
    unsure = [name for name, s in (("earlier", old), ("later", new)) if s["verdict"] not in ("passed", "failed")]
    warnings += [f"The {name} run has no verdict of its own." for name in unsure]
    if not rows:
        warnings.append("The runs share no load level, so their speed is not compared.")
    verdict, message = _verdict(old, new, regressions, tolerance)
    keys = ("run_dir", "command", "verdict", "message", "first_failing_concurrency", "highest_passing_concurrency")
    return {
        "format": FORMAT,
        "command": "compare",
        "verdict": verdict,
        "message": message,
        "tolerance": tolerance,
        "before": {key: old[key] for key in (*keys, "started", "version")},
        "after": {key: new[key] for key in (*keys, "started", "version")},
        "regressions": regressions,
        "new_errors": new_errors,
        "levels": rows,
        "warnings": warnings,
        "exit_code": int({"passed": Exit.PASSED, "failed": Exit.FAILED}.get(verdict, Exit.INCONCLUSIVE)),
    }


def _verdict(old: Json, new: Json, regressions: list[str], tolerance: float) -> tuple[str, str]:
    if regressions:
        return "failed", f"The later run is worse. {regressions[0]}"
    if new["verdict"] not in ("passed", "failed"):
        return "inconclusive", "No regression so far, but the later run did not reach a verdict."
    if new["failure"] and old["verdict"] not in ("passed", "failed"):
        return "inconclusive", "The later run failed, and the earlier one has no verdict to compare it with."
    how = "still failed" if old["failure"] else "failed beyond the levels that the earlier one tried"
    return "passed", f"No regression beyond {tolerance:.0%} and noise." + (
        f" The later run {how}." if new["failure"] else ""
    )


def _untried(old: Json, new: Json) -> bool:
    """The later run failed at a level beyond any that the earlier one tried."""
    tried = [trial["concurrency"] for trial in old["trials"] if trial["concurrency"]]
    return bool(tried) and (new["highest_passing_concurrency"] or 0) >= max(tried)


def _same_crash(old: Json, new: Json) -> bool:
    """One crash shows as a reset, a close or a refusal, by luck."""
    return bool(old["failure"]["server_after"] == new["failure"]["server_after"] == "down")


def _breaking(old: Json, new: Json, tolerance: float) -> list[str]:
    was, now = old["first_failing_concurrency"], new["first_failing_concurrency"]
    if new["verdict"] != "failed" or _untried(old, new):
        return []
    if old["verdict"] == "passed":
        return [f"It passed before. {new['message']}"]
    if old["verdict"] != "failed":
        return (
            [f"That level passed before. {new['message']}"]
            if now and now <= (old["highest_passing_concurrency"] or 0)
            else []
        )
    found = []
    by_luck = {old["failure"]["depends_on"], new["failure"]["depends_on"]} <= {"chance", "history"}
    # The earlier boundary lies anywhere above its last pass, so that is what the later run must undercut.
    if new["command"] == "ramp" and was and now and not by_luck:
        if now < ((old["highest_passing_concurrency"] or 0) + 1) * (1 - tolerance) + 1e-9 and now < was:
            found.append(f"The first failing level fell from {was:,} to {now:,}.")
    elif new["command"] != "ramp" and was == now:
        a, b = old["totals"], new["totals"]
        if a["requests"] and b["requests"]:
            rate_a, rate_b = a["failures"] / a["requests"], b["failures"] / b["requests"]
            # Requests in flight together fail together, so they count as one observation.
            error = math.sqrt((rate_a / a["requests"] + rate_b / b["requests"]) * (now or 1))
            if rate_b > rate_a * (1 + tolerance) and rate_b - rate_a > _Z * error:
                found.append(f"The error rate rose from {rate_a:.2%} to {rate_b:.2%}.")
        if old.get("availability") and (1 - new.get("availability", 1)) > 2 * (1 - old["availability"]) + 0.01:
            found.append(f"Availability fell from {old['availability']:.2%} to {new['availability']:.2%}.")
    return found


def _row(load: float, old: Level, new: Level, tolerance: float) -> Json:
    where = f"At a load of {load:g}, the" if load else "The"
    # A failed level was cut short, and a busy client blurs timings.
    comparable = old.verdict == new.verdict == "passed" or min(old.stats.ok, new.stats.ok) >= 30 * max(load, 1)
    comparable = comparable and not new.saturated
    row: Json = {"load": load or None, "verdicts": [old.verdict, new.verdict], "regressions": []}
    for name, floor in _FLOOR_MS.items():
        a, b = old.stats.digests[name], new.stats.digests[name]
        row[name] = [None if digest.is_empty() else round(digest.median(), 3) for digest in (a, b)]
        if comparable and None not in row[name]:
            for label, q in (("median", 0.5), ("p99", 0.99)):
                was, now = a.quantile(q), b.quantile(q)
                if (
                    now > was * (1 + tolerance)
                    and now - was > floor / (1 - q) ** 0.5 * 0.7
                    and _beyond_noise(a, b, load, q)
                ):
                    row["regressions"].append(f"{where} {label} {show_change(name, was, now)}.")
                    break
    was, now = row["output_tokens_per_s"] = [
        level.stats.rates(level.seconds)["output_tokens_per_s"] for level in (old, new)
    ]
    a, b = old.stats.digests["latency_ms"], new.stats.digests["latency_ms"]
    if comparable and was and now and now < was * (1 - tolerance):
        if b.mean() - a.mean() > _FLOOR_MS["latency_ms"] and _beyond_noise(a, b, load, 0.5):
            row["regressions"].append(f"{where} {show_change('output_tokens_per_s', was, now)}.")
    return row


def _beyond_noise(old: TDigest, new: TDigest, load: float, q: float) -> bool:
    """Whether the two quantiles' confidence intervals are apart. That assumes no shape of distribution."""
    bounds = []
    for digest, sign in ((old, 1), (new, -1)):
        if digest.n_values < _MIN_SAMPLES / (2 * (1 - q)):
            return False
        # Requests of one burst share their luck, so they count as fewer.
        samples = digest.n_values / math.sqrt(max(load, 1))
        rank = q + sign * _Z / math.sqrt(2) * math.sqrt(q * (1 - q) / samples)
        bounds.append(digest.quantile(min(1.0, max(0.0, rank))))
    return bounds[1] > bounds[0]


def _differences(before: Fold, after: Fold) -> list[str]:
    def traits(fold: Fold) -> Json:
        run, workload = fold.run, fold.run.get("workload") or {}
        dialect = run.get("dialect") or {}
        return {
            "command": run["command"],
            "requests": workload.get("digest") or (workload.get("profile") or {}).get("requests"),
            "context window": (run.get("calibration") or {}).get("window"),
            "API": dialect.get("api"),
            "model": dialect.get("model"),
            "concurrency": run["settings"].get("concurrency"),
            **{name: run["settings"].get(name) for name in _WORKLOAD},
        }

    old, new = traits(before), traits(after)
    differing = [name for name in old if old[name] != new[name]]
    return (
        [f"The workloads differ ({', '.join(differing)}), so the figures may not be comparable."] if differing else []
    )

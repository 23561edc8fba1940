"""summary.json: the run's verdict and figures, derived from the fold."""

from collections import Counter

import msgspec

from loadgen.errors import Exit
from loadgen.model import FORMAT, Json
from loadgen.results import explain
from loadgen.results.decay import find_decay
from loadgen.results.failure import preflight_failure, trial_failure
from loadgen.results.fold import Fold, Tally
from loadgen.results.judge import Judgement, judge, judge_windows, ruled_out, slo_value
from loadgen.results.notices import notices
from loadgen.results.stats import figures
from loadgen.units import show_change


def summarize(fold: Fold, running: bool = False) -> Json:
    run, rules = fold.run, fold.rules
    tallies = [fold.trials[number] for number in sorted(fold.trials)]
    judged = [(tally, judge(tally, rules)) for tally in tallies]
    outages = _outages(fold)
    decay = _decay(fold, outages)
    if fold.windows and judged:
        judged[0] = tallies[0], _judge_soak(fold, judged[0][1], outages, decay)
    failed = [(tally, judgement) for tally, judgement in judged if judgement.verdict == "failed"]
    worst = min(failed, key=lambda pair: pair[0].plan.get("concurrency") or 0, default=None)
    failure = preflight_failure(fold) or (worst and trial_failure(fold, *worst, outages))
    first_failing = failure and failure["concurrency"]
    passing = [t.plan.get("concurrency") for t, judgement in judged if judgement.verdict == "passed"]
    end = fold.end or {"stop_reason": "running" if running else "killed"}
    verdict, doubt = _verdict(run["command"], bool(failure), end, [judgement for _, judgement in judged])
    seconds = sum(tally.seconds for tally in tallies)
    trials = [trial_summary(fold, tally, judgement) for tally, judgement in judged]
    summary = {
        "format": FORMAT,
        "command": run["command"],
        "verdict": verdict,
        "stop_reason": doubt.reason if doubt and not failure else end["stop_reason"],
        "signal": end.get("signal"),
        "message": "",
        "first_failing_concurrency": first_failing,
        "highest_passing_concurrency": max(
            (level for level in passing if level and level < (first_failing or level + 1)), default=None
        ),
        "knee_concurrency": _knee(trials) if run["command"] == "ramp" else None,
        "failure": failure,
        "doubt": {"message": doubt.message, "hint": doubt.hint} if doubt and doubt.message else None,
        "totals": fold.totals().summary(seconds, bool(rules.slos)),
        "trials": trials,
        "kinds": _kinds(fold, seconds),
        "errors": fold.errors.rows(),
        "outages": outages,
        "decay": decay,
        "restarts": len(fold.restarts),
        "incidents": fold.incidents,
        "gaps": fold.gaps,
        "server_metrics": fold.metrics,
        "skipped": dict(sum((tally.skipped for tally in tallies), Counter())),
        "clipped": fold.counts["clipped"],
        "warnings": notices(fold, tallies),
        "client": {
            "saturated": any(tally.saturated for tally in tallies),
            "max_loop_lag_ms": max((tally.lag_ms for tally in tallies), default=None),
            "max_cpu": max((tally.cpu for tally in tallies), default=0) or None,
            "resent": fold.counts["resent"],
            "route": "proxy" if run["settings"].get("proxy") else "direct",
        },
        "url": run["settings"]["url"],
        **{key: (run.get("dialect") or {}).get(key) for key in ("api", "model", "server", "version")},
        "seed": run.get("seed"),
        "started": run.get("started"),
        "duration_s": round(fold.now_s, 3),
        "run_dir": str(fold.folder),
        **_availability(fold, failure, outages),
        **{key: value for key, value in fold.findings.items() if key != "depends_on"},
    }
    summary["exit_code"] = _exit_code(summary, end)
    return summary | explain.in_words(summary, run)


def _verdict(command: str, failed: bool, end: Json, judgements: list[Judgement]) -> tuple[str, Judgement | None]:
    doubt = next((judgement for judgement in reversed(judgements[-1:]) if judgement.verdict == "inconclusive"), None)
    if end.get("message"):
        doubt = Judgement("inconclusive", end["stop_reason"], end["message"], end.get("hint", ""))
    if failed and not (command == "shrink" and end["stop_reason"] == "not_reproduced"):
        return "failed", doubt
    if end["stop_reason"] in ("interrupted", "killed"):
        return "interrupted", None
    if end["stop_reason"] == "running":
        return "inconclusive", None
    passed = not doubt and judgements and judgements[-1].verdict == "passed"
    return ("passed" if passed else "inconclusive"), doubt


def _exit_code(summary: Json, end: Json) -> int:
    interrupted = 128 + end.get("signal", 2)
    if summary["command"] == "shrink":
        found = (summary.get("shrunk") or {}).get("reproduced")
        return Exit.PASSED.value if found else interrupted if "signal" in end else Exit.INCONCLUSIVE.value
    codes = {"passed": Exit.PASSED.value, "failed": Exit.FAILED.value, "interrupted": interrupted}
    return int(codes.get(summary["verdict"], Exit.INCONCLUSIVE))


def trial_summary(fold: Fold, tally: Tally, judgement: Judgement) -> Json:
    stats, plan = tally.stats.summary(tally.seconds, bool(fold.rules.slos)), tally.plan
    return {
        "trial": plan.get("trial"),
        "phase": plan.get("phase"),
        "concurrency": plan.get("concurrency"),
        "rate": plan.get("rate"),
        "verdict": judgement.verdict,
        "reason": judgement.reason or None,
        "error": judgement.record.error if judgement.record else judgement.message or None,
        "peak_in_flight": tally.stats.peak_in_flight,
        "peak_prompt_tokens_in_flight": tally.stats.peak_prompt_tokens,
        "start_s": plan.get("t"),
        "duration_s": round(tally.seconds, 3),
        **stats,
        "send_lateness_ms": figures(tally.lateness),
        "slos": [
            slo.stored() | {"value": (value := slo_value(slo, tally)), "met": slo.holds(value)}
            for slo in fold.rules.slos
        ],
        "rules_out_failure_rate": ruled_out(stats) if judgement.verdict == "passed" else None,
        "server_after": tally.probe and tally.probe["state"],
    }


def _judge_soak(fold: Fold, whole: Judgement, outages: list[Json], decay: Json | None) -> Judgement:
    assert fold.windows
    found = [judge_windows(fold.windows, fold.rules), whole if whole.verdict == "failed" else None]
    if outages:
        found.append(Judgement("failed", "outage", at_s=outages[0]["start_s"]))
    if decay and decay["change"] > fold.rules.max_decay:
        message = show_change(decay["metric"], decay["baseline"], decay["latest"])
        found.append(Judgement("failed", "decay", message, at_s=decay["onset_s"]))
    failures = [judgement for judgement in found if judgement]
    # A request's own failure says more than the outage that it was the start of.
    return min(failures, key=lambda j: j.record.onset_s - 1 if j.record else j.at_s or fold.now_s, default=whole)


def _outages(fold: Fold) -> list[Json]:
    return [
        {
            "start_s": outage["start_s"],
            "length_s": round(outage.get("end_s", fold.now_s) - outage["start_s"], 3),
            "cause": outage["cause"],
            "recovered": "end_s" in outage,
            **{key: outage.get(key) for key in ("outcome", "message", "metrics")},
            "probe": outage.get("probe") or {},
        }
        for outage in fold.outages
    ]


def _decay(fold: Fold, outages: list[Json]) -> Json | None:
    if not fold.windows:
        return None
    breaks = [(outage["start_s"], outage["start_s"] + outage["length_s"]) for outage in outages]
    breaks += [(gap["start_s"], gap["start_s"]) for gap in fold.gaps]
    decay = find_decay(fold.windows, breaks, fold.rules.max_decay, closed=not fold.run["settings"].get("rate"))
    stored: Json | None = msgspec.to_builtins(decay)
    return stored


def _availability(fold: Fold, failure: Json | None, outages: list[Json]) -> Json:
    if fold.run["command"] != "soak":
        return {}
    start = fold.windows.start if fold.windows else fold.now_s
    down = sum(outage["length_s"] for outage in outages)
    return {
        "time_to_first_failure_s": round(max(0.0, (failure["at_s"] or 0) - start), 3) if failure else None,
        "availability": round(max(0.0, 1 - down / (fold.now_s - start)), 6) if fold.now_s > start else None,
        "window_s": fold.windows and round(fold.windows.width, 3),
    }


def _kinds(fold: Fold, seconds: float) -> Json:
    kinds = {name: stats.summary(seconds, bool(fold.rules.slos)) for name, stats in sorted(fold.kinds.items())}
    for (kind, varied), outcomes in sorted(fold.variants.items()):
        kinds[kind].setdefault("varied", {})[varied] = dict(outcomes)
    return kinds


def _knee(trials: list[Json]) -> int | None:
    """The lowest level with 85% of the best throughput, if twice its load was tried and bought no more."""
    rates: dict[int, float] = {}
    for trial in trials:
        if trial["verdict"] == "passed" and trial["output_tokens_per_s"]:
            rates.setdefault(trial["concurrency"], trial["output_tokens_per_s"])
    knee = min((level for level, rate in rates.items() if rate >= 0.85 * max(rates.values())), default=None)
    return knee if knee and max(rates) >= 2 * knee else None

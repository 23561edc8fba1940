"""A summary in words: the verdict, how sure it is, and what to try next."""

import json
import shlex

from loadgen.model import Json
from loadgen.results.judge import excluded_rate
from loadgen.text import one_line
from loadgen.units import plural, show_duration

WHAT = {
    "throttled": "it turned requests away",
    "rejected": "it rejected requests",
    "server_error": "it answered with errors",
    "truncated": "it cut answers short",
    "empty": "it gave empty answers",
    "malformed": "its answers broke the protocol",
    "corrupted": "an answer held another request's text",
    "disconnected": "it dropped connections",
    "unreachable": "it could not be reached",
    "stalled": "its streams stalled",
    "timeout": "it did not answer in time",
    "slo": "it missed an SLO",
    "decay": "it slowed down",
}
AFTER = {
    "recovered": "the server answered normally again",
    "throttled": "the server still turned a single request away",
    "erroring": "the server was still up, but failed even a single request",
    "hung": "the server was still up, but answered nothing",
    "down": "the server was down",
}
_CAUSES = {
    "history": "The cause is history, not the level: a fresh server fails after about the same amount of work.",
    "chance": "It comes and goes, so the level is not an exact boundary.",
    "request": "It fails without any load.",
}
_REACH = ("cacert", "insecure", "proxy", "header", "server_cmd", "restart_cmd", "server_log", "recovery_timeout")
_NOT_AGAIN = ("url", "command", "source", "api_key", "out", "resume", "junit", "notify")


def in_words(summary: Json, run: Json) -> Json:
    return {"message": _headline(summary), "evidence": _evidence(summary), "next_command": _next(summary, run)}


def _load(summary: Json) -> str:
    trial = summary["trials"][0] if summary["trials"] else {}
    if trial.get("rate"):
        return f" at {trial['rate']:g} requests a second"
    return f" at concurrency {trial['concurrency']:,}" if trial.get("concurrency") else ""


def _headline(summary: Json) -> str:
    verdict, passed = summary["verdict"], summary["highest_passing_concurrency"]
    if finding := summary.get("finding"):
        return f"The failure {finding}."
    if verdict == "failed":
        return _failed(summary)
    totals, so_far = summary["totals"], f" Concurrency {passed:,} had passed." if passed else ""
    if verdict == "passed":
        errors = totals["requests"] - totals["outcomes"].get("ok", 0) - totals["outcomes"].get("cancelled", 0)
        counted = plural(totals["requests"], "request")
        counted += f", {errors:,} with errors that were allowed" if errors else " with no failure"
        if summary["command"] == "ramp":
            return f"The server passed every level up to concurrency {passed:,}: {counted}."
        span = show_duration(sum(trial["duration_s"] for trial in summary["trials"]))
        return f"The server passed{_load(summary)}: {counted} in {span}."
    if summary["doubt"]:
        return one_line(summary["doubt"]["message"], 600) + so_far
    how = {"running": "The run is still going", "killed": "The run was killed"}.get(summary["stop_reason"])
    return f"{how or 'The run was stopped'}, with no failure in {plural(totals['requests'], 'request')}.{so_far}"


def _failed(summary: Json) -> str:
    failure, passed = summary["failure"], summary["highest_passing_concurrency"]
    what = WHAT.get(failure["outcome"], "it failed")
    if failure["server_exit"]:
        what = f"its process {failure['server_exit']}"
    elif failure["server_after"] == "down" and failure["reason"] != "control":
        what = "it went down"
    elif failure["reason"] == "probe":
        what = "afterwards it could not serve a single request"
    if failure["reason"] == "startup":
        return f"The server never started: {what}."
    if failure["reason"] in ("control", "sample"):
        which = "a minimal request" if failure["reason"] == "control" else "one request of the workload"
        return f"The server fails at concurrency 1, on {which}: {what}."
    if replay := summary.get("replay"):
        same = f"The same failure came back in {replay['reproduced']} of {plural(replay['attempts'], 'attempt')}"
        return f"{same}: {what}." if replay["reproduced"] else f"The server failed, in a new way: {what}."
    if summary["command"] == "ramp":
        level = summary["first_failing_concurrency"]
        if failure["depends_on"] == "history":
            return f"The server wears out with use, and did so at concurrency {level:,}: {what}."
        if passed and passed < level - 1:
            return f"The server fails at concurrency {level:,} and passes at {passed:,}: {what}."
        return f"The server first fails at concurrency {level:,}: {what}."
    if summary["command"] == "soak":
        held = show_duration(summary["time_to_first_failure_s"])
        return f"The server failed{_load(summary)} after {held} of load: {what}."
    totals = summary["totals"]
    share = f" ({totals['failures']:,} of {plural(totals['requests'], 'request')})" if totals["failures"] else ""
    return f"The server failed{_load(summary)}: {what}{share}."


def _evidence(summary: Json) -> str:
    failure, trials, parts = summary["failure"] or {}, summary["trials"], []
    level, passed = summary["first_failing_concurrency"], summary["highest_passing_concurrency"]
    if summary["command"] == "shrink":
        return f"{plural(len(trials), 'trial')} and {plural(summary['restarts'], 'restart')}."
    if summary["command"] == "ramp" and (tried := [t for t in trials if t["concurrency"] == level]):
        failed = sum(trial["verdict"] == "failed" for trial in tried)
        parts.append(f"Level {level:,} failed {failed} of {plural(len(tried), 'trial')}.")
    clean = [t for t in trials if t["rules_out_failure_rate"] and t["concurrency"] == passed]
    if count := sum(trial["outcomes"].get("ok", 0) for trial in clean):
        who = f"Level {passed:,}" if summary["command"] == "ramp" else "It"
        ruled_out = f"rules out a failure rate above {100 * excluded_rate(count):.2g}% (95% confidence)"
        parts.append(f"{who} passed {plural(count, 'request')}, which {ruled_out}.")
    if cause := _CAUSES.get(failure.get("depends_on", "")):
        parts.append(cause)
    elif summary["command"] == "ramp" and failure.get("depends_on") == "load":
        parts.append("It depends on load; this is the lowest failing level of those tried.")
    elif summary["command"] == "ramp" and failure:
        parts.append("The cause could not be tested.")
    if summary.get("availability") is not None:
        parts.append(
            f"{plural(len(summary['outages']), 'outage')}; available {summary['availability']:.2%} of the time."
        )
    blamed = [name for name, stats in summary["kinds"].items() if stats["failures"]]
    if len(blamed) == 1 and len(summary["kinds"]) > 1 and summary["totals"]["failures"] >= 3:
        parts.append(f"Every failure was a request of kind {one_line(blamed[0], 60)}.")
    return " ".join(parts)


def flags(run: Json, names: tuple[str, ...] | None = None) -> list[str]:
    """The user's own flags again, as words of a command line."""
    words = []
    for name in run.get("given", ()):
        if name in _NOT_AGAIN or (names and name not in names):
            continue
        flag, value = "--" + name.replace("_", "-"), run["settings"].get(name)
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif name == "param":
            words += [word for key, item in value.items() for word in (flag, f"{key}={json.dumps(item)}")]
        elif isinstance(value, list) and name != "levels":
            words += [word for item in value for word in (flag, str(item))]
        elif value is not None:
            words += [flag, _spelt(name, value)]
    return words


def _spelt(name: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value * 100:.10g}%" if name in ("max_error_rate", "max_decay") else f"{value:.10g}"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def command_line(run: Json) -> str:
    source = [run["settings"]["source"]] if run["settings"].get("source") else []
    return shlex.join(["loadgen", run["command"], *source, run["settings"]["url"], *flags(run)])


def _next(summary: Json, run: Json) -> str | None:
    failure, url, folder = summary["failure"], summary["url"], summary["run_dir"]
    command, reach = summary["command"], flags(run, _REACH)
    level, passed = summary["first_failing_concurrency"], summary["highest_passing_concurrency"]

    def again(name: str, *extra: str, without: tuple[str, ...] = ()) -> str:
        kept = tuple(given for given in run.get("given", ()) if given not in without) or ("",)
        return shlex.join(["loadgen", name, url, *flags(run, kept), *extra])

    ramp_only = ("max_concurrency", "levels", "rounds", "level_duration", "resolution")
    if summary.get("finding"):
        return shlex.join(["python", f"{folder}/repro.py", url])
    unreached = summary["gaps"] and summary["stop_reason"] in ("unreachable", "never_ready")
    if (unreached or summary["stop_reason"] in ("killed", "interrupted")) and command in ("ramp", "soak"):
        return shlex.join(["loadgen", command, url, "--resume", folder, *reach])
    if not failure:
        if summary["verdict"] != "passed" or command != "ramp":
            return None
        if (
            run["settings"].get("body")
            or run["settings"].get("data")
            or run["settings"].get("profile") == "long-context"
        ):
            return again("soak", "-c", str(passed), "--duration", "1h", without=ramp_only)
        return again("ramp", "--profile", "long-context", without=("profile", "input_tokens", "output_tokens"))
    if failure["reason"] in ("startup", "control", "slo", "decay") or not failure["incident"] or command == "shrink":
        return None
    if failure["server_after"] in ("down", "hung", "erroring") and not {"--server-cmd", "--restart-cmd"} & {*reach}:
        reach += ["--restart-cmd", "COMMAND THAT RESTARTS THE SERVER"]
        if command == "ramp" and summary["stop_reason"] == "server_not_recovered" and level - (passed or 0) > 1:
            return again("ramp", "--levels", f"{passed or 1},{level}", *reach[-2:], without=("levels",))
    source = folder if failure["depends_on"] == "history" else f"{folder}/{failure['incident']}"
    return shlex.join(["loadgen", "shrink", source, url, *reach])

"""The `failure` of a summary or an incident: what went wrong, and what was left of the server."""

import re

from loadgen.model import Json, Record
from loadgen.results.fold import Fold, Tally
from loadgen.results.judge import Judgement

_FATAL = re.compile(
    r"^(?!╭).*(assert|error|fatal|panic|abort|segm|exception|out of memory|killed|no such|\bE\d{4}\b)", re.I
)
# How a shell reports its child's signal. The exit already says that.
_SHELL = re.compile(
    r"(^|: (line \d+: )?\s*\d+ )(Aborted|Killed|Segmentation fault|Terminated)( \(core dumped\))?($|  )"
)


def fatal_line(log_tail: list[str]) -> str | None:
    return next((line for line in reversed(log_tail[-40:]) if _FATAL.search(line) and not _SHELL.search(line)), None)


def describe_failure(record: Record | None, probe: Json) -> Json:
    """A failed request and what the probe after it found. Without a request, the probe is the failure."""
    tail = probe.get("log_tail") or []
    return {
        "outcome": record.outcome if record else probe.get("outcome"),
        "message": record.error if record else probe.get("message"),
        "status": record and record.status,
        "kind": record and record.kind,
        "varied": record and record.varied,
        "at_s": round(record.onset_s, 3) if record else probe.get("t"),
        "in_flight": record and record.in_flight,
        "prompt_tokens_in_flight": record and record.prompt_tokens_in_flight,
        "server_after": probe.get("state"),
        "probe_message": probe.get("message"),
        "health": probe.get("health"),
        "server_exit": probe.get("server_exit"),
        "server_said": fatal_line(tail) if probe.get("state") != "recovered" else None,
        "log_tail": tail[-20:],
    }


def preflight_failure(fold: Fold) -> Json | None:
    if not (event := fold.preflight_failure):
        return None
    found = {"reason": event["reason"], "concurrency": 1, "depends_on": event.get("depends_on"), "metrics": None}
    return describe_failure(event["record"], event) | found | {"incident": _incident(fold, 0)}


def trial_failure(fold: Fold, tally: Tally, judgement: Judgement, outages: list[Json]) -> Json:
    probe, record = tally.probe or {}, judgement.record
    at = record.onset_s if record else judgement.at_s
    for outage in outages:  # in a soak, the probe that matters is the one of the outage that followed
        if at is not None and outage["start_s"] - 1 <= at <= outage["start_s"] + outage["length_s"]:
            probe = outage["probe"]
    failure = describe_failure(record, probe)
    if judgement.message:
        failure |= {"outcome": judgement.reason, "message": judgement.message}
    if not record:
        failure["at_s"] = judgement.at_s or round(tally.last_s, 3)
    if not failure["in_flight"]:
        stats = tally.stats
        failure |= {"in_flight": stats.peak_in_flight, "prompt_tokens_in_flight": stats.peak_prompt_tokens}
    return failure | {
        "reason": judgement.reason,
        "concurrency": tally.plan.get("concurrency"),
        "depends_on": fold.findings.get("depends_on"),
        "metrics": tally.context.get("metrics"),
        "incident": _incident(fold, tally.plan.get("trial")),
    }


def _incident(fold: Fold, trial: int | None) -> str | None:
    own = [incident for incident in fold.incidents if incident["trial"] == trial]
    return next((incident["folder"] for incident in (*own, *fold.incidents)), None)

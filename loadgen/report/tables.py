"""The facts and tables that every format shows, as plain text."""

from collections.abc import Callable
from typing import NamedTuple

from loadgen.model import Json
from loadgen.results.explain import AFTER
from loadgen.text import one_line
from loadgen.units import plural, show_change, show_duration

MARKS = {"passed": "✓", "failed": "✗", "inconclusive": "?", "interrupted": "–"}
ENOUGH = {"p50": 4, "p90": 10, "p99": 100}  # samples that a percentile needs
FEW_SAMPLES = "* too few samples for this percentile"
METRICS = {
    "queue_depth": "queued",
    "running": "running",
    "kv_cache_usage": "KV cache",
    "preemptions": "pre-emptions",
    "memory_bytes": "memory",
    "gpu_memory_bytes": "GPU memory",
    "process_memory_bytes": "process memory",
}
STATS_HEADER = ["requests", "TTFT p50", "TTFT p99", "TPOT p50", "latency p50", "tokens/s", "not ok"]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def milliseconds(value: float | None) -> str:
    return "-" if value is None else show_duration(value / 1000)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def percentile(stats: Json, measure: str, name: str) -> str:
    if not stats[measure]:
        return "-"
    return milliseconds(stats[measure][name]) + ("*" if stats["outcomes"].get("ok", 0) < ENOUGH[name] else "")


def not_ok(outcomes: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {one_line(name, 30)}" for name, count in outcomes.items() if name != "ok")


def stats_cells(stats: Json) -> list[str]:
    timings = (("ttft_ms", "p50"), ("ttft_ms", "p99"), ("tpot_ms", "p50"), ("latency_ms", "p50"))
    cells = [percentile(stats, *timing) for timing in timings]
    return [f"{stats['requests']:,}", *cells, number(stats["output_tokens_per_s"]), not_ok(stats["outcomes"])]


def load_text(trial: Json) -> str:
    return f"{trial['concurrency']:,}" if trial["concurrency"] else f"{trial['rate']:g}/s" if trial["rate"] else "-"


def result_text(verdict: str) -> str:
    return f"{MARKS.get(verdict, '?')} {verdict}"


def metric_text(name: str, value: float) -> str:
    if name.endswith("_bytes"):
        return f"{value / 2**20:,.0f} MB"
    return f"{value:.0%}" if name == "kv_cache_usage" else number(value)


def metrics_text(metrics: Json | None) -> str:
    return ", ".join(
        f"{METRICS[name]} {metric_text(name, v)}" for name, v in (metrics or {}).items() if name in METRICS
    )


def facts(summary: Json, width: int = 600) -> list[tuple[str, str]]:
    """What stands under the verdict. Text from the server is cut to `width`."""
    failure, totals, found = summary["failure"] or {}, summary["totals"], dict[str, str | None]()
    if failure:
        status = f", HTTP {failure['status']}" if failure["status"] else ""
        found["Error"] = f"{failure['message']} ({failure['outcome']}{status})"
        found["Server log"] = failure["server_said"] if failure["reason"] != "startup" else None
        if failure["in_flight"]:
            found["In flight"] = (
                f"{plural(failure['in_flight'], 'request')}, {failure['prompt_tokens_in_flight']:,} prompt tokens"
            )
        # When the server goes, everything in flight fails, and which was first says nothing.
        singled_out = failure["server_after"] == "recovered" or failure["in_flight"] == 1
        if singled_out and summary["command"] != "shrink" and (len(summary["kinds"]) > 1 or failure["varied"]):
            found["Failed first"] = " ".join(filter(None, (failure["kind"], failure["varied"])))
        found["Just before"] = metrics_text(failure.get("metrics"))
        if after := AFTER.get(failure["server_after"]):
            healthy = failure["server_after"] != "recovered" and 200 in (failure["health"] or {}).values()
            found["Afterwards"] = after + (", although its health route said 200" if healthy else "")
    if outages := summary["outages"]:
        listed = [f"{o['cause']} at {show_duration(o['start_s'])} for {show_duration(o['length_s'])}" for o in outages]
        found["Outages"] = "; ".join(listed[:4]) + (f"; and {len(listed) - 4} more" if len(listed) > 4 else "")
    if decay := summary["decay"]:
        change = show_change(decay["metric"], decay["baseline"], decay["latest"])
        found["Decay"] = f"{change}, as a {decay['shape']} from {show_duration(decay['onset_s'])}"
    if knee := summary["knee_concurrency"]:
        found["Knee"] = f"concurrency {knee:,}: more load buys little more throughput"
    if summary["command"] not in ("ramp", "shrink") and totals["outcomes"].get("ok"):
        names = {"TTFT": "ttft_ms", "TPOT": "tpot_ms", "latency": "latency_ms"}
        timings = [
            f"{label} {percentile(totals, m, 'p50')} / {percentile(totals, m, 'p99')}"
            for label, m in names.items()
            if totals[m]
        ]
        found["p50 / p99"] = ", ".join(timings)
        goodput = f", {number(totals['goodput_per_s'])} within the SLOs" if totals["goodput_per_s"] is not None else ""
        found["Throughput"] = (
            f"{number(totals['output_tokens_per_s'])} tokens/s, {number(totals['requests_per_s'])} requests/s{goodput}"
        )
    if summary["command"] not in ("ramp", "shrink"):
        found["Not ok"] = not_ok(totals["outcomes"])
    found["Evidence"] = summary["evidence"]
    if doubt := summary["doubt"]:
        found["Stopped" if failure else "To do"] = f"{doubt['message']} {doubt['hint']}" if failure else doubt["hint"]
    return [(label, one_line(text, 600 if label == "Evidence" else width)) for label, text in found.items() if text]


def trials_table(summary: Json) -> Table:
    trials = summary["trials"]
    if summary["command"] == "ramp":
        trials = sorted(trials, key=lambda trial: trial["concurrency"] or 0)
    rows = [[load_text(t), one_line(str(t["phase"])), result_text(t["verdict"]), *stats_cells(t)] for t in trials]
    return Table("Trials", ["load", "phase", "result", *STATS_HEADER], rows)


def kinds_table(summary: Json) -> Table:
    rows = []
    for name, stats in summary["kinds"].items():
        rows.append([one_line(name, 60), *stats_cells(stats)])
        for varied, outcomes in stats.get("varied", {}).items():
            if set(outcomes) - {"ok", "cancelled"}:
                rows.append([f"· {one_line(varied, 120)}", f"{sum(outcomes.values()):,}", *["-"] * 5, not_ok(outcomes)])
    return Table("By request kind", ["kind", *STATS_HEADER], rows)


def outages_table(summary: Json) -> Table:
    rows = [
        [
            show_duration(outage["start_s"]),
            show_duration(outage["length_s"]) + ("" if outage["recovered"] else " and more"),
            one_line(outage["cause"]),
            one_line(outage["probe"].get("server_exit") or outage["message"] or ""),
            metrics_text(outage["metrics"]),
        ]
        for outage in summary["outages"][:200]
    ]
    return Table("Outages", ["start", "length", "server", "cause", "just before"], rows)


def comparison_table(comparison: Json) -> Table:
    def pair(values: list[float | None], show: Callable[[float | None], str]) -> str:
        old, new = values
        return f"{show(old)} → {show(new)}" + (f" ({new / old - 1:+.0%})" if old and new else "")

    rows = [
        [
            number(row["load"]),
            " → ".join(MARKS.get(verdict, "?") for verdict in row["verdicts"])
            + (" slower" if row["regressions"] else ""),
            *(pair(row[name], milliseconds) for name in ("ttft_ms", "tpot_ms", "latency_ms")),
            pair(row["output_tokens_per_s"], number),
        ]
        for row in comparison["levels"]
    ]
    return Table("Before → after", ["load", "result", "TTFT p50", "TPOT p50", "latency p50", "tokens/s"], rows)


def comparison_facts(comparison: Json) -> list[tuple[str, str]]:
    found = [
        (name.capitalize(), f"{comparison[name]['message']} ({comparison[name]['run_dir']})")
        for name in ("before", "after")
    ]
    found += [("Worse", text) for text in comparison["regressions"][1:][-3:]]
    found += [
        ("New error", f"{row['example']} ({row['count']:,} × {row['outcome']})") for row in comparison["new_errors"][:5]
    ]
    return [(label, one_line(text, 400)) for label, text in found]

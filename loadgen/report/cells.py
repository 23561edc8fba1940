"""Formats single figures for tables and sentences."""

from collections.abc import Mapping

from loadgen.model.events import TrialStart
from loadgen.model.format import Metrics
from loadgen.model.summary import Figures, SloResult, Totals, TrialSummary
from loadgen.text import one_line
from loadgen.units import show_duration

MARKS = {"passed": "✓", "failed": "✗", "inconclusive": "?", "interrupted": "–"}
ENOUGH = {"p50": 4, "p90": 10, "p99": 100}  # the samples that each percentile needs
FEW_SAMPLES = "* too few samples for this percentile"
METRICS = {
    "queue_depth": "queued requests",
    "running": "running requests",
    "kv_cache_usage": "KV cache",
    "preemptions": "pre-emptions",
    "memory_bytes": "memory",
    "gpu_memory_bytes": "GPU memory",
    "process_memory_bytes": "process memory",
}
MEGABYTE = 2**20
_OUTCOME_WIDTH = 30
_WHOLE_FROM = 100  # three digits are enough


def milliseconds(value: float | None) -> str:
    return "-" if value is None else show_duration(value / 1000)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= _WHOLE_FROM or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.3g}"


def megabytes(value: float) -> str:
    return f"{value / MEGABYTE:,.0f} MB"


def percentile(totals: Totals, figures: Figures | None, name: str) -> str:
    """Return the percentile, with a star if it rests on too few samples."""
    if not figures:
        return "-"
    mark = "*" if totals.ok < ENOUGH[name] else ""
    return milliseconds(getattr(figures, name)) + mark


def input_tokens_per_s(totals: Totals) -> float | None:
    """Return the throughput of an API that generates no tokens, such as embeddings."""
    return totals.requests_per_s and totals.requests_per_s * totals.input_tokens / max(1, totals.ok)


def not_ok(outcomes: Mapping[str, int]) -> str:
    return ", ".join(f"{n:,} {one_line(name, _OUTCOME_WIDTH)}" for name, n in outcomes.items() if name != "ok")


def load_text(trial: TrialSummary | TrialStart) -> str:
    if trial.rate:
        return f"{trial.rate:g}/s"
    return f"{trial.level:,.0f}" if trial.level else "-"


def trial_name(trial: TrialSummary | TrialStart) -> str:
    return f"{trial.phase} {load_text(trial)}".rstrip(" -")


def result_text(verdict: str) -> str:
    return f"{MARKS.get(verdict, '?')} {verdict}"


def slo_name(slo: SloResult) -> str:
    """Return what the SLO measures, such as `ttft.p99`."""
    return f"{slo.metric.removesuffix('_ms')}.{slo.statistic}" if slo.statistic else slo.metric


def slo_value(slo: SloResult) -> str:
    """Return what was measured, with a star if it rests on too few samples."""
    if not slo.statistic:
        return number(slo.value)
    mark = "*" if 0 < slo.samples < ENOUGH.get(slo.statistic, 0) else ""
    return milliseconds(slo.value) + mark


def metrics_text(metrics: Metrics | None) -> str:
    known = {name: value for name, value in (metrics or {}).items() if name in METRICS}
    return ", ".join(f"{METRICS[name]} {_metric(name, value)}" for name, value in known.items())


def _metric(name: str, value: float) -> str:
    if name.endswith("_bytes"):
        return megabytes(value)
    return f"{value:.0%}" if name == "kv_cache_usage" else number(value)

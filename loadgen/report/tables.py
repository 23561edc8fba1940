"""The tables that every format shows, as plain text."""

from typing import NamedTuple

from loadgen.model.summary import Outage, Summary, Totals
from loadgen.report.cells import load_text, metrics_text, not_ok, number, percentile, result_text
from loadgen.report.command import CommandReport
from loadgen.text import one_line
from loadgen.units import show_duration

MOST_ROWS = 200  # a bad night can have thousands of outages
_MOST_ERRORS = 20
_KIND_WIDTH = 60
_VARIED_WIDTH = 120
_ERROR_WIDTH = 300
_TOTALS_HEADER = ["requests", "TTFT p50", "TTFT p99", "TPOT p50", "latency p50", "tokens/s", "not ok"]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class TotalsCells(NamedTuple):
    requests: str
    ttft_p50: str = "-"
    ttft_p99: str = "-"
    tpot_p50: str = "-"
    latency_p50: str = "-"
    rate: str = "-"
    not_ok: str = ""


def totals_cells(totals: Totals) -> TotalsCells:
    return TotalsCells(
        f"{totals.requests:,}",
        percentile(totals, totals.ttft_ms, "p50"),
        percentile(totals, totals.ttft_ms, "p99"),
        percentile(totals, totals.tpot_ms, "p50"),
        percentile(totals, totals.latency_ms, "p50"),
        number(totals.output_tokens_per_s),
        not_ok(totals.outcomes),
    )


def trials_table(summary: Summary, command_report: CommandReport) -> Table:
    rows = [
        [load_text(trial), one_line(trial.phase), result_text(trial.verdict), *totals_cells(trial)]
        for trial in command_report.in_order(summary.trials)
    ]
    return Table("Trials", ["load", "phase", "result", *_TOTALS_HEADER], rows)


def kinds_table(summary: Summary) -> Table:
    rows = []
    for name, kind in summary.kinds.items():
        rows.append([one_line(name, _KIND_WIDTH), *totals_cells(kind)])
        for varied, outcomes in (kind.varied or {}).items():
            if set(outcomes) - {"ok", "cancelled"}:
                cells = TotalsCells(f"{sum(outcomes.values()):,}", not_ok=not_ok(outcomes))
                rows.append([f"· {one_line(varied, _VARIED_WIDTH)}", *cells])
    return Table("By request kind", ["kind", *_TOTALS_HEADER], rows)


def errors_table(summary: Summary) -> Table:
    rows = [
        [f"{group.count:,}", group.outcome, one_line(group.example or "", _ERROR_WIDTH)]
        for group in summary.errors[:_MOST_ERRORS]
    ]
    return Table("Errors", ["count", "outcome", "example"], rows)


def outages_table(summary: Summary) -> Table:
    rows = [_outage_row(outage) for outage in summary.outages[:MOST_ROWS]]
    return Table("Outages", ["start", "length", "server", "cause", "just before"], rows)


def _outage_row(outage: Outage) -> list[str]:
    return [
        show_duration(outage.start_s),
        show_duration(outage.length_s) + ("" if outage.recovered else " and more"),
        one_line(outage.cause),
        one_line(outage.probe.server_exit or outage.message or ""),
        metrics_text(outage.metrics),
    ]

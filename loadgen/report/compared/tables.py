"""A comparison's tables, as plain text."""

from collections.abc import Callable

from loadgen.model.comparison import ComparedLevel, Comparison, Pair
from loadgen.report.cells import MARKS, milliseconds, number
from loadgen.report.tables import Table


def comparison_table(comparison: Comparison) -> Table:
    rows = [_compared_row(level) for level in comparison.levels]
    return Table("Before → after", ["load", "result", "TTFT p50", "TPOT p50", "latency p50", "tokens/s"], rows)


def _compared_row(level: ComparedLevel) -> list[str]:
    marks = " → ".join(MARKS[verdict] for verdict in level.verdicts)
    return [
        number(level.load),
        f"{marks} slower" if level.regressions else marks,
        _change(level.ttft_ms, milliseconds),
        _change(level.tpot_ms, milliseconds),
        _change(level.latency_ms, milliseconds),
        _change(level.output_tokens_per_s, number),
    ]


def _change(values: Pair, show: Callable[[float | None], str]) -> str:
    old, new = values
    if old and new:
        return f"{show(old)} → {show(new)} ({new / old - 1:+.0%})"
    return f"{show(old)} → {show(new)}"

"""CSV, with a row for each trial, or for each of a hunt's catch."""

import csv
import io
import re

from loadgen.model.hunt import HuntFinding, KnownFinding, Unconfirmed
from loadgen.model.record import FAILURES
from loadgen.model.summary import Figures, Summary, TrialSummary
from loadgen.report.catch import entries
from loadgen.store.stats import MEASURES
from loadgen.text import one_line

_WIDTH = 2000
_PLAIN = (
    *("trial", "phase", "concurrency", "rate", "verdict", "requests", "failures", "peak_in_flight"),
    *("input_tokens", "output_tokens", "requests_per_s", "output_tokens_per_s", "goodput_per_s"),
)
_OUTCOMES = ("ok", "cancelled", *sorted(FAILURES), "client_error")
_TIMINGS = [(measure, name) for measure in MEASURES for name in Figures.__struct_fields__]
_HEADER = [*_PLAIN, *_OUTCOMES, *(f"{measure}_{name}" for measure, name in _TIMINGS), "model", "error", "level"]
_CATCH_HEADER = [
    *("sort", "id", "title", "status", "why", "outcome", "check", "features", "needs"),
    *("requests", "attempts", "reproduced", "seen", "found_s", "folder", "message"),
]


def as_csv(summary: Summary) -> str:
    if summary.coverage and (summary.totals.requests or entries(summary)):
        return written(_CATCH_HEADER, _catch_rows(summary))
    rows = [_row(trial) for trial in summary.trials]
    if not rows:
        rows.append({"phase": "preflight", "verdict": summary.verdict, **dict.fromkeys(_OUTCOMES, 0)})
    for row in rows:
        row["model"] = summary.model
        if summary.failure and row["verdict"] == "failed" and not row.get("error"):
            row["error"] = summary.failure.message
    return written(_HEADER, rows)


def written(header: list[str], rows: list[dict[str, object]]) -> str:
    out = io.StringIO()
    writer = csv.DictWriter(out, header, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return out.getvalue()


def _catch_rows(summary: Summary) -> list[dict[str, object]]:
    return [
        *(_catch_row("finding", finding) for finding in summary.findings or ()),
        *(_catch_row("unconfirmed", suspect) for suspect in summary.unconfirmed or ()),
        *(_catch_row("known", known) for known in summary.known or ()),
    ]


def _catch_row(sort: str, caught: HuntFinding | Unconfirmed | KnownFinding) -> dict[str, object]:
    row = {name: getattr(caught, name, None) for name in _CATCH_HEADER}
    return row | {"sort": sort, "features": " ".join(row["features"] or ())}


def _row(trial: TrialSummary) -> dict[str, object]:
    row = {name: getattr(trial, name) for name in (*_PLAIN, "error", "level")}
    row |= {outcome: trial.outcomes.get(outcome, 0) for outcome in _OUTCOMES}
    return row | {f"{measure}_{name}": getattr(getattr(trial, measure), name, None) for measure, name in _TIMINGS}


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    if not isinstance(value, str):
        return value
    # With semicolons as its separator it also splits a cell there, quoted or not.
    return re.sub(r"(^|;\s*)(?=[=+\-@])", r"\1'", one_line(value, _WIDTH))

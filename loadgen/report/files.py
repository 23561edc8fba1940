"""The files that are derived from a run. Failing to draw one never changes the verdict."""

from pathlib import Path

from loadgen.model import Json
from loadgen.report.exports import as_junit
from loadgen.results import journal
from loadgen.results.fold import Fold
from loadgen.results.summary import summarize

REPORT = "report.html"


def write_reports(fold: Fold, running: bool = False, junit: str | None = None) -> Json:
    """Returns the summary."""
    summary: Json = summarize(fold, running) | {"report": None}
    # The summary goes first: it is small, and a disk that is nearly full may hold nothing more.
    _write_summary(fold, summary)
    try:
        from loadgen.report.html import run_page

        journal.write_atomically(fold.folder / REPORT, run_page(fold, summary))
        summary["report"] = str(fold.folder / REPORT)
    except Exception as error:
        summary["warnings"].append(f"{REPORT} could not be drawn: {error!r}")
    if junit:
        try:
            (path := Path(junit).expanduser()).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(as_junit(summary))
        except OSError as error:
            summary["warnings"].append(f"--junit {junit} could not be written: {error.strerror}.")
    _write_summary(fold, summary)
    return summary


def _write_summary(fold: Fold, summary: Json) -> None:
    try:
        journal.write_json(fold.folder / journal.SUMMARY, summary)
    except OSError as error:
        if (text := f"{journal.SUMMARY} could not be written: {error.strerror}.") not in summary["warnings"]:
            summary["warnings"].append(text)

"""The files that are derived from a run. Failing to draw one never changes the verdict."""

from pathlib import Path

from loadgen.model.summary import Summary
from loadgen.report.command import CommandReport
from loadgen.report.exports import as_junit
from loadgen.report.summary import summarize
from loadgen.store.folder import REPORT, SUMMARY, write_atomically, write_json
from loadgen.store.state import RunState


def write_reports(
    state: RunState, command_report: CommandReport, running: bool = False, junit: str | None = None
) -> Summary:
    summary = summarize(state, command_report, running)
    # The summary goes first: it is small, and a disk that is nearly full may hold nothing more.
    _write_summary(state, summary)
    try:
        from loadgen.report.html import run_page

        write_atomically(state.folder / REPORT, run_page(state, summary, command_report))
        summary.report = str(state.folder / REPORT)
    except Exception as error:
        summary.warnings.append(not_drawn(REPORT, error))
    if junit:
        _write_junit(Path(junit).expanduser(), summary, command_report)
    _write_summary(state, summary)
    return summary


def _write_junit(path: Path, summary: Summary, command_report: CommandReport) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_junit(summary, command_report))
    except OSError as error:
        summary.warnings.append(not_written(f"--junit {path}", error))


def _write_summary(state: RunState, summary: Summary) -> None:
    try:
        write_json(state.folder / SUMMARY, summary)
    except OSError as error:
        text = not_written(SUMMARY, error)
        if text not in summary.warnings:
            summary.warnings.append(text)


def not_written(what: str, error: OSError) -> str:
    return f"{what} could not be written: {error.strerror}."


def not_drawn(name: str, error: Exception) -> str:
    return f"{name} could not be drawn: {error!r}"
